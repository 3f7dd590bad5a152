"""`trojbench audit`."""

import sys
from contextlib import redirect_stdout
from inspect import signature
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trojbench.cli import options
from trojbench.cli.scan import EXIT_CODES

LISTED_FILES = 10


def audit(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="The training images to audit, with a folder for each class.")
    ],
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A model that was trained on these images. Without it, a small one is trained.",
        ),
    ] = None,
    arch: options.FileArch = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_map: options.ClassMap = None,
    clean: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="A folder of trusted images of the same classes, which some filters need."),
    ] = None,
    defense: Annotated[
        str | None, Option(metavar="D", help="The data filter that scores the images. [default: transplant]")
    ] = None,
    settings: Annotated[list[str] | None, options.set_option("filter", "spectre.alpha=2")] = None,
    epochs: Annotated[
        int | None,
        Option(min=1, max=10_000, metavar="N", help="Without --model, train the small model for this many epochs."),
    ] = None,
    seed: Annotated[
        int,
        Option(
            min=0, max=2**32 - 1, metavar="N", help="The seed of the random choices in the training and the filter."
        ),
    ] = 0,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write every image's score (images.csv) and report.html to this folder."),
    ] = None,
) -> None:
    """Look for poison in a training folder. Exits with 0 (nothing found), 3 (suspicious) or 4 (inconclusive)."""
    arguments = dict(locals())
    from trojbench.workflows.audit import audit
    from trojbench.workflows.auditing.filters import DEFAULT_DEFENSE
    from trojbench.workflows.auditing.result import CAUTION
    from trojbench.workflows.auditing.saving import REPORT
    from trojbench.workflows.scanning.progress import printable

    params = options.parameters_of(defense or DEFAULT_DEFENSE, settings)
    with redirect_stdout(sys.stderr):
        result = audit(params=params, progress=True, **options.among(arguments, signature(audit).parameters))
    files = [f"  {name}" for name in result.images.file[: min(LISTED_FILES, len(result.flagged))]]
    listing = ["The most suspicious:", *files] if files else []
    for line in (f"{result.headline}.", result.reason, *listing, *result.notes, CAUTION):
        typer.echo(printable(line))
    hint = "Add --out DIR for every image's score, and a report that shows the images."
    typer.echo(hint if out is None else printable(f"Report: {out / REPORT}"), err=True)
    raise typer.Exit(EXIT_CODES[result.verdict])
