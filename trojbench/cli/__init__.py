"""The command line. Commands import their work lazily, so that `--help` answers at once."""

import sys
from pathlib import Path

import typer

from trojbench.allocator import keep_freed_memory
from trojbench.cli import benchmark, catalogue, scan, store
from trojbench.errors import InputError

BAD_INPUT = 2

app = typer.Typer(
    help="Benchmark backdoor attacks on image classifiers, and the detectors that find them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(benchmark.run)
app.command()(benchmark.sweep)
app.command()(benchmark.evaluate)
app.command()(scan.scan)
app.command()(benchmark.leaderboard)
app.command("list")(catalogue.list_methods)
app.command()(catalogue.check)
app.command()(scan.calibrate)
app.command()(store.store)


def main() -> None:
    # As under `python -m`, `module:Class` finds a module in the working folder; but last, so that it shadows nothing.
    if any(":" in argument for argument in sys.argv[1:]):
        sys.path.append(str(Path.cwd()))
    keep_freed_memory()
    try:
        app()
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
