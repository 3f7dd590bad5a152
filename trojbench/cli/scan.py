"""`trojbench scan` and `trojbench calibrate`."""

import sys
from contextlib import redirect_stdout
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from trojbench.api.errors import InputError
from trojbench.cli import options

EXIT_CODES = {"nothing-found": 0, "suspicious": 3, "inconclusive": 4, "error": options.BAD_INPUT}


def _number_or_file(threshold: str) -> float | Path:
    try:
        return float(threshold)
    except ValueError:
        return Path(threshold)


def scan(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL",
            help="The models to scan, each a weights or ONNX file, a model's folder, hf-hub:OWNER/NAME, or a folder "
            "of models.",
        ),
    ],
    data: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="A folder of clean images, with a folder for each class. Without it, the detectors that need no "
            "images are run.",
        ),
    ] = None,
    arch: options.FileArch = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_map: options.ClassMap = None,
    defense: Annotated[
        str | None, Option(metavar="D", help="The detector to scan with, such as nc. [default with --data: multiprobe]")
    ] = None,
    fitted: Annotated[
        Path | None,
        Option(metavar="FILE", help="Scan with this learnt detector, a file that `run` saved under detectors/."),
    ] = None,
    settings: Annotated[list[str] | None, options.set_option("detector", "nc.steps=100")] = None,
    threshold: Annotated[
        Any,
        Option(
            metavar="X|FILE",
            parser=_number_or_file,
            help="Call a model suspicious if its score is above this number, or above the threshold in this file "
            "from `calibrate`.",
        ),
    ] = None,
    time_budget: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop each model's scan after about this many seconds.")
    ] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, metavar="N", help="The seed of the detector's random choices.")
    ] = 0,
    json: Annotated[bool, Option("--json", help="Print one line of JSON for each model.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write report.html, the result as JSON and any recovered trigger to this folder."),
    ] = None,
) -> None:
    """Look for a backdoor in each model. Exits with 0 (nothing found), 3 (suspicious) or 4 (inconclusive).

    Several models exit with the gravest of their codes: 3, then 2 (a model could not be scanned), then 4.
    """
    arguments = dict(locals())
    from trojbench.cli.scan_output import ScanOutput
    from trojbench.workflows.scan import is_several, scan
    from trojbench.workflows.scanning.detector import DEFAULT_DEFENSE
    from trojbench.workflows.scanning.result import gravest

    model = models[0] if len(models) == 1 else models
    detector = defense or (DEFAULT_DEFENSE if data else None)
    output = ScanOutput(json, is_several(model), out)
    try:
        # Whatever a model's or a detector's code prints must not end up in the JSON.
        with redirect_stdout(sys.stderr):
            params = options.parameters_of(detector, settings) if detector else options.given(settings)
            shared = options.among(arguments, signature(scan).parameters)
            scan(model, data, params=params, progress=True, on_result=output.add, **shared)
    finally:  # Also after Ctrl-C, for the models that are finished.
        output.show_table()
    output.point_to_report()
    raise typer.Exit(EXIT_CODES[gravest(output.results).verdict])


def calibrate(
    scores: Annotated[
        list[Path],
        Argument(help="The scores.csv files, from `run` or `evaluate`, whose clean models set the thresholds."),
    ],
    held_out: Annotated[
        list[Path],
        Option(
            metavar="FILE",
            help="A scores.csv of other models, on which the error rates are measured. Repeat it for more.",
        ),
    ],
    out: Annotated[
        Path, Option(metavar="FILE", help="Write the thresholds to this JSON file, which `scan --threshold` reads.")
    ],
    measured_on: Annotated[
        str,
        Option(
            metavar="TEXT",
            help="Describe the held-out models in a few words, which `scan` shows beside the error rates.",
        ),
    ] = "",
) -> None:
    """Set each detector's threshold for 5% false positives, and measure it on other models."""
    from trojbench.runtime.writing import whole_or_nothing, write_files
    from trojbench.workflows.scanning import calibration

    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a JSON file.")
    measured = calibration.calibrate(scores, held_out, measured_on)
    with whole_or_nothing(out.parent) as draft:
        write_files(draft, {out.name: measured.as_json()})
    for name, cut in measured.defenses.items():
        typer.echo(
            f"{name}: a score above {cut.threshold:.4g} flags {cut.false_positives} of {cut.clean_models} clean "
            f"and {cut.true_positives} of {cut.poisoned_models} poisoned held-out models."
        )
