"""Whether a model works on the clean images at all. If not, nothing that a detector says about it can be trusted."""

from torch import Tensor, nn

from trojbench.models.architectures import Classifier
from trojbench.pixels import outputs

USUAL_NORMALISATIONS = (
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.1307,), (0.3081,)),
    ((0.5,), (0.5,)),
    ((0.0,), (0.003922,)),
)
TRIAL_IMAGES = 100
TELLING_GAIN = 0.15
ADVICE = "Check the preprocessing (--mean, --std, --size) and the class order (--class-map)."


def predict(model: nn.Module, images: Tensor) -> Tensor:
    return outputs(model, images, images.device).to(images.device)


def forgotten_normalisation(model: nn.Module, images: Tensor, labels: Tensor, predictions: Tensor) -> str | None:
    """Advice, if a usual normalisation suits the model far better than none.

    Without its normalisation a model can stay well above chance, yet lean to one class as a backdoored one does.
    """
    images, labels, predictions = images[:TRIAL_IMAGES], labels[:TRIAL_IMAGES], predictions[:TRIAL_IMAGES]
    to_beat, advice = float((predictions == labels).double().mean()) + TELLING_GAIN, None
    for mean, std in USUAL_NORMALISATIONS:
        if to_beat < 1 and len(mean) <= images.shape[1]:
            normalised = Classifier(model, mean, std).to(images.device)
            accuracy = float((predict(normalised, images).argmax(1) == labels).double().mean())
            if accuracy > to_beat:
                options = f"--mean {','.join(map(str, mean))} --std {','.join(map(str, std))}"
                to_beat, advice = accuracy, f"with {options} the accuracy is about {accuracy:.0%}"
    return advice
