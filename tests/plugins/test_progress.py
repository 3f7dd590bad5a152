"""Detectors report their progress."""

from dataclasses import replace

import numpy as np
import pytest

from trojbench.config import registry
from trojbench.workflows.checks.common import toy_suspect


@pytest.mark.parametrize("memory", [10**9, 30_000], ids=["at once", "in parts"])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("nc", {}),
        ("tabor", {}),
        ("mmbd", {}),
        ("dftnd", {}),
        ("di", {"inversion_steps": 10}),
        ("di", {"clean_images": True}),
    ],
)
def test_progress_rises_in_small_steps_to_the_end(monkeypatch, name, parameters, memory):
    monkeypatch.setattr("trojbench_plugins.components.inversion.network.ACTIVATIONS_AT_ONCE", memory)
    shares = [0.0]
    suspect = replace(toy_suspect((1, 16, 16), 0), progress=shares.append)
    registry.create("defenses", name, {"steps": 10, **parameters}).scan(suspect)
    assert shares[-1] == pytest.approx(1)
    assert np.diff(shares).min() > 0 and np.diff(shares).max() < 0.11
