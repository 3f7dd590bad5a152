import json
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import IMPLANTS, TINY, options
from detectors import STRIPES

from trojbench.config.suites import load_suite, read_settings, suite_paths
from trojbench.workflows.plan import plan

DETECTORS = Path(__file__).parents[1] / "detectors.py"
CONTRACT = {
    "models": "model attack seed source target acc asr asr_clean train_seconds",
    "attacks": "attack dataset arch training goal n acc acc_sd asr asr_sd asr_clean",
    "scores": "model defense poisoned score predicted_target status seconds",
    "detection": "attack defense n_clean n_poisoned failed auc auc_low auc_high accuracy tpr fpr seconds",
    "aiv": "attack defense n aiv aiv_sd p_value",
}
QUICK = ["--workers", 1, *options(TINY)]


def test_help_and_list_import_nothing_heavy():
    code = "import sys, trojbench.cli as c; c.app(['list'], standalone_mode=False); assert 'torch' not in sys.modules"
    assert "badnet" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


def test_list(cli):
    names = json.loads(cli("list", "--json")[1])
    assert set(names["attacks"]) >= {
        "utt",
        "badnet",
        "sig",
        "ref",
        "wanet",
        "imc",
        "tnn",
        "tb",
        "lb",
        "esb",
        "abe",
        "lc",
    }
    assert len(names["defenses"]) >= 12
    assert "Refool, the reflection backdoor" in cli("list")[1] and "2020" in cli("list")[1]
    described = cli("list", "wanet")[1]
    assert "wanet.strength = 0.5" in described and "Nguyen" in described and "control points" in described


def test_a_run_writes_the_contract_and_no_litter(cli):
    defenses = f"{DETECTORS}:Stripes,{DETECTORS}:LearntStripes"
    code, out, _ = cli(
        "run",
        "--attack",
        "SIG",
        "--defense",
        defenses,
        *QUICK,
        *options(IMPLANTS, STRIPES),
        "--models",
        5,
        "--export",
        "zoo",
    )
    assert code == 0 and out.index("Plan: 45 jobs") < out.index("AUC") < out.index("better than chance")
    assert sorted(path.name for path in Path().iterdir()) == ["results", "zoo"]
    for name, columns in CONTRACT.items():
        assert list(pd.read_csv(f"results/{name}.csv"))[: len(columns.split())] == columns.split()
    assert "data:image/png" in Path("results/report.html").read_text()

    # The cell's own command gives the cell again, and the exported zoo gives the same scores.
    cell = pd.read_csv("results/detection.csv").iloc[0]
    assert cli(*shlex.split(cell.command)[1:], "--out", "again", "--store", "empty", "--workers", 1)[0] == 0
    assert pd.read_csv("again/detection.csv").auc.tolist() == [cell.auc]
    arch = ["--arch", TINY["arch"]]
    assert (
        cli("evaluate", "zoo/zoo.csv", *arch, "--defense", f"{DETECTORS}:Stripes", "--out", "foreign", "--workers", 1)[
            0
        ]
        == 0
    )
    own, foreign = pd.read_csv("again/scores.csv"), pd.read_csv("foreign/scores.csv")
    assert foreign.model[0] == "models/sig-000.safetensors"
    assert foreign.score.tolist() == pytest.approx(own.score.tolist(), abs=1e-4)

    fitted = ["--fitted", "results/detectors/LearntStripes.safetensors", "--defense", f"{DETECTORS}:LearntStripes"]
    assert cli("scan", "zoo/models/sig-000.safetensors", *arch, "--data", "zoo/images", *fitted)[0] == 3


def test_a_wrapped_model_survives_export(cli):
    arguments = ["--defense", f"{DETECTORS}:Stripes", "--workers", 1]
    assert cli("run", "--attack", "esb", *arguments, *options(TINY), "--export", "zoo")[0] == 0
    assert cli("evaluate", "zoo/zoo.csv", "--arch", TINY["arch"], *arguments, "--out", "foreign")[0] == 0
    own, foreign = pd.read_csv("results/scores.csv"), pd.read_csv("foreign/scores.csv")
    assert len(own) == 2 and foreign.score.tolist() == pytest.approx(own.score.tolist(), abs=1e-4)


def test_failed_jobs_exit_with_four(cli):
    code, out, _ = cli("run", "--attack", "badnet", "--defense", f"{DETECTORS}:Broken", *QUICK)
    assert code == 4 and "ZeroDivisionError" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--attack badnt", "Did you mean badnet"),
        ("--attack utt --defense tpoo", "Did you mean topo"),
        ("--attack utt --set utt.nrom=5", "Did you mean utt.norm"),
        ("--attack utt --set utt.norm=-1", "utt.norm = -1"),
        ("--attack utt --set utt.norm=nan", "utt.norm = nan"),
        ("--attack utt --set badnet.height=4", "Cannot set badnet.height"),
        ("--attack utt --set recipe.lr=0", "recipe.lr = 0"),
        ("--attack utt --set utt.norm", "KEY=VALUE"),
        pytest.param("--attack utt --set utt.norm=" + "[" * 5000, "not valid JSON", id="nested"),
        ("--attack utt --set recipe.training=pgd", "--training"),
        ("--attack utt --set modles=3", "Did you mean models"),
        ("--attack utt --models 0", "models = 0"),
        ("--attack utt --models 10001", "10000"),
        ("--attack utt --training adversarial", "'standard' or 'pgd'"),
        ("--attack utt --dataset mnist5", "Did you mean mnist5k"),
        ("--attack utt --set target=4", "target = 4"),
        ("--attack utt,utt", "twice"),
        ("--attack badnet --set badnet.height=17", "17x3 patch"),
        ("--attack badnet --set badnet.rate=0.001", "is 0 images"),
        ("--attack missing.py:Idea", "missing.py does not exist"),
        ("--attack utt --executor slurm", "Unknown executor"),
        ("--attack utt --out /dev/null/x", "Cannot write"),
        ("--defense nc", "Name an attack"),
    ],
)
def test_bad_input_gets_one_message_before_any_training(cli, tmp_path, arguments, message):
    code, _, error = cli("run", *QUICK, *arguments.split())
    assert code == 2 and message in error and error.count("\n") == 1
    assert not list(tmp_path.glob("store/entries/*"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_type_it(cli, encoding):
    text = "# mine\r\nAttack: badnet, TB\r\n\r\nMODELS: '3'\r\nadmit-asr: 0\r\nset:\r\n  tb: {opacity: 5e-1}\r\n"
    Path("run.yaml").write_bytes(text.encode(encoding))
    code, out, _ = cli("run", "--config", "run.yaml", "--dry-run", *options(TINY), "--models", 2)
    assert code == 0 and "2 badnet, 2 tb, 2 clean" in out and "16 to run" in out and "Estimated time" in out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("attack: utt\nmodels: 2\nModels: 3", "line 3"),
        ("attack: utt\nset:\n\tutt.norm: 3", "line 3"),
        ("attacks: utt", "Did you mean attack"),
        ("- utt", "name: value"),
        pytest.param("attack: " + "[" * 1000 + "]" * 1000, "20 levels", id="nested"),
        pytest.param("attack: " + "[" * 100_000, "20 levels", id="unclosed"),
        pytest.param("- " * 100_000, "20 levels", id="nested blocks"),
        ("attack: &loop [*loop]", "contains itself"),
        ("attack: utt\nname: 2024-13-01", "line 2"),
        ("attack: utt\n[a, b]: 1", "a key must be a name"),
        ("attack: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_bad_config_is_explained(cli, text, message):
    Path("run.yaml").write_text(text)
    code, _, error = cli("run", "--config", "run.yaml")
    assert code == 2 and message in error


def test_no_break_spaces_read_as_spaces_except_within_a_name(tmp_path):
    text = "attack: [badnet, tb] # two\nset:\n  tb.rate: 0.3 \ndefense:\n  - nc\ndataset: my images\n"
    (tmp_path / "run.yaml").write_bytes(text.replace(" ", "\u00a0").encode())
    expected = {"attack": ["badnet", "tb"], "set": {"tb.rate": 0.3}, "defense": ["nc"], "dataset": "my\u00a0images"}
    assert read_settings(tmp_path / "run.yaml") == expected


@pytest.mark.parametrize("asked", ["--defense=topo", "--analysis=topology"])
def test_without_gudhi_topology_says_how_to_get_it(cli, tmp_path, monkeypatch, asked):
    monkeypatch.setitem(sys.modules, "gudhi", None)
    code, _, error = cli("run", "--attack", "badnet", asked, *QUICK)
    assert code == 2 and "pip install gudhi" in error and not list(tmp_path.glob("store/entries/*"))


def test_a_sweep_refuses_a_setting_that_no_experiment_uses(cli):
    Path("suite.yaml").write_text("tb.rate: 0.3\nexperiments: [{attack: badnet}, {attack: sig}]")
    first, second = load_suite("suite.yaml", {"sig.amplitude": 0.2}).experiments
    assert (first.set, second.set) == ({}, {"sig.amplitude": 0.2})
    code, _, error = cli("sweep", "suite.yaml", "--set", "utt.norm=5")
    assert code == 2 and "Cannot set utt.norm" in error


def test_a_sweep_gives_the_papers_shape(cli):
    Path("suite.yaml").write_text(
        "attack: [badnet, tb]\nmodels: 2\ngrid: {training: [standard, pgd], attack.rate: [0.2, 0.5]}"
    )
    assert cli("sweep", "suite.yaml", *QUICK, "--models", 2)[0] == 0
    assert pd.read_csv("results/tables/asr.csv").shape == (4, 3)
    models = pd.read_csv("results/models.csv")
    assert models.model.is_unique and set(models.poisoned_images.dropna()) == {8, 20}
    assert Path("results/tables/asr.tex").read_text().count(r"$\pm$") >= 8

    assert cli("run", "--attack", "badnet", *QUICK)[0] == 0
    assert not list(Path("results/tables").glob("*/*")), "the earlier report's tables are gone"


@pytest.mark.parametrize("suite", suite_paths())
def test_every_suite_can_be_planned(bench, suite):
    for experiment in load_suite(suite, {"models": 1, "controls": 1}).experiments[:2]:
        assert plan(experiment, bench.store, dry_run=True).jobs()


def test_no_command_loses_a_file_that_it_did_not_write(cli):
    assert cli("run", "--attack", "badnet", *QUICK, "--set", "recipe.lr=1e-9")[1].count("near chance") == 2
    assert cli("leaderboard", "results")[0] == 0
    assert Path("results/records.jsonl").exists() and Path("results/report.html").exists()

    Path("results/models.csv").write_text("file,poisoned\n")
    code, _, error = cli("run", "--attack", "badnet", *QUICK)
    assert code == 2 and "models.csv" in error and Path("results/models.csv").read_text() == "file,poisoned\n"
