"""The example package: each plugin conforms, does what it says, and is shown in the manual as it is."""

import re
import tomllib
from pathlib import Path

import pytest

import trojbench
from trojbench.config import registry
from trojbench.testing import assert_conforms

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "examples" / "plugin"
GROUPS = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]["entry-points"]
FILES = {
    name: f"{PACKAGE}/{entry.replace('.', '/').replace(':', '.py:')}"
    for group in GROUPS.values()
    for name, entry in group.items()
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"dataset": FILES["digits"], "goal": "all-to-one", "models": 4, "epochs": 15}
    options = {"store": tmp_path_factory.mktemp("store"), "workers": 1, "progress": False}
    return lambda attack, defense=(), **changes: trojbench.run(attack, defense, **(settings | options | changes))


def against_a_patch(run, name, **changes):
    return run("badnet", FILES[name], set={"badnet.height": 4, "badnet.width": 4}, **changes)


def test_the_package_registers_one_of_each_kind_in_its_group():
    for kind, bases in registry.KINDS.items():
        plugins = [registry.load(kind, FILES[name]) for name in GROUPS[f"trojbench.{kind}"]]
        assert [plugin.__base__.__name__ for plugin in plugins] == list(bases)


@pytest.mark.parametrize("name", FILES)
def test_each_conforms(name):
    assert not [check for check in assert_conforms(FILES[name]) if "says why not" in check]


def test_the_attack_implants_and_the_data_set_is_learnt(run):
    row = run(FILES["frame"], models=1).attacks.iloc[0]
    assert row.acc > 0.8 and row.asr > 0.8 and row.asr_clean < 0.2


def test_the_detector_tells_poisoned_models_and_their_targets(run):
    tables = against_a_patch(run, "occlusion")
    poisoned = tables.scores[tables.scores.poisoned.astype(bool)].merge(tables.models, on="model")
    assert tables.detection.auc[0] > 0.8 and (poisoned.predicted_target == poisoned.target).mean() >= 0.75


def test_the_input_filter_beats_chance(run):
    row = against_a_patch(run, "noisy").filters.iloc[0]
    assert row.auc > 0.6 and row.tpr > 3 * row.fpr


@pytest.mark.parametrize("name", ["tune", "outliers", "vetting"])
def test_the_backdoor_goes_and_the_accuracy_stays(run, name):
    row = against_a_patch(run, name, models=2).mitigation.set_index("attack").loc["badnet"]
    assert row.asr_before > 0.9 and row.asr < 0.5 and row.acc > row.acc_before - 0.05


def test_the_manual_shows_the_package_as_it_is():
    page = (ROOT / "docs" / "plugins.md").read_text()
    shown = dict(re.findall(r"Save this as `(\w+\.py)`:\n\n```python\n(.*?)```", page, re.DOTALL))
    for file in (PACKAGE / "trojbench_example").glob("[!_]*.py"):
        assert shown.pop(file.name) == file.read_text()
    assert list(shown) == ["test_plugins.py"]
    [entry_points] = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert tomllib.loads(entry_points)["project"]["entry-points"] == GROUPS
