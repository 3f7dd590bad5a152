"""Reporting the progress of one part of a scan as that of the whole."""

from collections.abc import Callable

Progress = Callable[[float], None]
"""Takes the share of the work that is done, as `Suspect.progress` does."""


def unreported(share: float) -> None:
    pass


def between(progress: Progress, start: float, end: float) -> Progress:
    """For the part of the work that lies between these two shares of it."""
    return lambda share: progress(start + share * (end - start))


def of_rows(progress: Progress, rows: slice, count: int) -> Progress:
    """For these out of `count` rows, which all take as long."""
    start, end, _ = rows.indices(count)
    return between(progress, start / count, end / count)
