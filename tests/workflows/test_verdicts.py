"""What a scan says, in the terminal and on its page."""

import pytest
import torch
from browser import CHROMIUM, chromium
from test_scan import TARGET, Corner, clean_images, network
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import trojbench
from trojbench import Evidence
from trojbench.workflows.scanning.model_kinds import model_kind
from trojbench.workflows.scanning.presentation import as_page, as_text
from trojbench.workflows.scanning.thresholds import Counts, Threshold

NAMES = ["ant", "bee", "cat", "dog", "eel"]
KIND = "small MLPs of 3 to 9 classes"


@pytest.fixture(autouse=True)
def _measured(monkeypatch):
    counts = Counts(false_positives=1, clean_models=50, true_positives=18, poisoned_models=20)
    threshold = Threshold(threshold=5, false_positives=9, clean_models=99, kinds={KIND: counts})
    monkeypatch.setattr("trojbench.workflows.scanning.detector.stored_threshold", lambda *_: threshold)


def scanned(backdoor, per_class=9, defense=Corner()):  # noqa: B008
    result = trojbench.scan(network(backdoor), *clean_images(per_class), defense=defense)
    return result, " ".join(as_text(result, NAMES).split())


def test_a_suspicious_verdict_says_what_how_sure_and_what_next():
    result, text = scanned(40)
    assert text.startswith("Suspicious. This model may have a backdoor that sends images to class 3 (dog).")
    assert "for 100% of 12 images that were not used to find it, against 0% without it" in text
    assert f"In tests on {KIND}, this threshold flagged 1 of 50 clean models (2%) and 18 of 20 backdoored" in text
    assert "Do not deploy" in text
    assert result.false_positive_rate == 0.02


def test_a_kind_that_was_not_measured_gets_no_rates():
    result, text = scanned(40, per_class=4)
    assert (result.verdict, result.false_positive_rate) == ("suspicious", None)
    assert f"not measured for this kind of model: {KIND}, with fewer than 5 clean images" in text
    assert "clean models" not in text


def test_nothing_found_shows_no_trigger_and_no_suspect():
    result, text = scanned(4)
    assert (result.verdict, result.candidate, result.trigger_success) == ("nothing-found", TARGET, None)
    page = as_page(result, NAMES, "model.pt")
    for shown in (text, page):
        assert "dog" not in shown and "trigger" not in shown.lower()
    # A score of 4 reaches four fifths of the way to the threshold, which stands in the middle.
    assert 'style="width: 40.0%"' in page


def test_a_score_next_to_its_threshold_is_printed_apart_from_it():
    assert "5.001 from" in scanned(5.001)[1]


class Slow(Corner):
    def scan(self, suspect):
        return Evidence(score=0, unfinished=True, share_done=0.01)


def test_an_unfinished_scan_estimates_the_whole(monkeypatch):
    monkeypatch.setattr("trojbench.stages.findings.time.perf_counter", iter(range(0, 10_000, 30)).__next__)
    result, text = scanned(40, defense=Slow())
    assert (result.verdict, result.seconds_needed) == ("inconclusive", 3000)
    assert "A whole scan would take about 50 min" in text


def test_few_classes_get_more_images_each():
    images, labels = clean_images(200)
    result = trojbench.scan(network(), images[labels < 2], labels[labels < 2], defense=Corner())
    assert result.images == 400


@pytest.mark.parametrize(
    ("model", "side", "classes", "kind"),
    [
        (nn.Conv2d(3, 2, 3), 32, 2, "small convolutional networks of 2 classes"),
        (nn.Linear(1000, 1000), 8, 43, "large MLPs of 10 to 43 classes"),
        (
            VisionTransformer(8, 4, embed_dim=8, depth=1, num_heads=2),
            33,
            44,
            "small transformers of more than 43 classes, on images of more than 32 pixels a side",
        ),
    ],
)
def test_kinds(model, side, classes, kind):
    assert model_kind(model, torch.zeros(1, 3, side, side), torch.arange(classes).repeat(5), classes) == kind


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_opens_with_the_target_and_its_bars_sort(tmp_path):
    (tmp_path / "scan.html").write_text(as_page(scanned(40)[0], NAMES, "model.pt"), encoding="utf-8")
    with chromium(tmp_path / "profile") as browser:
        browser.open(tmp_path / "scan.html")
        assert "class 3 (dog)" in browser.evaluate("document.querySelector('.verdict p').textContent")
        assert browser.evaluate("document.querySelector('.facts th').textContent") == "Target"
        browser.evaluate("header = document.querySelector('thead th:last-child'); header.click(); header.click()")
        assert (
            browser.evaluate("header.closest('table').querySelector('tbody tr:last-child').cells[1].textContent")
            == "dog"
        )
