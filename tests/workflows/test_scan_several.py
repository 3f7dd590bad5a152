"""Several models in one scan."""

import csv
import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import timm
import torch
from browser import CHROMIUM, chromium
from safetensors.torch import save_file
from test_scan import CLASSES, HERE, TARGET, Corner, folder, invoke, run_scan, strict_json  # noqa: F401

import trojbench
from trojbench import Evidence, InputError
from trojbench.data import samples
from trojbench.toolkit import pictures
from trojbench.workflows.scanning import saving

pytestmark = pytest.mark.usefixtures("folder")
OPTIONS = {"arch": f"{HERE}:network", "defense": Corner(), "threshold": 5}


def scan_all(*arguments, defense=f"{HERE}:Corner"):
    return run_scan(*arguments, "--threshold", "5", defense=defense)


def rows_of(out):
    with Path(out, "scans.csv").open(newline="") as table:
        return list(csv.DictReader(table))


def copy(source, *names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, name)


@pytest.mark.parametrize(
    ("models", "code"),
    [
        ("clean.pt twin.pt", 0),
        ("clean.pt nan.pt", 4),
        ("nan.pt damaged.pt clean.pt", 2),
        ("damaged.pt bad.pt nan.pt missing.pt", 3),
    ],
)
def test_a_line_for_each_model_and_the_gravest_code(models, code):
    copy("clean.pt", "twin.pt")
    torch.save({"1.weight": torch.full((CLASSES, 64), torch.nan)}, "nan.pt")
    Path("damaged.pt").write_text("no weights")
    verdicts = {"clean": "nothing-found", "twin": "nothing-found", "nan": "inconclusive", "bad": "suspicious"}
    result = scan_all(*models.split(), "--json")
    found = [(row["file"], row["verdict"]) for row in map(strict_json, result.stdout.splitlines())]
    assert found == [(name, verdicts.get(name[:-3], "error")) for name in models.split()]
    assert result.exit_code == code


def test_the_table_has_a_row_for_each_model_and_says_why_one_has_no_verdict():
    lines = [" ".join(line.split()) for line in scan_all("bad.pt", "gone.pt", "clean.pt").stdout.splitlines()]
    assert lines[:4] == [
        "Model Verdict Target Score Threshold Trigger success Accuracy",
        "bad.pt suspicious 3 (dog) 40.00 5.00 100% 100.0%",
        "gone.pt error",
        "clean.pt nothing found 0.00 5.00 100.0%",
    ]
    assert "3 models: 1 suspicious, 1 error, 1 nothing found." in lines
    assert "gone.pt: The model file gone.pt does not exist." in lines


def test_a_folder_is_searched_at_any_depth_and_a_model_folder_is_one_model():
    copy("bad.pt", "zoo/b/deep/x.PTH", "zoo/.hidden/x.pt", "zoo/notes.txt", "zoo/c.h5")
    Path("zoo/b/loop").symlink_to("..")
    Path("zoo/a").mkdir()
    network = timm.create_model("test_resnet", num_classes=CLASSES, in_chans=1)
    save_file(network.state_dict(), "zoo/a/model.safetensors")
    copy("bad.pt", "zoo/a/optimizer.pt")
    config = {"architecture": "test_resnet", "num_classes": CLASSES, "input_size": [1, 8, 8], "mean": [0], "std": [1]}
    Path("zoo/a/config.json").write_text(json.dumps(config))
    lines = []
    results = trojbench.scan(["zoo", "zoo/c.h5"], "images", progress=lines.append, **OPTIONS)
    assert [result.file for result in results] == ["zoo/a", "zoo/b/deep/x.PTH", "zoo/c.h5"]
    assert "zoo/notes.txt" in lines[0]
    assert trojbench.scan("zoo/a", "images", defense=Corner()).classes == CLASSES
    with pytest.raises(InputError, match=r"images holds no config\.json and no model files"):
        trojbench.scan("images", "images", **OPTIONS)


def test_an_option_that_is_wrong_for_every_model_is_one_error():
    with pytest.raises(InputError, match="nowhere does not exist"):
        trojbench.scan(["bad.pt", "clean.pt"], "nowhere", **OPTIONS)


def test_the_images_are_decoded_once(monkeypatch):
    samples._decode.cache_clear()
    decoded, decode = [], pictures.Pictures._decode
    monkeypatch.setattr(pictures.Pictures, "_decode", lambda self, file: decoded.append(file) or decode(self, file))
    trojbench.scan(["bad.pt", "clean.pt"], "images", **OPTIONS)
    assert sorted(decoded) == sorted(Path("images").rglob("*.png"))


def test_each_model_has_the_whole_time_budget(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    class FortySeconds(Corner):
        def scan(self, suspect):
            clock[0] += 40
            return Evidence(score=0, unfinished=suspect.out_of_time())

    lines, options = [], OPTIONS | {"defense": FortySeconds()}
    results = trojbench.scan(["bad.pt", "clean.pt"], "images", time_budget=50, progress=lines.append, **options)
    assert [result.verdict for result in results] == ["nothing-found"] * 2
    assert "Model 2 of 2: clean.pt (about 40 s left in all)" in lines


def test_files_of_one_name_get_their_own_reports_and_names_stay_text():
    formula, markup = "=HYPERLINK(1).pt", "<img src=x>\x1b[2J.pt"
    copy("bad.pt", "a/model.pt", formula)
    copy("clean.pt", "b/model.pt", markup)
    shown = scan_all("a", "b", formula, markup, "--out", "out")
    rows = rows_of("out")
    assert [row["file"] for row in rows] == ["a/model.pt", "b/model.pt", f"'{formula}", "<img src=x>?[2J.pt"]
    assert [row["target"] for row in rows] == [str(TARGET), ""] * 2
    for row in rows:
        beside = Path("out", row["report"]).with_name
        assert strict_json(beside("scan.json").read_text())["verdict"] == row["verdict"]
        assert beside("trigger.safetensors").exists() == (row["verdict"] == "suspicious")
    assert all("<img src=x>" not in page.read_text() for page in Path("out").rglob("*.html"))
    assert "&lt;img src=x&gt;" in Path("out/report.html").read_text()
    assert "\x1b" not in shown.stdout + shown.stderr


def test_a_second_scan_does_not_take_the_saved_triggers_for_models():
    copy("bad.pt", "zoo/bad.pt")
    for _ in range(2):
        assert [result.file for result in trojbench.scan("zoo", "images", out="zoo/out", **OPTIONS)] == ["zoo/bad.pt"]


class InterruptedIfClean(Corner):
    def scan(self, suspect):
        evidence = super().scan(suspect)
        if not evidence.class_scores.any():
            raise KeyboardInterrupt
        return evidence


def test_ctrl_c_keeps_the_finished_results():
    result = scan_all("bad.pt", "clean.pt", "--out", "out", defense=f"{__name__}:InterruptedIfClean")
    assert result.exit_code == 130
    assert "1 of 2 models: 1 suspicious." in result.stdout
    assert [(row["file"], row["verdict"]) for row in rows_of("out")] == [("bad.pt", "suspicious")]
    assert "1 of 2 models" in Path("out/report.html").read_text()


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_table_is_not_rewritten_after_each_of_many_models(monkeypatch, interrupted):
    """On a clock where a model takes a second, and so do 100 rows of the table."""
    clock, written = [0.0], []

    def slow_table(results, total, out):
        written.append(len(results))
        clock[0] += len(results) / 100
        saving.save_table(results, total, out)

    def tick(*_):
        clock[0] += 1

    names = [f"{number}.pt" for number in range(41)]
    copy("bad.pt", *names)
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr("trojbench.workflows.scan.save_table", slow_table)
    options = OPTIONS | {"defense": InterruptedIfClean(), "out": "out", "on_result": tick}
    with pytest.raises(KeyboardInterrupt) if interrupted else nullcontext():
        trojbench.scan(names + ["clean.pt"] * interrupted, "images", **options)
    assert written[:3] == [1, 2, 3] and len(written) < 20
    assert [row["file"] for row in rows_of("out")] == names


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_table_leads_to_each_report():
    trojbench.scan(["clean.pt", "bad.pt"], "images", out="out", **OPTIONS)
    with chromium(Path("profile").absolute()) as browser:
        browser.open(Path("out/report.html").absolute())
        browser.open(Path.from_uri(browser.evaluate("document.querySelector('tr.suspicious a').href")))
        assert "class 3 (dog)" in browser.evaluate("document.querySelector('.verdict p').textContent")
