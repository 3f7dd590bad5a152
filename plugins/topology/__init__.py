"""The analyses of Zheng et al., "Topological Detection of Trojaned Neural Networks", on any zoo."""

from collections import Counter
from collections.abc import Iterable, Iterator

import pandas as pd

from trojbench import UnsupportedError
from trojbench.api.study import Study, Subject
from trojbench.toolkit.digits import p_value
from trojbench_plugins.components.correlations.persistence import require_gudhi
from trojbench_plugins.detectors.topo import Topological
from trojbench_plugins.topology import figures, tables
from trojbench_plugins.topology.gaussians import mixed_gaussians
from trojbench_plugins.topology.measure import KEPT_CYCLES, TRIGGERED, Shape, measure

RESAMPLED_MODELS = 5
SIGNIFICANCE = 0.01
PAPERS_CLAIMS = {"mean_h0_death": "smaller", "max_h1_persistence": "larger"}


def study(subjects: Iterable[Subject], seed: int) -> Study:
    """Compare the topology of clean and poisoned models. Only diagrams and cycles outlive each subject."""
    shapes: list[Shape] = []
    result = Study()
    measured: Counter[bool] = Counter()
    for subject in subjects:
        try:
            shapes += measure(subject, seed, resample=measured[subject.poisoned] < RESAMPLED_MODELS)
            measured[subject.poisoned] += 1
        except UnsupportedError as error:
            result.notes.append(f"{subject.name} is left out: {error}.")
    if shapes:
        _add_zoo(result, shapes)
    _add_gaussians(result, seed)
    return result


study.builds_on = (Topological,)  # type: ignore[attr-defined]
study.check = require_gudhi  # type: ignore[attr-defined]


def _add_zoo(result: Study, shapes: list[Shape]) -> None:
    per_model = tables.models(shapes)
    tests, convergence = tables.two_sample_tests(per_model), tables.convergence(shapes)
    named = {
        "topology_tests": tests,
        "topology_bottleneck": tables.bottleneck_distances(shapes),
        "topology_convergence": convergence,
        "topology_models": per_model,
    }
    result.tables.update({name: table for name, table in named.items() if len(table)})
    result.figures.update(
        {
            "Persistence diagrams of the first clean and the first poisoned model": figures.diagrams(shapes),
            "The paper's two features in every model": figures.distributions(per_model),
            f"The {KEPT_CYCLES} most persistent cycles of the first models, the top one bold": figures.cycles(shapes),
            "How many layers the edges of those cycles span, over all models": figures.edge_lengths(shapes),
            "Distance from the diagram of perturbed images drawn with replacement to that of all": (
                figures.convergence(convergence)
            ),
        }
    )
    if TRIGGERED in tables.kinds_of_input(shapes):
        result.notes.append(f'Results on "{TRIGGERED}" use the true trigger, which no detector has.')
    else:
        result.notes.append("The true triggers are not known, so only perturbed images are analysed.")
    result.notes.extend(_read_tests(tests))


def _read_tests(tests: pd.DataFrame) -> Iterator[str]:
    if tests.empty:
        yield "The two-sample tests need at least two clean and two poisoned models."
    for test in tests.itertuples():
        if test.feature not in PAPERS_CLAIMS:
            continue
        found = "smaller" if test.poisoned < test.clean else "larger"
        agreement = "as in the paper" if found == PAPERS_CLAIMS[test.feature] else "unlike in the paper"
        reading = f"is {found} in poisoned models, {agreement}"
        if not test.p_value < SIGNIFICANCE:
            reading = f"shows no difference at the paper's {SIGNIFICANCE:.0%} level"
        yield f"On {test.inputs}, {figures.LABELS[test.feature]} {reading} ({p_value(test.p_value, SIGNIFICANCE)})."


def _add_gaussians(result: Study, seed: int) -> None:
    outcomes = mixed_gaussians(seed)
    result.tables["topology_gaussians"] = tables.gaussian_example(outcomes)
    caption = "The mixed-Gaussian example: only the poisoned network's neurons form a loop"
    result.figures[caption] = figures.gaussian_example(outcomes)
