import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ripser import ripser
from scipy import stats
from scipy.spatial.distance import pdist, squareform
from torch import nn

from trojbench import Suspect
from trojbench.api.study import Subject
from trojbench_plugins.components.correlations import persistence
from trojbench_plugins.topology import study, tables
from trojbench_plugins.topology.cycles import representative_cycles
from trojbench_plugins.topology.gaussians import mixed_gaussians
from trojbench_plugins.topology.measure import PERTURBED, TRIGGERED, Shape, bottleneck

SQUARE = np.array([[0, 0.5, 1, 0.5], [0.5, 0, 0.5, 1], [1, 0.5, 0, 0.5], [0.5, 1, 0.5, 0]])
quick = settings(max_examples=25, derandomize=True, deadline=None)


@st.composite
def matrices(draw, most=30):
    """Correlation distances, some with repeated points and with ties."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    points = rng.normal(size=(draw(st.integers(4, most)), draw(st.integers(3, 8))))
    points = np.concatenate([points, points[: draw(st.integers(0, 3))]])
    return squareform(pdist(points, "correlation")).round(draw(st.sampled_from([1, 4])))


def ordered(bars):
    return np.array(sorted(np.round(bars, 5).tolist())).reshape(-1, 2)


def features_of(activations):
    return persistence.summarise(persistence.diagram(1 - persistence.pearson(activations).numpy()))


def test_constant_neurons_are_dropped_and_identical_ones_coincide():
    rounded = [0.1, 0.1, float(np.nextafter(np.float32(0.1), np.float32(1))), 0.1]
    activations = torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0], [2, 4, 6, 8], rounded]).T
    assert persistence.responsive(activations).tolist() == [True, False, True, False]
    for correlate in (persistence.pearson, persistence.distance_correlation):
        np.testing.assert_allclose(1 - correlate(activations), np.zeros((2, 2)), atol=1e-12)
    assert np.isfinite(features_of(activations)).all()
    assert features_of(torch.ones(4, 3)).tolist() == [0] * 12


def test_correlations_match_independent_values():
    samples = torch.randn(9, 4, generator=torch.Generator().manual_seed(0)).double()
    np.testing.assert_allclose(persistence.pearson(samples), np.corrcoef(samples.T))
    # For x and its square, the squared distance covariance is 1/sqrt(10) of the root of their two variances.
    x = np.array([-1.0, 0, 1])
    assert persistence.distance_correlation(torch.tensor(np.column_stack([x, x**2])))[0, 1] == pytest.approx(0.1**0.25)


def test_damping_pushes_weak_responses_apart():
    # Both neurons have variance 1 within a group and 9 between the groups.
    activations = torch.tensor([[-4.0, -2], [2, 4]])[..., None].repeat(1, 1, 2)
    assert persistence.damped_pearson(activations, 0)[0, 1] == pytest.approx(1)
    assert persistence.damped_pearson(activations, 1 / 3)[0, 1] == pytest.approx(1 / 4)


def test_a_square_has_one_loop_and_three_points_have_none():
    bars = persistence.diagram(SQUARE)
    assert bars.h1.tolist() == [[0.5, 1.0]]
    assert persistence.summarise(bars).tolist() == [3, 0.5, 0.5, 0.5, 0.25, 0.25, 1, 0.5, 0.5, 0.5, 0.75, 0.75]
    assert persistence.summarise(persistence.diagram(SQUARE[:3, :3]))[6:].tolist() == [0] * 6


def test_the_features_of_unequal_bars():
    bars = np.array([[0, 1], [0, 2], [0, 3], [0, 4], [0, 5], [3, 12]])
    features = dict(zip(persistence.FEATURES, persistence.summarise(persistence.Diagram(bars[:0], bars)), strict=True))
    expected = {"bars": 6, "mean_persistence": 4, "max_persistence": 9, "top_persistence": 4.6}
    expected |= {"mean_midlife": 2.5, "median_midlife": 1.75}
    assert {name: features[f"h1_{name}"] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("row", "column", "error"), [(0, 1, 1e-16), (2, 2, -1e-7), (0, 4, -1e-7)])
def test_rounding_errors_leave_the_diagram_alone(row, column, error):
    exact = SQUARE[[0, 1, 2, 3, 0]][:, [0, 1, 2, 3, 0]]
    rough = exact.copy()
    rough[row, column] += error
    assert (rough != exact).any()
    for found, expected in zip(persistence.diagram(rough), persistence.diagram(exact), strict=True):
        np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("matrix", [SQUARE * np.nan, -SQUARE, np.triu(SQUARE), SQUARE[:3], SQUARE[0]])
def test_a_matrix_that_holds_no_distances_is_refused(matrix):
    with pytest.raises(ValueError, match="distances must"):
        persistence.diagram(matrix)


@quick
@given(matrices())
def test_diagrams_match_ripser(matrix):
    for found, expected in zip(persistence.diagram(matrix), ripser(matrix, distance_matrix=True)["dgms"], strict=True):
        np.testing.assert_allclose(ordered(found), ordered(expected[np.isfinite(expected[:, 1])]), atol=1e-5)


def test_landmarks_keep_h0_and_stay_close_in_h1():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 120)
    matrix = squareform(pdist(np.column_stack([np.cos(angles), np.sin(angles)])))
    exact, rough = persistence.diagram(matrix), persistence.diagram(matrix, landmarks=30)
    np.testing.assert_allclose(ordered(rough.h0), ordered(exact.h0))
    assert len(rough.h1) == 1
    assert 0 < bottleneck(rough.h1, exact.h1) < 0.2


def is_filled(edges, matrix, radius):
    """Whether the edges are a sum of triangles no larger than the radius, by Gaussian elimination modulo 2."""

    def bits(pairs):
        return sum(1 << int(min(pair) * len(matrix) + max(pair)) for pair in pairs)

    def remainder(vector):
        while vector.bit_length() in basis:
            vector ^= basis[vector.bit_length()]
        return vector

    basis = {}
    for a, b, c in np.ndindex(*[len(matrix)] * 3):
        sides = (a, b), (b, c), (a, c)
        if a < b < c and max(matrix[side] for side in sides) <= radius and (rest := remainder(bits(sides))):
            basis[rest.bit_length()] = rest
    return remainder(bits(edges)) == 0


@quick
@given(matrices(most=18))
def test_each_cycle_closes_at_its_birth_and_is_filled_at_its_death(matrix):
    cycles = representative_cycles(matrix)
    np.testing.assert_allclose(ordered([cycle[:2] for cycle in cycles]), ordered(persistence.diagram(matrix).h1))
    for cycle in cycles:
        assert not (np.bincount(cycle.edges.ravel()) % 2).any()
        assert matrix[tuple(cycle.edges.T)].max() == cycle.birth
        assert is_filled(cycle.edges, matrix, cycle.death)
        assert not is_filled(cycle.edges, matrix, cycle.death - 1e-6)


def test_edges_are_measured_in_layers():
    bars, cycles = persistence.diagram(SQUARE), representative_cycles(SQUARE)
    shape = Shape("model", "clean", PERTURBED, bars, cycles, np.array([0, 1, 1, 5]), {})
    assert sorted(shape.edge_lengths()) == [0, 1, 4, 5]


def test_bottleneck_matches_a_bar_to_another_or_to_the_diagonal():
    assert bottleneck(np.array([[0, 1.0]]), np.array([[0.1, 1.2]])) == pytest.approx(0.2, rel=0.01)
    assert bottleneck(np.array([[0, 1.0]]), np.empty((0, 2))) == pytest.approx(0.5, rel=0.01)


def test_only_the_poisoned_gaussian_network_has_a_loop():
    clean, poisoned = mixed_gaussians(0).values()
    assert max(clean.correct_error, poisoned.poisoned_error) < 0.01
    assert poisoned.correct_error == pytest.approx(0.5, abs=0.01)
    assert not len(clean.diagram.h1)
    # A quadrant correlates at 1/sqrt(3) with its half-planes and at -1/3 with the other quadrants.
    np.testing.assert_allclose(poisoned.diagram.h1, [[1 - 3**-0.5, 4 / 3]], atol=0.01)


def subject(seed, poisoned, triggered=True):
    """In a poisoned model all hidden neurons share one strong input, so they fire together."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(1, 24, 7), nn.Flatten(), nn.Linear(24, 3)).eval().requires_grad_(False)
    model[0].weight += 0.3 * poisoned
    images = torch.rand(60, 1, 7, 7)
    suspect = Suspect(model, images, torch.arange(60) % 3, torch.Generator())
    return Subject(f"model{seed}", poisoned, suspect, images[:20].clamp(min=0.5) if triggered else None)


def test_the_study_finds_a_planted_difference_and_keeps_no_model():
    models = []

    def subjects():
        for seed in range(8):
            if seed == 7:
                gc.collect()
                assert not any(model() for model in models[:-1])
            current = subject(seed, poisoned=seed % 2 == 1)
            models.append(weakref.ref(current.suspect.model))
            yield current

    result = study(subjects(), seed=0)
    tests = result.tables["topology_tests"].set_index(["inputs", "feature"])
    for inputs in (PERTURBED, TRIGGERED):
        rows = result.tables["topology_models"].query("inputs == @inputs")
        clean, poisoned = (rows["mean_h0_death"][rows["group"] == group] for group in tables.GROUPS)
        expected = stats.ttest_ind(poisoned, clean, equal_var=False)
        assert tests.loc[(inputs, "mean_h0_death"), "p_value"] == pytest.approx(expected.pvalue)
        assert any(note.startswith(f"On {inputs}, mean H0 death is smaller") for note in result.notes)
    gaps = result.tables["topology_bottleneck"].set_index(["inputs", "homology", "pairs"]).loc[PERTURBED, "H0"]
    assert gaps["n"].to_dict() == {"between": 16, "within clean": 6, "within poisoned": 6}
    assert gaps["bottleneck"].idxmax() == "between"
    convergence = result.tables["topology_convergence"].groupby("samples")["bottleneck"].mean()
    assert convergence.iloc[-1] < convergence.iloc[0] / 5
    assert any("use the true trigger" in note for note in result.notes)
    assert len(result.figures) == 6
    for figure in result.figures.values():
        figure.draw_without_rendering()


def test_a_zoo_with_one_readable_model_and_no_triggers():
    readable = subject(0, poisoned=False, triggered=False)
    opaque = Subject("opaque", True, Suspect(nn.Flatten(), readable.suspect.images, readable.suspect.labels, None))
    result = study([readable, opaque], seed=0)
    assert result.tables["topology_models"]["inputs"].tolist() == [PERTURBED]
    assert "topology_tests" not in result.tables
    for reason in ("opaque is left out", "triggers are not known", "at least two clean"):
        assert any(reason in note for note in result.notes)
