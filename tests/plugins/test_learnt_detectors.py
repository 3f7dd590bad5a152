import copy

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch import nn

from trojbench import Suspect, UnsupportedError, ZooDefense
from trojbench_plugins.components.correlations.probing import by_zone
from trojbench_plugins.components.correlations.stimuli import Recording, Stimuli, choose_neurons, greys, react, textures
from trojbench_plugins.detectors.corr import Correlation
from trojbench_plugins.detectors.topo import Topological
from trojbench_plugins.detectors.ulp import LitmusPatterns
from trojbench_plugins.detectors.weights import SortedWeights

FEW = {"grid": 3, "images": 4}
FEATURE_DETECTORS = {
    "topo": Topological(**FEW),
    "topo-pooled": Topological(variant="pooled", **FEW),
    "topo-per-position": Topological(variant="per-position", **FEW),
    "corr": Correlation(**FEW),
    "weights": SortedWeights(),
}
DETECTORS = FEATURE_DETECTORS | {"ulp": LitmusPatterns(steps=10)}
CLASSIFIERS = {name: DETECTORS[name] for name in ("topo", "weights")}


def each(detectors):
    return pytest.mark.parametrize("detector", detectors.values(), ids=detectors)


def suspect_of(model, shape=(1, 9, 9), device="cpu"):
    images = 0.3 * torch.rand(8, *shape, generator=torch.Generator().manual_seed(0))
    model = model.eval().requires_grad_(False).to(device)
    return Suspect(model, images.to(device), torch.arange(8, device=device) % 4, torch.Generator().manual_seed(1))


@torch.no_grad()
def twin(seed, poisoned):
    """A random network. In the poisoned twin, one filter fires on a bright 3x3 patch and drives the target class."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 12, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()),
        *(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4)),
    )
    if poisoned:
        model[0].weight[0], model[0].bias[0] = 2, -6
        model[4].weight[:24, 0] = 1
        model[6].weight[seed % 4, :24] += 0.1
    return model


def features(detector, suspect):
    return torch.cat(list(detector.scan(suspect).features.values())).numpy()


def held_out_scores(detector, zoo, poisoned, training):
    if isinstance(detector, ZooDefense):
        learnt = detector.learn(zoo[:training], torch.tensor(poisoned[:training]))
        return np.array([detector.judge(learnt, suspect) for suspect in zoo[training:]])
    rows = np.stack([features(detector, suspect) for suspect in zoo])
    return detector.fit(rows[:training], poisoned[:training])(rows[training:])


def twins(pairs, device="cpu"):
    zoo = [suspect_of(twin(seed, poisoned), device=device) for seed in range(pairs) for poisoned in (False, True)]
    return zoo, np.tile([False, True], pairs)


def test_the_wired_backdoor_works():
    for seed in range(4):
        suspect = suspect_of(twin(seed, True))
        stamped = suspect.images.clone()
        stamped[..., :3, :3] = 1
        assert (suspect.model(stamped).argmax(1) == seed).all()
        assert not suspect.model[:2](suspect.images)[:, 0].any()


@each(DETECTORS)
def test_wired_backdoors_are_told_from_their_clean_twins(detector):
    zoo, poisoned = twins(16)
    assert roc_auc_score(poisoned[20:], held_out_scores(detector, zoo, poisoned, 20)) == 1


@pytest.mark.parametrize("group", ["topology", "response"])
def test_each_group_of_topo_separates_the_twins_alone(group):
    detector, (zoo, poisoned) = DETECTORS["topo"], twins(16)
    rows = np.stack([detector.scan(suspect).features[group] for suspect in zoo])
    assert roc_auc_score(poisoned[20:], detector.fit(rows[:20], poisoned[:20])(rows[20:])) == 1


def test_topo_runs_without_textures_and_on_a_grid_finer_than_the_image():
    row = features(Topological(textures=0, images=1, grid=10), suspect_of(twin(0, True)))
    assert np.isfinite(row).all()
    assert row.any()


@each(DETECTORS)
def test_results_repeat_and_models_stay_as_they_were(detector):
    zoo, poisoned = twins(5)
    before = copy.deepcopy(zoo[0].model.state_dict())
    global_rng = torch.get_rng_state()
    scores = held_out_scores(detector, zoo, poisoned, 8)
    assert torch.equal(torch.get_rng_state(), global_rng)
    np.testing.assert_array_equal(scores, held_out_scores(detector, *twins(5), 8))
    torch.testing.assert_close(zoo[0].model.state_dict(), before, rtol=0, atol=0)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in zoo[0].model.modules())
    assert all(parameter.grad is None for parameter in zoo[0].model.parameters())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each(DETECTORS)
def test_wired_backdoors_are_found_on_a_gpu(detector):
    zoo, poisoned = twins(16, "cuda")
    assert roc_auc_score(poisoned[20:], held_out_scores(detector, zoo, poisoned, 20)) == 1


@each(DETECTORS)
def test_the_order_of_classes_and_neurons_plays_no_part(detector):
    original, shuffled = twin(0, True), twin(0, True).requires_grad_(False)
    for tensor in (*shuffled[4].parameters(), *shuffled[6].parameters()):
        tensor.copy_(tensor.flip(0))
    shuffled[6].weight.copy_(shuffled[6].weight.flip(1))
    if isinstance(detector, ZooDefense):
        patterns = torch.rand(3, 1, 9, 9)
        first, second = (detector.read(patterns, suspect_of(model)) for model in (original, shuffled))
    else:
        first, second = (features(detector, suspect_of(model)) for model in (original, shuffled))
    np.testing.assert_allclose(first, second, atol=1e-3)


@pytest.fixture(scope="module")
def other_networks():
    torch.manual_seed(0)
    small = {"num_classes": 7, "img_size": 16, "embed_dim": 12}
    return [
        timm.create_model("test_resnet", num_classes=2),
        timm.create_model("vit_tiny_patch16_224", patch_size=4, depth=2, **small),
        timm.create_model("swinv2_tiny_window8_256", window_size=2, depths=(2,), num_heads=(2,), **small),
    ]


@each(FEATURE_DETECTORS)
def test_features_have_one_length_for_every_architecture(detector, other_networks):
    expected = features(detector, suspect_of(twin(0, False))).shape
    for model in other_networks:
        suspect = suspect_of(model, (3, 16, 16))
        detector.check(suspect)
        row = features(detector, suspect)
        assert row.shape == expected
        assert np.isfinite(row).all()
        assert row.any()


def test_ulp_learns_from_a_mix_of_transformers(other_networks):
    zoo = [suspect_of(model, (3, 16, 16)) for model in other_networks[1:]]
    detector = DETECTORS["ulp"]
    learnt = detector.learn(zoo, torch.tensor([False, True]))
    assert detector.judge(learnt, zoo[0]) < 0.5 < detector.judge(learnt, zoo[1])


def test_ulp_moves_its_patterns_within_the_pixel_range():
    still, moved = (
        LitmusPatterns(steps=10, pattern_rate=rate).learn(twins(2)[0], torch.tensor([0, 1, 0, 1]))["patterns"]
        for rate in (0, 0.5)
    )
    assert (still - moved).abs().max() > 0.5
    assert (moved.min(), moved.max()) == (0, 1)


def test_the_same_neurons_are_read_whatever_the_batch_size(other_networks):
    swin = suspect_of(other_networks[2], (3, 16, 16))
    one, many = react(swin.model, swin.images[:1]), react(swin.model, swin.images)
    torch.testing.assert_close(one.activations, many.activations[:1], atol=1e-4, rtol=0)


@each(FEATURE_DETECTORS)
def test_a_model_with_nothing_to_read_is_refused(detector):
    with pytest.raises(UnsupportedError, match="the model has no"):
        detector.check(suspect_of(nn.Flatten()))


def test_a_diverged_model_gets_no_features():
    suspect = suspect_of(twin(0, False))
    suspect.model[4].weight[0] = torch.nan
    assert "not finite" in SortedWeights().scan(suspect).inconclusive
    with pytest.raises(UnsupportedError, match="not finite"):
        DETECTORS["topo"].scan(suspect)


def test_stimuli_paint_one_cell_at_each_level():
    bases = torch.full((2, 3, 4, 6), 0.25)
    stimuli = Stimuli(bases, greys(bases[0], 3), grid=2)
    images = torch.cat(list(stimuli.batches())).unflatten(0, stimuli.shape)
    expected = torch.full((3, 3, 4, 6), 0.25)
    expected[..., :2, 3:] = torch.tensor([0, 0.5, 1]).view(3, 1, 1, 1)
    assert torch.equal(images[1, 1], expected)
    assert ((images[:, 0, 0] == 0).sum(0) == 1).all()


def test_textures_are_colourful_and_grow_with_the_image():
    patterns = textures(torch.zeros(3, 64, 8), 2, torch.Generator().manual_seed(0))
    assert patterns.shape == (2, 3, 64, 8)
    assert len(patterns[0].flatten(1).unique(dim=1).T) == 8
    assert torch.equal(patterns[:, :, ::2], patterns[:, :, 1::2])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(3, 100))
def test_layers_share_the_neurons_equally(widths, limit):
    layers = torch.repeat_interleave(torch.tensor(widths))
    chosen = choose_neurons(Recording(torch.rand(5, len(layers)), torch.empty(0), layers, len(widths)), limit)
    assert len(chosen) == len(chosen.unique()) == min(limit, sum(widths))
    shares = layers[chosen].bincount(minlength=len(widths))
    assert ((shares == torch.tensor(widths)) | (shares >= shares.max() - 1)).all()


def test_zones_run_from_the_centre_to_the_corners():
    rows = torch.zeros(49, 1)
    rows[24], rows[0] = 1, 4
    assert by_zone(rows, 7).view(4, 4)[:, 0].tolist() == [1, 0, 0, 4]
    assert by_zone(rows, 7)[-4:].tolist() == pytest.approx([4, 0, 1, 3**0.5])


def test_corr_averages_the_strongest_entries_between_bands():
    matrix = torch.tensor([[1, 0.2, 0.9], [0.2, 1, 0.5], [0.9, 0.5, 1]])
    assert Correlation(bands=2).reduce(matrix, torch.tensor([0, 0, 1])).tolist() == pytest.approx([0.2, 0.9, 0])


def test_weights_pad_or_share_their_slots():
    layer = nn.Linear(2, 2).requires_grad_(False)
    layer.weight[:], layer.bias[:] = torch.tensor([[3, -1], [7, 2]]), torch.tensor([5, 1])
    assert features(SortedWeights(slots=3, ranks=2), suspect_of(layer)).tolist() == [-1, 7, 1, 5, 0, 0]
    assert features(SortedWeights(slots=1, ranks=2), suspect_of(layer)).tolist() == [0, 6]


@each(CLASSIFIERS)
@pytest.mark.parametrize(("clean", "poisoned"), [(4, 4), (4, 60), (900, 100)])
def test_classifiers_cope_with_any_size_imbalance_and_constant_columns(detector, clean, poisoned):
    labels = np.tile(np.arange(clean + poisoned) >= clean, 2)
    rows = np.random.default_rng(0).normal(size=(len(labels), 60))
    rows[:, :20] = 0.1
    rows[:, 20:30] = 1000 + 1e-3 * (rows[:, 20:30] + 4 * labels[:, None])
    half = len(labels) // 2
    scores = detector.fit(rows[:half], labels[:half].astype(int))(rows[half:])
    assert ((scores > 0.5) == labels[half:]).mean() > 0.95
    assert np.isfinite(detector.fit(rows[:half, :20], labels[:half])(rows[half:, :20])).all()


@each(CLASSIFIERS)
def test_shuffled_labels_teach_nothing(detector):
    rng = np.random.default_rng(0)
    rows, labels = rng.normal(size=(600, 200)), rng.random(600) < 0.5
    assert roc_auc_score(labels[100:], detector.fit(rows[:100], labels[:100])(rows[100:])) == pytest.approx(
        0.5, abs=0.08
    )
