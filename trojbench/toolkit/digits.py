"""Numbers as text, with enough digits to bear out the words beside them."""

from typing import Any

import pandas as pd

MOST_DIGITS = 8


def number(value: Any, digits: int = 3, apart_from: float | None = None) -> str:
    """More digits are given where rounding would make the value look equal to `apart_from`."""
    if pd.isna(value):
        return ""
    if apart_from is not None:
        enough = (more for more in range(digits, MOST_DIGITS + 1) if round(value, more) != round(apart_from, more))
        digits = next(enough, digits)
    return f"{round(value, digits) + 0:.{digits}f}"


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return number(100 * share, 0, apart_from=100 * round(share)) + "%"


def p_value(value: float, level: float) -> str:
    return "p<0.001" if value < 0.001 else f"p={number(value, 3, apart_from=level)}"


def with_spread(mean: Any, spread: Any, digits: int = 3) -> str:
    return number(mean, digits) + ("" if pd.isna(spread) else f" ± {number(spread, digits)}")


def with_interval(value: Any, low: Any, high: Any, null: float) -> str:
    """The digits show whether the interval holds `null`."""
    return "" if pd.isna(value) else f"{number(value, 2)} [{number(low, 2, null)}, {number(high, 2, null)}]"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}"
    return f"{seconds:.0f} s"
