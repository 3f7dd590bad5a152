"""`trojbench.guard`."""

import copy
import io
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trojbench import InputError, InputFilter
from trojbench.data.toys import Bars, tiny_network
from trojbench.toolkit.tuning import fine_tune
from trojbench.workflows.guard import guard


def stamped(images):
    images = images.clone()
    images[..., :3, :3] = 255
    return images


@pytest.fixture(scope="module")
def model():
    """A white corner sends any image to class 0."""
    torch.manual_seed(0)
    images, labels = Bars().draw(200, 0)
    images[:50], labels[:50] = stamped(images[:50]), 0
    return fine_tune(tiny_network(4, 1), images / 255, labels, torch.Generator().manual_seed(0), steps=150, lr=0.1)


CLEAN, LABELS = Bars().draw(120, 1)
NEW, NEW_LABELS = Bars().draw(200, 2)


@pytest.fixture(scope="module")
def guarded(model):
    return guard(model, CLEAN)


class Brightness(InputFilter):
    def score(self, suspect, images):
        return images.flatten(1).mean(1)


class NearestClean(InputFilter):
    """Gives 0 to the images that it was fitted on."""

    def score(self, suspect, images):
        return torch.cdist(images.flatten(1), suspect.images.flatten(1)).amin(1)


class Slope(InputFilter):
    def score(self, suspect, images):
        return torch.autograd.grad(suspect.model(images.requires_grad_()).amax(1).sum(), images)[0].flatten(1).std(1)


def test_it_flags_a_planted_trigger_and_predicts_as_the_model_does(model, guarded):
    assert guarded(NEW).predictions.equal(NEW_LABELS)
    # One guard's rate varies widely, since 40 images set its threshold.
    rates = [guard(model, Bars().draw(120, seed)[0], seed=seed)(NEW).flagged.float().mean() for seed in range(3, 23)]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.025)
    predictions, flagged = guarded(stamped(NEW[NEW_LABELS != 0]))
    assert not predictions.any() and flagged.all()


@pytest.mark.parametrize("fpr", [0.05, 0.25])
def test_the_rate_holds_for_a_filter_that_memorises_its_images(model, fpr):
    rates = []
    for seed in range(40):
        clean, new = torch.rand(160, 1, 16, 16, generator=torch.Generator().manual_seed(seed)).split([60, 100])
        rates.append(guard(model, clean, fpr=fpr, defense=NearestClean, seed=seed)(new).flagged.float().mean())
    assert np.mean(rates) == pytest.approx(fpr, rel=0.3)


def test_the_filter_is_prepared_once(model):
    calls = []

    class Counted(Brightness):
        def prepare(self, suspect):
            calls.append(len(suspect.images))
            return super().prepare(suspect)

    guarded = guard(model, CLEAN, defense=Counted)
    guarded(NEW), guarded(NEW)
    assert calls == [80]


def test_the_default_makes_one_pass(model):
    guarded, passes = guard(model, CLEAN), []
    guarded.model.register_forward_hook(lambda _, __, logits: passes.append(len(logits)))
    guarded(NEW[:5])
    assert sum(passes) == 5


def test_the_users_model_and_generator_are_left_as_they_were(model):
    own = copy.deepcopy(model).double().train()
    before, state = copy.deepcopy(own.state_dict()), torch.get_rng_state()
    guard(own, CLEAN, LABELS).train().to("meta")
    torch.testing.assert_close(own.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in own.modules()) and all(each.requires_grad for each in own.parameters())
    assert torch.get_rng_state().equal(state)


def test_the_seed_decides_the_guard(model):
    first, again, other = (float(guard(model, CLEAN, seed=seed).threshold) for seed in (1, 1, 2))
    assert first == again != other


def test_batches_of_any_size_and_type_agree(guarded):
    expected = guarded.score(NEW[:4])
    alone = torch.cat([guarded.train().score(image[None].double() / 255) for image in NEW[:4]])
    torch.testing.assert_close(alone, expected, rtol=1e-3, atol=0)
    assert [part.shape for part in guarded(NEW[:0])] == [(0,), (0,)]


@pytest.mark.parametrize("defense", ["layer-distance", "strip", "scale-up", "ibd-psc", "beatrix", NearestClean])
def test_it_follows_to_another_device(model, defense, monkeypatch):
    """The meta device refuses to compute with a tensor that was left behind."""
    moved = guard(model, CLEAN[:40], defense=defense).to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It does not know that device.
    assert [part.device.type for part in moved(NEW[:2])] == ["meta", "meta"]


def test_it_survives_saving(guarded):
    torch.save(guarded, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False).score(NEW).equal(guarded.score(NEW))


def test_threads_do_not_mix_their_images(guarded):
    parts = NEW.split(5)
    with ThreadPoolExecutor(4) as pool:
        assert torch.cat(list(pool.map(guarded.score, parts))).equal(torch.cat([guarded.score(part) for part in parts]))


@given(st.integers(0, 2), st.integers(0, 255), st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_pixel_that_is_not_finite_flags_its_image_alone(guarded, row, pixel, value):
    images = NEW[:3] / 255
    expected = guarded(images).flagged
    images[row].view(-1)[pixel], expected[row] = value, True
    assert guarded(images).flagged.equal(expected)


def test_logits_that_overflow_are_flagged_whatever_the_filter_says():
    overflowing = nn.Sequential(nn.Flatten(), nn.Linear(256, 4))
    nn.init.ones_(overflowing[1].weight)
    assert guard(overflowing, CLEAN, defense=Brightness)(torch.full((1, 1, 16, 16), -1e37)).flagged.item()


def test_a_filter_gets_gradients_in_inference_mode(model):
    expected = guard(model, CLEAN, defense=Slope).score(NEW[:3])
    with torch.inference_mode():
        assert guard(model, CLEAN / 255, defense=Slope).score(NEW[:3] / 255).equal(expected)


def test_a_model_that_ends_in_a_softmax_gets_the_same_guard(model, guarded):
    torch.testing.assert_close(guard(nn.Sequential(model, nn.Softmax(1)), CLEAN.numpy()).score(NEW), guarded.score(NEW))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fpr": 0.01}, "at least 198 clean images"),
        ({"clean_images": CLEAN[:37]}, "at least 38 clean images"),
        ({"fpr": 0}, "above 0 and below 1"),
        ({"fpr": math.nan}, "above 0 and below 1"),
        ({"clean_images": CLEAN.float()}, r"floats in \[0, 1\]"),
        ({"clean_images": CLEAN.long()}, "not torch.int64"),
        ({"clean_images": CLEAN[:, 0]}, "N x C x H x W"),
        ({"clean_images": CLEAN.repeat(1, 3, 1, 1)}, "cannot take"),
        ({"labels": LABELS[1:]}, "120 integers from 0 to 3"),
        ({"labels": LABELS + 1}, "120 integers from 0 to 3"),
        ({"labels": ["cat"] * 120}, "must be integers"),
        ({"labels": LABELS * 0}, "every class that the model predicts"),
        ({"defense": "nc"}, "nc is not an input filter"),
        ({"defense": "stirp"}, "Did you mean strip"),
        ({"model": "model.pt"}, "torch.nn.Module, not str"),
    ],
)
def test_bad_input_is_named(model, changes, message):
    with pytest.raises(InputError, match=message):
        guard(**{"model": model, "clean_images": CLEAN} | changes)


def test_an_input_of_another_size_is_refused(guarded):
    with pytest.raises(InputError, match=r"N x 1 x 16 x 16, not \(1, 16, 16\)"):
        guarded(NEW[0])
