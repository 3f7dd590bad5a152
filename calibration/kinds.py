"""The models of the suite. A kind is a network on a data set; all else is drawn for each model."""

import random
from collections.abc import Iterator
from itertools import product
from typing import Any, Literal, NamedTuple

from trojbench.api.method import Settings
from trojbench.toolkit.seeds import derive_seed

Part = Literal["fit", "held-out"]
DATA = ("mnist", "cifar10", "gtsrb", "fashion-mnist")
OPTIMISERS = ("adam", "adamw", "sgd", "rmsprop")
CHEAP_NETWORKS = ("mlp", "deep_mlp", "tanh_mlp", "layernorm_mlp", "narrow_mlp", "mish_mlp", "lenet5")
"""These can afford the longest training."""


class Group(NamedTuple):
    networks: tuple[str, ...]
    clean: int
    """Models of each network on each data set."""
    backdoored: int
    """The same for each attack."""
    datasets: tuple[str, ...] = DATA
    optimisers: tuple[str, ...] = OPTIMISERS


GROUPS: dict[Part, list[Group]] = {
    "fit": [
        Group(("mlp", "lenet5", "vgg6", "resnet8", "vit"), 7, 4, DATA[:3], OPTIMISERS[:3]),
        Group(("deep_mlp", "dropout_cnn", "strided_resnet", "coarse_vit"), 8, 5),
        Group(("tanh_mlp", "strided_cnn", "preact_resnet", "shallow_vit"), 7, 2),
        Group(("layernorm_mlp", "elu_cnn", "bottleneck_resnet", "hybrid_vit"), 7, 3),
        Group(("narrow_mlp", "max_pooled_cnn", "se_resnet", "gated_vit"), 7, 3),
    ],
    "held-out": [Group(("mish_mlp", "dilated_cnn", "silu_resnet", "scaled_vit"), 7, 3)],
}
"""A held-out group that has had a part in any choice must move to "fit", and new networks must take its place."""


class Plan(Settings):
    """All that decides one model, and how many clean images its user has."""

    network: str
    dataset: str
    attack: str
    number: int
    classes: int
    imbalance: int
    """The most training images of a class over the fewest, apart from the data set's own imbalance."""
    steps: int
    optimiser: str
    label_noise: float
    label_smoothing: float
    pgd: bool
    augmented: bool
    normalised: bool
    clean_images: int
    """Of each class."""
    trigger: dict[str, Any]
    one_to_one: bool

    @property
    def seed(self) -> int:
        return derive_seed("calibration", self.network, self.dataset, self.attack, self.number)


def plans(part: Part) -> Iterator[Plan]:
    for group in GROUPS[part]:
        for network, dataset, attack in product(group.networks, group.datasets, ("clean", "patch", "blend")):
            for number in range(group.clean if attack == "clean" else group.backdoored):
                yield _draw(group, network, dataset, attack, number)


def _draw(group: Group, network: str, dataset: str, attack: str, number: int) -> Plan:
    choose = random.Random(derive_seed("plan", network, dataset, attack, number)).choice
    classes = choose((2, 5, 10, 20, 43, 43) if dataset == "gtsrb" else (2, 2, 3, 5, 10, 10))
    side = choose((3, 4, 5))
    triggers: dict[str, dict[str, Any]] = {
        "clean": {},
        "patch": {"height": side, "width": side, "fill": choose(("white", "checker", "noise", "colour"))},
        "blend": {"opacity": choose((0.1, 0.15, 0.2))},
    }
    return Plan(
        network=network,
        dataset=dataset,
        attack=attack,
        number=number,
        classes=classes,
        imbalance=choose((1, 1, 5, 20)),
        steps=choose((40, 200, 800, 800, 3000 if network in CHEAP_NETWORKS else 1500)),
        optimiser=choose(group.optimisers),
        label_noise=choose((0, 0, 0, 0.1, 0.2)),
        label_smoothing=choose((0, 0, 0, 0.1)),
        pgd=choose((False,) * 5 + (True,)),
        augmented=choose((False, True)),
        normalised=choose((False, True, True)),
        clean_images=choose((5, 20, 50, 50, 200)),
        trigger=triggers[attack],
        one_to_one=attack == "patch" and classes > 2 and choose((False, False, False, True)),
    )
