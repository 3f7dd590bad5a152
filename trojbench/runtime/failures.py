"""Failures of plugin code, which must be reported and must not end the process."""

import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trojbench.api.errors import InputError


class ExitCalledError(RuntimeError):
    """A plugin or an architecture called `sys.exit`. Outside a job, the command line exits with 4."""


class Terminated(SystemExit):
    """The process was told to stop."""


@contextmanager
def exits_as_errors() -> Iterator[None]:
    """Turns `sys.exit` into `ExitCalledError`, unless a signal or a closed pipe caused it."""
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop, Terminated) or isinstance(stop.__context__, BrokenPipeError) or _in_signal_handler(stop):
            raise
        raise ExitCalledError(f"sys.exit({stop.code!r}) was called ({_place(stop)})") from stop


@contextmanager
def refusals_only() -> Iterator[None]:
    """For trying out a method before its jobs run. Any other error will recur in those jobs, which count it."""
    try:
        with exits_as_errors():
            yield
    except InputError:
        raise
    except Exception:
        pass


def reason(error: Exception) -> str:
    """One line on what went wrong, and where."""
    if isinstance(error, InputError | ExitCalledError):
        return str(error)
    message = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {message} ({_place(error)})"


def _place(error: BaseException) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    frame = next(frame for frame in frames if "/torch/" not in frame.filename and "<frozen" not in frame.filename)
    return f"{Path(frame.filename).name}, line {frame.lineno}"


def _in_signal_handler(stop: SystemExit) -> bool:
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(stop.__traceback__))
