"""The command line. Commands import their work lazily, so that `--help` answers at once."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import trojbench
from trojbench.api.errors import InputError
from trojbench.cli import audit, benchmark, catalogue, repair, scan, store
from trojbench.cli.options import BAD_INPUT, JOBS_FAILED
from trojbench.runtime.failures import ExitCalledError, exits_as_errors

app = typer.Typer(
    help="Benchmark backdoor attacks on image classifiers, and the defenses against them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "run": benchmark.run,
    "sweep": benchmark.sweep,
    "evaluate": benchmark.evaluate,
    "scan": scan.scan,
    "repair": repair.repair,
    "audit": audit.audit,
    "leaderboard": benchmark.leaderboard,
    "list": catalogue.list_methods,
    "check": catalogue.check,
    "calibrate": scan.calibrate,
    "store": store.store,
}
for name, command in COMMANDS.items():
    # Given outright, or the list of commands would cut each sentence short.
    summary = re.split(r"(?<=\.)\s", command.__doc__ or "")[0]
    app.command(name, short_help=summary)(exits_as_errors()(command))


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"trojbench {trojbench.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # As under `python -m`, `module:Class` finds a module in the working folder; but last, so that it shadows nothing.
    if any(":" in argument for argument in sys.argv[1:]):
        sys.path.append(str(Path.cwd()))
    try:
        app()
    except (InputError, OSError, ExitCalledError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(JOBS_FAILED if isinstance(error, ExitCalledError) else BAD_INPUT)
