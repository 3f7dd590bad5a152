"""Times TrojanZoo at its defaults on CIFAR-sized noise. Run by the Python of TrojanZoo's own environment.

Usage: trojanzoo_driver.py WORK:IMAGES... Prints the seconds that each work takes on all 50,000 images.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import matplotlib.cm
import numpy as np
import torch
import torchvision

FULL = 50_000
CLASSES = 10
ABS_CANDIDATES = 20
"""It inverts up to 20 neurons in each layer; this counts one layer's, and leaves out the search for them."""


class NoiseCifar(torchvision.datasets.CIFAR10):
    def __init__(self, count: int, transform: Any = None, **_: Any) -> None:
        torchvision.datasets.VisionDataset.__init__(self, ".", transform=transform)
        self.data = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        self.targets = [index % CLASSES for index in range(count)]


def timed(work: Callable[[], Any]) -> float:
    """The second call, so that the peer pays for no warming up."""
    for _ in range(2):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return time.perf_counter() - started


def seconds(work: str, images: int) -> float:
    vars(matplotlib.cm)["get_cmap"] = matplotlib.colormaps.get_cmap  # TrojanZoo imports this removed name.
    import trojanvision

    cifar = trojanvision.datasets.class_dict["cifar10"]
    cifar._get_org_dataset = lambda self, mode, **options: NoiseCifar(images * (10 if work == "di" else 1), **options)
    trojanvision.environ.create(verbose=0, tqdm=False)
    dataset = trojanvision.datasets.create("cifar10")
    adversarial = {"adv_train": "pgd", "adv_train_iter": 5} if work == "pgd" else {}
    model = trojanvision.models.create("resnet18_comp", dataset=dataset, **adversarial)
    if work in ("standard", "pgd"):
        optimiser, _ = model.define_optimizer(lr=0.1, momentum=0.9, weight_decay=5e-4)
        return timed(lambda: model._train(1, optimiser, validate_interval=0, verbose=False)) * FULL / images

    mark = trojanvision.marks.create(dataset=dataset, mark_height=32, mark_width=32)
    attack = trojanvision.attacks.create("badnet", dataset=dataset, model=model, mark=mark)
    name = {"nc": "neural_cleanse", "di": "deep_inspect"}.get(work, work)
    defense = trojanvision.defenses.create(name, dataset=dataset, model=model, attack=attack, original=True)
    epochs, defense.defense_remask_epoch = defense.defense_remask_epoch, 1
    if work == "abs":
        defense.defense_remask_epoch = 4
        invert = trojanvision.defenses.ModelInspection.optimize_mark
        part = timed(lambda: invert(defense, 0, defense.loader, verbose=False, layer="features.layer4", neuron=0))
        return part * epochs / 4 * ABS_CANDIDATES
    share = defense.sample_ratio if work == "di" else 1
    return timed(lambda: defense.optimize_mark(0, verbose=False)) * epochs * CLASSES * share * FULL / images


if __name__ == "__main__":
    orders = [argument.split(":") for argument in sys.argv[1:]]
    print("\n", *[seconds(work, int(images)) for work, images in orders])
