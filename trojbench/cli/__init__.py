"""The command line. Commands import their work lazily, so that `--help` answers at once."""

import sys

import typer

from trojbench.errors import InputError

app = typer.Typer(
    help="Benchmark backdoor attacks on image classifiers, and the detectors that find them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    try:
        app()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
