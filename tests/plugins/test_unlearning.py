"""How the default repair chooses the triggers that it unlearns."""

import pytest
import torch
import wired
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from trojbench.toolkit.seeds import generator
from trojbench_plugins.components.inversion.families import Additive, Smooth, Trigger, Veil
from trojbench_plugins.components.progress import unreported
from trojbench_plugins.components.unlearning import LEAST_WEIGHT, LikelyTriggers, standing_out


def test_a_smooth_pattern_is_torchs_bilinear_interpolation():
    values, black = torch.rand(3, 4, 5, generator=generator(0)), torch.zeros(1, 3, 9, 14)
    expected = functional.interpolate(values[None], (9, 14), mode="bilinear", align_corners=True)
    torch.testing.assert_close(Trigger(Smooth(Additive()), values)(black), expected)


def test_a_veil_mixes_in_a_picture_of_the_set_contrast():
    # The picture is 0.5 + 0.2 and 0.5 - 0.2, and a quarter of it joins three quarters of white.
    veiled = Trigger(Veil(rms=0.2, opacity=0.25), torch.tensor([[[3.0, -3]]]))(torch.ones(1, 1, 1, 2))
    assert veiled.flatten().tolist() == pytest.approx([0.925, 0.825])


def test_an_excess_counts_for_less_where_the_classes_differ_anyway():
    alike, scattered = torch.tensor([0, 0, 0, 0, 0.5]), torch.tensor([-0.6, -0.4, 0, 0.4, 0.5])
    assert standing_out(alike).tolist() == pytest.approx([LEAST_WEIGHT] * 4 + [1])
    assert standing_out(scattered).tolist() == pytest.approx([LEAST_WEIGHT] * 5)


@given(st.lists(st.floats(-3, 3), min_size=1, max_size=12))
def test_a_stronger_trigger_never_weighs_less(gains):
    weights = standing_out(torch.tensor(sorted(gains)))
    assert (weights.diff() >= 0).all() and (weights > 0).all() and (weights <= 1).all()


def test_the_planted_backdoor_gets_most_of_the_rehearsal_and_of_the_later_searches():
    suspect = wired.suspect(backdoored=True)
    likely = LikelyTriggers(suspect, steps=20, kept=2, progress=unreported)
    first = len(likely.candidates)
    for _ in range(4):
        likely.search_again(suspect.model)
    later = [int(each.goal.targets) for each in likely.candidates[first:]]
    assert later.count(wired.TARGET) > len(later) / 2
    others = suspect.images[suspect.labels != wired.TARGET]
    answers = torch.cat([suspect.model(trigger(others)).argmax(1) for trigger in likely.draw(50, generator(0))])
    assert answers.eq(wired.TARGET).float().mean() > 0.5
