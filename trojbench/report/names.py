"""The proper names of methods, data and networks, and what the measures' abbreviations stand for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from trojbench.config import registry
from trojbench.report.formats import View
from trojbench.results.detection import ALL
from trojbench.results.records import CLEAN, Records

MEASURES = {
    "ACC": "accuracy on clean images",
    "ASR": "attack success rate",
    "RA": "robust accuracy",
    "DER": "defense effectiveness rating",
    "AUC": "area under the ROC curve, 0.5 for chance",
    "TPR": "true-positive rate",
    "FPR": "false-positive rate",
    "PGD": "projected gradient descent",
    "PSNR": "peak signal-to-noise ratio",
    "SSIM": "structural similarity",
    "MSE": "mean squared error",
    "SD": "standard deviation",
    "n": "number of models",
}
NETWORKS = {"lenet": "LeNet", "resnet": "ResNet", "densenet": "DenseNet", "vgg": "VGG", "vit": "ViT", "_bn": "-BN"}
NAMING_COLUMNS = ("Attack", "Defense", "Against", "Experiment")


def measures_in(*texts: str) -> list[str]:
    words = set(re.findall(r"\w+", " ".join(texts)))
    return [measure for measure in MEASURES if measure in words]


def spelt_out(measures: Sequence[str]) -> str:
    return "; ".join(f"{measure}: {MEASURES[measure]}" for measure in measures) + "." * bool(measures)


@cache
def installed(label: str, kinds: tuple[str, ...] = ("attacks", "defenses")) -> dict[str, Any]:
    """The title and version of the registered method, if there is one. None of its code is run."""
    return next((registry.literals(kind, label) for kind in kinds if label in registry.names(kind)), {})


def dataset_name(label: str) -> str:
    return installed(label, ("datasets",)).get("title", label)


def network_name(arch: str) -> str:
    return re.sub("|".join(NETWORKS), lambda match: NETWORKS[match[0]], arch).replace("_half", " at half width")


def setting(zoo: Records) -> list[str]:
    """The parts of the zoo's name, in words for print."""
    protocol = zoo.protocol
    words = {
        protocol.dataset: dataset_name(protocol.dataset),
        protocol.arch: network_name(protocol.arch),
        "fine-tuned": "fine-tuned",
        protocol.training: "PGD training" if protocol.training == "pgd" else "standard training",
        protocol.goal: protocol.goal,
    }
    parts, rest = [], zoo.name
    for word, proper in words.items():
        if word and proper and f"{rest} ".startswith(f"{word} "):
            parts.append(proper)
            rest = rest.removeprefix(word).strip()
    return [*parts, rest] if rest else parts


class Names:
    """For the methods of some zoos. A title is a proper name, and after a comma what that stands for."""

    def __init__(self, zoos: Sequence[Records]) -> None:
        self.titles = {
            label: title
            for zoo in zoos
            for label, method in zoo.methods.items()
            if (title := method.get("title", installed(label).get("title")))
        }

    def proper(self, label: str) -> str:
        method, _, part = label.partition("/")
        if method not in self.titles:
            return label.capitalize() if label in (ALL, CLEAN) else label
        return self.titles[method].partition(",")[0] + (f" ({part})" if part else "")

    def introduced(self, label: str) -> str:
        """For a method's first mention, as in "Refool (ref, the reflection backdoor)"."""
        proper, _, meaning = self.titles.get(label, label).partition(", ")
        aside = ", ".join(filter(None, ["" if label in (proper, proper.lower()) else label, meaning]))
        return f"{proper} ({aside})" if aside else proper

    @property
    def legend(self) -> str:
        entries = [f"{label}: {title}" for label, title in self.titles.items() if label != title]
        return "; ".join(entries) + "." * bool(entries)

    def for_print(self, view: View, setting: Sequence[str] = (), experiments: Mapping[str, str] = {}) -> View:
        """With proper names where the view has the names that users type, and with the setting in its title."""

        def proper(text: str) -> str:
            return experiments.get(text) or self.proper(text.removesuffix("*")) + "*" * text.endswith("*")

        named = [name in NAMING_COLUMNS for name in view.header]
        rows = [
            [
                replace(cell, text=proper(cell.text)) if is_name else cell
                for cell, is_name in zip(row, named, strict=True)
            ]
            for row in view.rows
        ]
        header = [view.header[0], *map(proper, view.header[1:])] if view.across else view.header
        title = view.title + (f": {', '.join(setting)}" if setting else "")
        return replace(view, title=title, header=header, rows=rows)
