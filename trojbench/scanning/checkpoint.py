"""Scans a model file with a folder of images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from trojbench.data.class_map import assign_outputs, output_names, read_class_map
from trojbench.data.samples import Sample
from trojbench.hardware import default_device
from trojbench.models.loading import load_model
from trojbench.scanning.detector import Detector
from trojbench.scanning.inspection import IMAGES_PER_CLASS, inspect_model
from trojbench.scanning.result import ScanResult


@dataclass(frozen=True)
class Checkpoint:
    """A model and its clean images, as the user names them."""

    model: str
    data: Path
    arch: str | None = None
    mean: str | None = None
    std: str | None = None
    size: int | None = None
    class_map: Path | None = None

    def scan(
        self, detector: Detector, deadline: float, seed: int, progress: Callable[[str], None]
    ) -> tuple[ScanResult, list[str]]:
        """The result, and the name of each of the model's outputs."""
        class_map = read_class_map(self.class_map) if self.class_map else None
        sample = Sample.of_folder(self.data, IMAGES_PER_CLASS)
        loaded = load_model(self.model, self.arch, sample.shape, self.mean, self.std, self.size)
        outputs = assign_outputs(sample.class_folders, loaded.classes, loaded.class_names, class_map)
        images, labels = sample.read(loaded.shape, loaded.crop, outputs)
        model = loaded.model.to(default_device())
        result = inspect_model(
            model, images, labels, detector, deadline, seed, loaded.arch, bool(loaded.mean), progress
        )
        names = output_names(outputs, loaded.classes, loaded.class_names)
        target_name = None if result.target is None else names[result.target]
        return replace(result, target_name=target_name, notes=loaded.notes + result.notes), names
