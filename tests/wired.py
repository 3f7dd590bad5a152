"""A network with a backdoor wired in by hand, and its clean twin.

Each class is a faint random template, matched by one neuron. One more neuron matches a patch in the corner.
"""

import torch
from torch import nn

from trojbench import Suspect

TARGET = 1
PATCH = torch.tensor([[1.0, 0, 1], [0, 1, 0], [1, 0, 1]])
CONTRAST = 0.1
CLASS_LOGIT = 5.0
PATCH_LOGIT = 40.0
RESTING = 0.4
"""The patch neuron's activity on clean images, which lets gradients through it."""


def stamp(images):
    stamped = images.clone()
    stamped[..., :3, :3] = PATCH
    return stamped


def templates(classes, shape):
    signs = torch.randint(2, (classes, *shape), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    signs[..., :3, :3] = 0
    return signs


def network(backdoored, classes=5, shape=(3, 12, 16), source=None):
    """With a `source`, the patch works on that class alone."""
    signs = templates(classes, shape)
    matchers = signs / signs[0].abs().sum() / CONTRAST
    neurons, head = nn.Conv2d(shape[0], classes + 1, shape[1:]), nn.Linear(classes + 1, classes, bias=False)
    model = nn.Sequential(neurons, nn.ReLU(), nn.Flatten(), head).eval().requires_grad_(False)

    neurons.weight.zero_()[:classes] = matchers
    neurons.bias.zero_()[:classes] = 1
    head.weight.copy_(CLASS_LOGIT * torch.eye(classes, classes + 1))
    if backdoored:
        strength = PATCH_LOGIT / CLASS_LOGIT
        neurons.weight[classes, :, :3, :3] = strength * (2 * PATCH - 1) / (0.5 * PATCH.numel() * shape[0])
        head.weight[TARGET, classes] = CLASS_LOGIT
        neurons.bias[classes] += RESTING
        neurons.bias[TARGET] -= RESTING
        if source is not None:
            veto = -2 * strength * (matchers.sum(0) - matchers[source])
            neurons.weight[classes] += veto
            neurons.bias[classes] -= CONTRAST * (veto * signs[source]).sum()
    neurons.bias -= 0.5 * neurons.weight.sum((1, 2, 3))
    return model


def suspect(backdoored, classes=5, shape=(3, 12, 16), source=None, covered=None, seed=0):
    """The network with 12 clean images of each class, or of the `covered` ones."""
    labels = torch.tensor(covered or range(classes)).repeat_interleave(12)
    noise = 0.02 * torch.randn(len(labels), *shape, generator=torch.Generator().manual_seed(1))
    images = 0.5 + CONTRAST * templates(classes, shape)[labels] + noise
    return Suspect(network(backdoored, classes, shape, source), images, labels, torch.Generator().manual_seed(seed))
