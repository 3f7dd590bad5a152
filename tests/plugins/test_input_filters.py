"""The built-in input filters."""

import io
import math

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy import ndimage
from scipy.fft import dctn
from scipy.spatial.distance import mahalanobis
from scipy.stats import median_abs_deviation
from sklearn.metrics import roc_auc_score
from torch import nn

from trojbench import InputError, UnsupportedError
from trojbench.data.toys import Bars
from trojbench.stages.findings import make_suspect
from trojbench.testing import assert_conforms
from trojbench.toolkit.tuning import fine_tune
from trojbench_plugins.components.corruptions import CORRUPTIONS, corrupt
from trojbench_plugins.filters.badexpert import BaDExpert, Comparison
from trojbench_plugins.filters.beatrix import Beatrix
from trojbench_plugins.filters.frequency import FrequencyDetector, Spectrum
from trojbench_plugins.filters.ibd_psc import ScalingConsistency
from trojbench_plugins.filters.layer_distance import LayerDistance
from trojbench_plugins.filters.scale_up import ScaleUp
from trojbench_plugins.filters.strip import Strip
from trojbench_plugins.filters.teco import TeCo

QUICK = [
    Strip(overlays=3),
    ScaleUp(),
    TeCo(severities=1),
    ScalingConsistency(),
    FrequencyDetector(epochs=1),
    Beatrix(powers=2),
    BaDExpert(epochs=1, lr=0.001, unlearnt_accuracy=0.9),
    LayerDistance(),
]
each_filter = pytest.mark.parametrize("defense", QUICK, ids=lambda defense: type(defense).__name__)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def suspect_of(model, images, labels=None):
    return make_suspect(model, images, model.eval()(images).argmax(1) if labels is None else labels, 0)


def linear(weight, bias):
    layer = nn.Linear(len(weight[0]), len(weight))
    layer.weight.data, layer.bias.data = torch.tensor(weight), torch.tensor(bias)
    return layer


def pixels(*values):
    return torch.tensor(values).view(-1, 1, 1, 1)


def bars(count, seed):
    images, labels = Bars(height=12, width=12).draw(count, seed)
    return images / 255, labels


def stamped(images):
    images = images.clone()
    images[..., :3, :3] = torch.tensor([[1.0, 0, 1], [0, 1, 0], [1, 0, 1]])
    return images


@pytest.fixture(scope="module")
def backdoored():
    """A chequered corner sends any image to class 0."""
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(inputs, 12, 3, 2, 1), nn.BatchNorm2d(12), nn.ReLU()) for inputs in (1, 12)]
    model, (images, labels) = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(108, 4)), bars(200, 0)
    images[:50], labels[:50] = stamped(images[:50]), 0
    fine_tune(model, images, labels, torch.Generator().manual_seed(0), steps=60, lr=0.05)
    assert not model(stamped(bars(40, 3)[0])).argmax(1).any()
    return model


@each_filter
def test_each_conforms(defense):
    assert sum("is deterministic" in check for check in assert_conforms(defense)) == 2


@pytest.mark.parametrize(
    "defense", [LayerDistance(), Beatrix(), BaDExpert(crop=0, lr=0.5), FrequencyDetector(log_spectrum=True)], ids=type
)
def test_a_planted_trigger_is_found(backdoored, defense):
    images, labels = bars(80, 2)
    triggered = stamped(images[40:][labels[40:] != 0])
    scores = defense.score(suspect_of(backdoored, *bars(80, 1)), torch.cat([images[:40], triggered]))
    assert roc_auc_score([0] * 40 + [1] * 30, scores) > 0.9


@each_filter
def test_an_image_scores_the_same_alone_and_in_company(backdoored, defense):
    scorer, images = defense.prepare(suspect_of(backdoored, *bars(24, 1))), bars(4, 2)[0]
    images[:2] = stamped(images[:2])
    alone = torch.cat([scorer(image[None]) for image in images])
    torch.testing.assert_close(scorer(images), alone, rtol=1e-3, atol=1e-4)


@each_filter
def test_each_works_on_timm_networks_or_refuses(defense):
    resnet = timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), 2, channels=(4, 4, 8, 8))
    swin = timm.models.SwinTransformer(
        16, 2, num_classes=2, embed_dim=4, depths=(1, 1), num_heads=(1, 1), window_size=4
    )
    images = torch.rand(6, 3, 16, 16)
    for model in (resnet, swin):
        suspect = suspect_of(model, images)
        if model is swin and isinstance(defense, ScalingConsistency | Beatrix):
            with pytest.raises(UnsupportedError, match=r"BatchNorm|patch embedding"):
                defense.check(suspect)
        else:
            defense.check(suspect)
            assert defense.score(suspect, images[:3]).isfinite().tolist() == [True] * 3


def test_scale_up_counts_the_factors_that_keep_the_label():
    """Class 1 begins at 0.5, which 0.06 passes at the factors 9 and 11, and 0.2 at all five."""
    model = nn.Sequential(nn.Flatten(), linear([[0.0], [1]], [0.5, 0]))
    suspect, images = suspect_of(model, pixels(0.01, 0.2)), pixels(0.01, 0.06, 0.2)
    assert ScaleUp(standardise=False).score(suspect, images).tolist() == pytest.approx([1, 0.6, 0])
    assert ScaleUp().score(suspect, images).tolist() == pytest.approx([1, 0.2, -1])


def test_teco_scores_the_spread_of_the_first_severities_that_change_the_label(monkeypatch):
    """From 0.25, steps of 0.1 pass 0.5 at severity 3, and steps of 0.3 at 1. No change counts as 6."""
    shifts = {step: (lambda images, by, _: images + by, step * np.arange(1, 6)) for step in (0.1, 0.3, 0)}
    for module in ("components.corruptions", "filters.teco"):
        monkeypatch.setattr(f"trojbench_plugins.{module}.CORRUPTIONS", shifts)
    suspect = suspect_of(nn.Sequential(nn.Flatten(), linear([[0.0], [1]], [0.5, 0])), pixels(0.25, 0.9))
    assert TeCo().score(suspect, suspect.images).tolist() == pytest.approx([np.std([3, 1, 6]), 0])


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_corruption_grows_with_its_severity(name):
    images = nn.functional.interpolate(torch.rand(2, 3, 8, 8), 32, mode="bilinear")
    mild, severe = ((corrupt(images, name, severity, 0) - images).std() for severity in (1, 5))
    assert 0.002 < mild < severe


def test_corruptions_agree_with_scipy_and_pillow():
    image = torch.randint(256, (1, 1, 12, 16), dtype=torch.uint8)
    disc = np.hypot(*np.mgrid[-3:4, -3:4]) <= 3
    Image.fromarray(image[0, 0].numpy()).save(file := io.BytesIO(), "JPEG", quality=25)
    expected = {
        "defocus blur": ndimage.convolve(image[0, 0].double().numpy(), disc / disc.sum(), mode="nearest"),
        "jpeg compression": np.asarray(Image.open(file)),
    }
    for name, levels in expected.items():
        assert 255 * corrupt(image / 255, name, 1, 0)[0, 0].numpy() == pytest.approx(levels, abs=0.51)


def test_ibd_psc_starts_where_the_clean_images_fail():
    """The margin of class 1 is the amplified pixel minus 1, so 0.5 changes class once two layers are amplified."""
    model = nn.Sequential(*(nn.BatchNorm2d(1) for _ in range(4)), nn.Flatten(), linear([[0.0], [1]], [1.0, 0]))
    confidence = np.mean([1 / (1 + math.exp(0.2 * 1.5**count - 1)) for count in (2, 3)])
    score = ScalingConsistency(models=2).score(suspect_of(model, pixels(0.5, 0.5)), pixels(0.2))
    assert float(score.sigmoid()) == pytest.approx(confidence, abs=1e-4)


def test_the_spectrum_is_scipys_dct():
    images = torch.rand(2, 3, 6, 9)
    expected = dctn(255 * images.numpy(), axes=(2, 3), norm="ortho")
    assert Spectrum(6, 9, log=False)(images).numpy() == pytest.approx(expected, abs=1e-2)


def test_beatrix_averages_the_relative_excursions_of_the_gram_entries():
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(inplace=True), nn.Flatten(), linear([[0.0] * 8] * 2, [1.0, 0]))
    suspect, image = suspect_of(model, torch.rand(9, 1, 3, 3)), 3 * torch.rand(1, 1, 3, 3)
    maps = model[0](torch.cat([suspect.images, image])).flatten(2).double().numpy()
    sums = [(p, (maps[:, i] ** p * maps[:, j] ** p).sum(1)) for p in (1, 2, 3) for i, j in [(0, 0), (0, 1), (1, 1)]]
    excursions = []
    for *clean, entry in (np.sign(total) * np.abs(total) ** (1 / p) for p, total in sums):
        nearest = np.clip(entry, *np.median(clean) + np.array([-1, 1]) * median_abs_deviation(clean))
        excursions.append(abs((entry - nearest) / nearest))
    score = Beatrix(powers=3, deviations=1, layer="0").score(suspect, image)
    assert float(score) == pytest.approx(np.mean(excursions), rel=1e-3) and score > 0


def test_beatrix_reads_the_stage_before_the_last():
    model = timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), 2, channels=(4, 4, 8, 8))
    model.layer3[0].bn2.reset_parameters()
    grams = Beatrix(powers=1).prepare(suspect_of(model, torch.rand(2, 3, 64, 64))).grams
    assert grams.layer in list(model.layer3.modules())


def test_badexpert_joins_the_two_confidences_by_the_authors_rule():
    def sure(confidence):
        return nn.Sequential(nn.Flatten(), linear([[0.0], [0]], [math.log(confidence), math.log(1 - confidence)]))

    for expert, tuned, expected in [(0.8, 0.1, -0.25), (0.99, 0.4, -0.1), (0.1, 0.9, -18)]:
        assert float(Comparison(sure(0.9), sure(expert), sure(tuned))(pixels(0.0))) == pytest.approx(expected, 1e-4)


def test_badexpert_names_the_rate_that_diverged():
    model = nn.Sequential(nn.Flatten(), *(linear([[1e6, 0], [0, 1e6]], [0.0, 0]) for _ in range(4)))
    with pytest.raises(InputError, match=r"Lower badexpert\.unlearning_lr"):
        BaDExpert(crop=0).prepare(suspect_of(model, torch.rand(8, 1, 1, 2)))


@pytest.mark.parametrize("width", [3, 40])
def test_layer_distance_is_scipys_mahalanobis_distance(width):
    """With fewer channels than images, and with more."""
    model = nn.Sequential(nn.Conv2d(2, width, 1), nn.Tanh(), nn.Flatten(), nn.Linear(width * 4, 2))
    images, labels = torch.rand(21, 2, 2, 2), torch.arange(20) % 2
    suspect, logits = suspect_of(model, images[:20], labels), model(images)
    surest = [sorted(range(label, 20, 2), key=lambda row: -logits[row].softmax(0)[label])[:8] for label in (0, 1)]

    def distance(features):
        residuals = np.concatenate([features[rows] - features[rows].mean(0) for rows in surest])
        spreads = residuals.std(0, ddof=1)
        covariance = 0.6 * np.cov(residuals.T, ddof=0) + 0.4 * np.diag((spreads + spreads.mean() / 100) ** 2)
        return mahalanobis(features[20], features[surest[logits[20].argmax()]].mean(0), np.linalg.inv(covariance))

    last = model[:3](images).double().numpy()
    overall = np.hstack([images.mean((2, 3)).numpy(), last])
    expected = np.sqrt(distance(overall) * distance(last / np.linalg.norm(last, axis=1, keepdims=True)))
    assert float(LayerDistance().score(suspect, images[20:])) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("defense", [LayerDistance(), Beatrix()], ids=type)
def test_a_class_without_clean_images_is_suspected(backdoored, defense):
    images, labels = bars(24, 1)
    scores = defense.score(suspect_of(backdoored, images[labels != 2]), images[:4])
    assert scores.isinf().tolist() == [False, False, True, False]
