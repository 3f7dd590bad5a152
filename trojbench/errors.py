"""Errors that are the user's to fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The command line prints the message, with no traceback, and exits with 2."""


class UnsupportedError(InputError):
    """A method cannot work on this model or data."""

    def __str__(self) -> str:
        return f"unsupported: {super().__str__()}"


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a mistyped name, offering the nearest valid ones."""
    choices = sorted(known)
    nearest = get_close_matches(name.lower(), choices, n=3, cutoff=0.5)
    hints = [f"Did you mean {' or '.join(nearest)}?"] if nearest else []
    if len(choices) <= 40:
        hints.append(f"Choose from: {', '.join(choices)}.")
    return InputError(" ".join([f"Unknown {kind} {name!r}.", *hints]))
