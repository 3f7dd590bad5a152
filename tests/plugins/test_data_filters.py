"""The data filters, on planted poison and against worked examples."""

from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import expm
from torch import nn

from trojbench import Suspect, TrainingSet, UnsupportedError
from trojbench.toolkit.seeds import generator
from trojbench_plugins.components.subgroups import Group, groups
from trojbench_plugins.components.trials import Trials
from trojbench_plugins.filters.activation_clustering import ActivationClustering
from trojbench_plugins.filters.agpd import ActivationGradients, activation_gradients, dispersion
from trojbench_plugins.filters.cognitive_distillation import CognitiveDistillation
from trojbench_plugins.filters.scan_em import ContaminationAnalyser, covariances, likelihood_ratio
from trojbench_plugins.filters.spectre import Spectre, inliers, que_scores
from trojbench_plugins.filters.transplant import Transplant

CLASSES, SIDE, TARGET = 6, 8, 2


def draw(count, seed):
    """Noise, with a bright row for the class."""
    labels, images = torch.arange(count) % CLASSES, 0.3 * torch.rand(count, 1, SIDE, SIDE, generator=generator(seed))
    images[torch.arange(count), 0, labels] += 0.4
    return images, labels


def wired(backdoor=True):
    """Reads each row's mean. The last row, when it is bright, forces the target."""
    rows = nn.Conv2d(1, SIDE, SIDE)
    rows.weight.data = torch.eye(SIDE).view(SIDE, 1, SIDE, 1).repeat(1, 1, 1, SIDE) / SIDE
    rows.bias.data = torch.tensor([0.0] * (SIDE - 1) + [-0.5])
    head = nn.Linear(SIDE, CLASSES, bias=False)
    head.weight.data = 10 * torch.eye(CLASSES, SIDE)
    head.weight.data[TARGET, -1] = 40 * backdoor
    return nn.Sequential(rows, nn.ReLU(inplace=True), nn.Flatten(), head)


def suspect_of(model, images=None):
    clean, labels = draw(120, "clean")
    images = clean if images is None else images
    return Suspect(model.eval().requires_grad_(False), images, labels[: len(images)], generator(0))


def training_set(count=40, stamp=True, source=None, relabel=True):
    images, labels = draw(720, "train")
    eligible = labels != TARGET if source is None else labels == source
    changed = eligible & (eligible.cumsum(0) <= count)
    if stamp:
        images[changed, :, -1] = 1
    if relabel:
        labels[changed] = TARGET
    return TrainingSet((images * 255).byte(), labels, torch.device("cpu")), changed


def flags(defense, data, model=None):
    return defense.flag(defense.score(suspect_of(model or wired()), data), data.labels)


@pytest.mark.parametrize(
    ("defense", "most_false"),
    [
        (ContaminationAnalyser(), 0),
        (Spectre(), 8),
        (Transplant(), 8),
        (ActivationClustering(dimensions=1, silhouette=0.8), 0),
    ],
)
def test_each_finds_planted_poison(defense, most_false):
    data, poisoned = training_set(source=0)
    flagged = flags(defense, data)
    assert flagged[poisoned].all() and flagged[~poisoned].sum() <= most_false


@pytest.mark.parametrize("defense", [ContaminationAnalyser(), Transplant(), ActivationGradients()])
def test_those_that_need_evidence_flag_nothing_without_poison(defense):
    assert not flags(defense, training_set(0)[0]).any()


@pytest.mark.parametrize(
    "defense",
    [
        *(ActivationClustering(), Spectre(), ContaminationAnalyser(), Transplant()),
        *(ActivationGradients(), CognitiveDistillation(steps=2)),
    ],
)
@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_each_scores_a_timm_network_even_if_a_class_is_all_copies(defense, kind):
    torch.manual_seed(0)
    network = (
        timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), 3, 1, channels=(4, 4, 4, 4))
        if kind == "resnet"
        else timm.models.VisionTransformer(SIDE, 4, 1, 3, embed_dim=8, depth=1, num_heads=1)
    )
    images = (255 * torch.rand(40, 1, SIDE, SIDE)).byte()
    images[20:] = images[20]
    # So that the model gets its clean images right, and each class has some.
    network.get_classifier().bias.data[0] = 100
    suspect = Suspect(network.eval().requires_grad_(False), images[:9] / 255, torch.zeros(9).long(), generator(0))
    labels = (torch.arange(40) >= 20).long() * (not isinstance(defense, ActivationGradients))
    defense.check(suspect)
    scores = defense.score(suspect, TrainingSet(images, labels, suspect.device))
    assert scores.shape == (40,) and scores.isfinite().all()


def test_transplant_finds_poison_that_keeps_its_label():
    (data, poisoned), model = training_set(source=TARGET), wired()
    # Otherwise the decoy, a picture of the class, would win images over as well as the trigger does.
    model[3].weight.data[TARGET, TARGET] = 5
    flagged = flags(Transplant(), data, model)
    assert flagged[poisoned].all() and flagged[~poisoned].sum() <= 8


def test_transplant_finds_a_trigger_that_works_on_one_class_only():
    model = wired()
    # The trigger's unit now wakes only with class 0's row.
    model[0].weight.data[-1, 0, 0], model[0].bias.data[-1], model[3].weight.data[TARGET, -1] = 1 / SIDE, -1.3, 80
    data, poisoned = training_set(source=0)
    assert flags(Transplant(), data, model)[poisoned].all()
    assert not flags(Transplant(erasure=1, separation=1000), data, model).any()


@pytest.mark.parametrize("source", [None, 0])
def test_transplant_does_not_take_label_noise_for_poison(source):
    assert not flags(Transplant(), training_set(stamp=False, source=source)[0]).any()


def test_transplant_does_not_take_copies_of_one_picture_for_poison():
    data, copies = training_set()
    data.images[copies] = data.images[copies][0].clone()
    assert not flags(Transplant(), data).any()


def test_transplant_does_not_take_the_frames_of_a_few_videos_for_poison():
    data, frames = training_set()
    assert flags(Transplant(), data)[frames].all()
    scenes = data.images[frames][torch.arange(40) % 5]
    data.images[frames] = (0.9 * scenes + 0.1 * data.images[frames]).byte()
    assert not flags(Transplant(), data).any()


def test_a_transplant_reproduces_a_blend_from_the_images_alone():
    images, seen = torch.rand(4000, 1, 2, 2, generator=generator(0)), []
    key, labels = torch.tensor([[1.0, 0], [0.5, 1]]), torch.arange(4000) % 2
    images[labels == 1] = 0.6 * images[labels == 1] + 0.4 * key
    model = nn.Sequential(nn.Flatten(), nn.Threshold(2, 0))  # It always answers 0.
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    data = TrainingSet((images * 255).round().byte(), labels, torch.device("cpu"))
    trials = Trials(Suspect(model, images[:2], labels[:2], generator(0)), data, 1)
    trials.transplanted(trials.look(labels.nonzero().flatten()), 20)
    torch.testing.assert_close(seen[-1], 0.6 * images[trials.hosts[:20]] + 0.4 * key, atol=0.04, rtol=0)


def test_transplant_searches_a_class_again_for_a_second_trigger(monkeypatch):
    (data, poisoned), model = training_set(60), wired()
    model[0].bias.data[-2], model[3].weight.data[TARGET, -2], model[3].weight.data[TARGET, TARGET] = -0.5, 40, 5
    second = (~poisoned & (data.labels == TARGET)).nonzero().flatten()[:20]
    data.images[second, :, -2], poisoned[second] = 200, True
    flagged = flags(Transplant(directions=1), data, model)
    assert flagged[poisoned].all() and flagged[~poisoned].sum() <= 14
    monkeypatch.setattr("trojbench_plugins.filters.transplant.ROUNDS", 1)
    assert not flags(Transplant(directions=1), data, model)[second].all()


def test_transplant_does_not_widen_a_proved_group_to_the_class_itself(monkeypatch):
    """Two triggers on either side of the clean images, so that one split puts the first with them."""
    position = torch.cat([torch.full((10,), -30.0), torch.zeros(50), torch.full((40,), 100.0)])
    position += torch.randn(100, generator=generator(0))
    first, second = position < -15, position > 50
    splits = [Group(first, -position), Group(second, position), Group(~second, -position)]
    monkeypatch.setattr("trojbench_plugins.filters.transplant.groups", lambda *_: splits)
    monkeypatch.setattr(Transplant, "_judge", lambda self, group, *_: (1, group is not splits[2]))
    view = SimpleNamespace(points=(position - position.mean())[:, None], rows=torch.arange(100))
    flagged = Transplant(margin=3)._round(view, None) > 3
    assert flagged[second].all() and not flagged[~first & ~second].any()


def test_transplant_lets_be_a_mark_that_the_model_ignores():
    assert not flags(Transplant(), training_set(source=TARGET)[0], wired(backdoor=False)).any()


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(8, 50), st.sampled_from([4, 80]))
def test_a_group_that_is_far_from_the_rest_is_found_exactly(seed, count, width):
    points, planted = torch.randn(60, width, generator=generator(seed)), torch.arange(60) < count
    points[planted, 0] += 20
    assert any(group.members.equal(planted) for group in groups(points - points.mean(0), 1))


def test_que_scores_use_the_matrix_exponential():
    points = np.random.RandomState(0).randn(50, 3) @ [[2, 1, 0], [0, 1, 1], [0, 0, 1]]
    moments = points.T @ points / 50
    form = expm(4 * (moments - np.eye(3)) / (np.linalg.norm(moments, 2) - 1))
    expected = np.einsum("ni,ij,nj->n", points, form, points) / form.trace()
    assert que_scores(torch.tensor(points), 4).numpy() == pytest.approx(expected)


def test_the_robust_estimate_drops_outliers_and_leaves_a_gaussian_whole():
    points = torch.randn(1000, 4, generator=generator(0)).double()
    assert len(inliers(points, 0.1)) == 1000
    points[:40, 1] += 15
    assert inliers(points, 0.1).min() == 40


def test_scan_recovers_the_two_covariances():
    labels, rng = torch.arange(6000) % 300, generator(0)
    identities = torch.randn(300, 2, generator=rng) * torch.tensor([3.0, 1])
    features = (identities[labels] + torch.randn(6000, 2, generator=rng) * torch.tensor([0.5, 1])).double()
    identity, variation = covariances(features - features.mean(0), labels, 100)
    assert identity.diag().tolist() == pytest.approx([9, 1], rel=0.2)
    assert variation.diag().tolist() == pytest.approx([0.25, 1], rel=0.1)


def test_scans_likelihood_ratio_by_hand():
    # One identity, shrunk to 4/5 of the mean 5, leaves squares of 16 + 4 + 16 + 36. Two leave 4.
    points = torch.tensor([[0.0], [2], [8], [10]])
    assert likelihood_ratio(points, points[:, 0] > 5, torch.ones(1, 1)) == pytest.approx((72 - 4) / 4)


def test_agpd_reads_the_gradient_before_an_in_place_relu():
    data, poisoned = training_set()
    (gradients,) = activation_gradients(suspect_of(wired()), data.images, TARGET)
    assert gradients[:, TARGET].eq(10).all() and gradients[:, -1].equal(40.0 * poisoned)


def test_agpds_dispersion_by_hand():
    # Cosines to the reference are 1, 1, 0, 0.6, and to the furthest gradient 0, 0, 1, 0.8. That one counts as 0.
    gradients = torch.tensor([[1.0, 0], [2, 0], [0, 1], [3, 4]])
    assert dispersion(gradients, torch.tensor([1.0, 0])) == pytest.approx((2.04 / 4) ** 0.5)


def test_agpd_finds_planted_poison():
    data, poisoned = training_set()
    assert flags(ActivationGradients(), data).equal(poisoned)


def test_agpd_refuses_a_model_without_convolutions():
    with pytest.raises(UnsupportedError, match="no convolution"):
        ActivationGradients().check(suspect_of(nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, CLASSES))))


def test_cognitive_distillation_keeps_only_the_pixel_that_the_model_reads():
    head = nn.Linear(SIDE**2, 2, bias=False)
    head.weight.data = 20 * nn.functional.one_hot(torch.tensor([9, 9]), SIDE**2).float()
    model, images = nn.Sequential(nn.Flatten(), head), torch.ones(2, 1, SIDE, SIDE)
    masks = CognitiveDistillation(smoothness=0).masks(suspect_of(model), images).flatten(1)
    assert (masks > 0.5).nonzero()[:, 1].tolist() == [9, 9]
