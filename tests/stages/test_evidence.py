"""Evidence means the same to `run`, `evaluate` and `scan`."""

import pytest
import torch
from torch import nn

from trojbench import Defense, Evidence, InputError
from trojbench.stages.findings import make_suspect
from trojbench.workflows.scanning.detector import choose_detector


class Both(Defense):
    def scan(self, suspect):
        return Evidence(score=1000, features={"bias": list(suspect.model.parameters())[-1]})

    def fit(self, features, poisoned):
        return lambda rows: rows[:, 0] * 0 + 0.25


def test_with_features_the_score_is_the_learnt_one_everywhere(bench, tmp_path):
    tables = bench.run(defense=Both, models=5, epochs=1, admit_asr=0, out=tmp_path)
    assert set(tables.scores.score[tables.scores.defense == "Both"]) == {0.25}
    assert "Both/own" in set(tables.detection.defense)

    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 4))
    suspect = make_suspect(model, torch.zeros(2, 1, 2, 2), torch.arange(2), seed=0)
    finding = choose_detector(Both(), fitted=tmp_path / "detectors/Both.safetensors").examine(suspect)
    assert (finding.score, finding.parts) == (0.25, {"own": 1000})
    with pytest.raises(InputError, match="--fitted"):
        choose_detector(Both(), threshold=1.0).examine(suspect)
