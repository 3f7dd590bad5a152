"""`trojbench repair`."""

import sys
from contextlib import redirect_stdout
from inspect import signature
from json import dumps
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trojbench.cli import options
from trojbench.cli.scan import EXIT_CODES


def repair(
    model: Annotated[str, Argument(help="The model to repair: a weights file, a model's folder or hf-hub:OWNER/NAME.")],
    data: Annotated[
        Path,
        Option(
            metavar="FOLDER", help="A folder of clean images to repair the model with, with a folder for each class."
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The .safetensors file to write the repaired weights to.")],
    arch: options.FileArch = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_map: options.ClassMap = None,
    defense: Annotated[
        str | None, Option(metavar="D", help="The method of repair, such as fine-pruning. [default: distil]")
    ] = None,
    settings: Annotated[list[str] | None, options.set_option("repair", "distil.steps=500")] = None,
    seed: Annotated[
        int,
        Option(min=0, max=2**32 - 1, metavar="N", help="The seed of the random choices in the repair and the scan."),
    ] = 0,
    json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Weaken any backdoor in a model, write the result to a new file, and scan it again.

    Exits as that scan does: with 0 (nothing found), 3 (suspicious) or 4 (inconclusive).
    """
    arguments = dict(locals())
    from trojbench.workflows.repair import DEFAULT_REPAIR, repair

    # Whatever a model's or a plugin's code prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        params = options.parameters_of(defense or DEFAULT_REPAIR, settings)
        result = repair(
            images=data, params=params, progress=True, **options.among(arguments, signature(repair).parameters)
        )
    typer.echo(dumps(result.as_dict(), allow_nan=False) if json else result.as_text())
    raise typer.Exit(EXIT_CODES[result.scan.verdict])
