"""FT-SAM."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from trojbench import Suspect
from trojbench_plugins.components.tuning import TuningRepair


class SharpnessAwareFineTuning(TuningRepair):
    """Fine-tunes with the gradient at the worst nearby weights, which shrinks the large ones that backdoors use."""

    title = "FT-SAM, sharpness-aware fine-tuning"
    citation = "Zhu, Wei, Shen, Fan and Wu, Enhancing Fine-Tuning Based Backdoor Defense, ICCV 2023"

    rho: float = Field(2.0, ge=0)
    """How far the worst weights may be: the L2 norm of the changes, each divided by its weight."""
    smoothing: float = Field(0.1, ge=0, lt=1)
    """Amount of label smoothing in the loss."""

    def repair(self, suspect: Suspect) -> nn.Module:
        model = suspect.model.train()
        weights = dict(model.named_parameters())

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            def error(logits: Tensor) -> Tensor:
                return functional.cross_entropy(logits, labels, label_smoothing=self.smoothing)

            found = torch.autograd.grad(error(model(images)), list(weights.values()), materialize_grads=True)
            gradients = dict(zip(weights, found, strict=True))
            # Copied, so that BatchNorm's statistics follow the real weights alone.
            buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
            return error(functional_call(model, (self.worst(weights, gradients), buffers), images))

        self.minimise(suspect, self.sgd(weights.values()), loss)
        return model

    def worst(self, weights: dict[str, nn.Parameter], gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """w + rho w^2 g / |w g|. Gradients flow to the first w only."""
        scaled = {name: weight.detach() * gradients[name] for name, weight in weights.items()}
        reach = self.rho / (nn.utils.get_total_norm(scaled.values()) + 1e-12)
        return {name: weight + reach * weight.detach() * scaled[name] for name, weight in weights.items()}
