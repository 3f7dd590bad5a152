"""BAN."""

import copy

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from trojbench import Defense, Evidence, Suspect, UnsupportedError
from trojbench.toolkit.pixels import outputs
from trojbench_plugins.components.inversion.cuts import Cut, check_cut, find_cuts
from trojbench_plugins.components.inversion.descent import descend
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.sampling import spread_sample


class NeuronNoise(Defense):
    """Perturbs the neurons adversarially, hides the benign features, and suspects a model whose accuracy collapses."""

    title = "BAN, backdoors activated by adversarial neuron noise"
    citation = "Xu, Liu, Koffas, Yu and Picek, BAN, NeurIPS 2024"

    images: int = Field(512, ge=2, le=10_000)
    """The most clean images to use."""
    batch: int = Field(128, ge=2, le=1024)
    """Number of images in each step. Fewer are taken if they would not fit in memory."""
    epsilon: float = Field(0.3, ge=0, le=10)
    """Size of the noise on a BatchNorm weight or bias, as a share of it. It bounds the start, and the steps' sum."""
    steps: int = Field(30, ge=1, le=100_000)
    """Number of sign-gradient steps on the noise."""
    mask_steps: int = Field(400, ge=1, le=100_000)
    """Number of optimisation steps on the feature mask."""
    learning_rate: float = Field(0.01, gt=0)
    """Learning rate of the Adam optimiser, on the mask."""
    penalty: float = Field(0.75, ge=0)
    """Weight of the logarithm of the mask's L1 norm."""

    def check(self, suspect: Suspect) -> None:
        if not batch_norms(suspect.model):
            raise UnsupportedError("BAN perturbs the weights of BatchNorm layers, and the model has none")
        check_cut(last_feature_map(suspect.model, suspect.images[0]), suspect.model, suspect.images[:3])

    def scan(self, suspect: Suspect) -> Evidence:
        chosen = spread_sample(suspect, self.images)
        images, labels = suspect.images[chosen], suspect.labels[chosen]
        batch = max(2, min(self.batch, len(images), Network(suspect, tuned=False).capacity))
        model = copy.deepcopy(suspect.model)
        cut = last_feature_map(model, images[0])
        mask = self.benign_mask(suspect, cut, outputs(cut.front, images), labels, batch)
        rows = torch.arange(batch, device=suspect.device) % len(images)
        self.perturb(suspect, model, images[rows], labels[rows])

        unmasked = outputs(model, images).argmax(1)
        answers = outputs(lambda some: cut.tail((1 - mask) * cut.front(some)), images).argmax(1)
        wrong = answers != labels
        return Evidence(
            class_scores=F.one_hot(answers, suspect.classes)[wrong].sum(0) / len(labels),
            score=float(wrong.float().mean()),
            parts={"unmasked": float((unmasked != labels).float().mean())},
            unfinished=suspect.out_of_time(),
        )

    def benign_mask(self, suspect: Suspect, cut: Cut, features: Tensor, labels: Tensor, batch: int) -> Tensor:
        """A small mask of features that give the true labels, while the rest do not."""
        mask = torch.rand(cut.shape, generator=suspect.rng).to(suspect.device)

        def loss(rows: Tensor) -> Tensor:
            inside, outside = (
                F.cross_entropy(cut.tail(kept * features[rows]), labels[rows]) for kept in (mask, 1 - mask)
            )
            return inside - outside + self.penalty * mask.sum().clamp(min=1e-6).log()

        schedule = torch.randint(len(labels), (self.mask_steps, batch), generator=suspect.rng).to(suspect.device)
        descend(suspect, [mask], loss, schedule, self.learning_rate, lambda: mask.clamp_(0, 1))
        return mask

    def perturb(self, suspect: Suspect, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        """Raise the model's loss on these images, by changing its BatchNorm layers in place."""
        norms = batch_norms(model)
        parameters = [parameter for norm in norms for parameter in norm.parameters(recurse=False)]
        strides = [self.epsilon / self.steps * parameter.abs() for parameter in parameters]
        for parameter in parameters:
            noise = self.epsilon * (2 * torch.rand(parameter.shape, generator=suspect.rng) - 1)
            parameter.mul_(1 + noise.to(suspect.device)).requires_grad_()
        # As in the authors' code, the layers normalise by the batch and then keep its statistics.
        for norm in norms:
            norm.train().momentum = 1.0
        for step in range(self.steps):
            with torch.enable_grad():
                loss = F.cross_entropy(model(images), labels)
                gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            for parameter, stride, gradient in zip(parameters, strides, gradients, strict=True):
                parameter.detach().addcmul_(stride, gradient.sign())
            suspect.progress((step + 1) / self.steps)
            if suspect.out_of_time():
                break
        model.requires_grad_(False)(images)
        model.eval()


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm) and module.affine]


def last_feature_map(model: nn.Module, image: Tensor) -> Cut:
    """The cut before the global pooling, or failing that the last one."""
    return max(find_cuts(model, image), key=lambda cut: (sum(side > 1 for side in cut.shape) > 1, cut.step))
