"""Representative cycles of the H1 bars of a Vietoris-Rips filtration."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from trojbench_plugins.components.correlations import persistence


class Cycle(NamedTuple):
    """A loop that closes at `birth` and is filled in at `death`."""

    birth: float
    death: float
    edges: np.ndarray
    """Rows of two points."""


def representative_cycles(distances: np.ndarray) -> list[Cycle]:
    """A cycle for each bar, the most persistent first.

    This is the usual reduction of the boundary matrix, on only the triangles that gudhi finds to end a bar.
    """
    matrix = persistence.checked(distances)
    pairs = np.column_stack(np.triu_indices(len(matrix), 1))
    pairs = pairs[matrix[tuple(pairs.T)].argsort(kind="stable")]
    lengths = matrix[tuple(pairs.T)]
    # With each length replaced by its rank there are no ties, and a bar's ends name its two edges.
    ranks = np.zeros(matrix.shape, dtype=int)
    ranks[tuple(pairs.T)] = np.arange(1, len(pairs) + 1)
    ranks += ranks.T

    def apexes(edge: int) -> np.ndarray:
        """The points that form a triangle with this edge and two earlier ones, the earliest first."""
        latest = ranks[pairs[edge - 1]].max(0)
        points = np.flatnonzero(latest < edge)
        return points[latest[points].argsort()]

    def boundary(edge: int, apex: int) -> set[int]:
        return {edge, *ranks[pairs[edge - 1], apex].tolist()}

    born: dict[int, set[int]] = {}
    cycles = []
    for death in np.unique(persistence.rips(ranks.astype(float)).h1[:, 1]).astype(int).tolist():
        points = apexes(death)
        # Triangles whose apexes are already joined differ by a boundary, so one of each group is enough.
        _, groups = connected_components(ranks[points][:, points] < death, directed=False)
        first, *others = points[np.unique(groups, return_index=True)[1]]
        for apex in others:
            chain = boundary(death, first) ^ boundary(death, apex)
            while chain:
                last = max(chain)
                if last in born:
                    chain ^= born[last]
                elif len(fillers := apexes(last)):
                    chain ^= boundary(last, fillers[0])
                else:
                    born[last] = chain
                    cycles.append(Cycle(lengths[last - 1], lengths[death - 1], pairs[np.array(sorted(chain)) - 1]))
                    break
    lasting = [cycle for cycle in cycles if cycle.death - cycle.birth > persistence.ROUNDING]
    return sorted(lasting, key=lambda cycle: cycle.birth - cycle.death)
