"""Options that several commands share."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from trojbench.api.errors import InputError

BAD_INPUT, JOBS_FAILED = 2, 4
"""Exit codes."""

Defenses = Annotated[
    list[str] | None,
    Option(
        "--defense",
        metavar="D[,E]",
        help="The defenses to test, each a name from `trojbench list`, module:Class or file.py:Class.",
    ),
]
Analyses = Annotated[
    list[str] | None,
    Option("--analysis", metavar="NAME", help="Also run this analysis of the models. The built-in one is topology."),
]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a parameter, as in utt.norm=5. Repeat it for more. `trojbench list NAME` shows a method's "
        "parameters.",
    ),
]
DataDir = Annotated[
    Path | None,
    Option(metavar="DIR", help="The folder that holds the data set's files. Without it, they are downloaded."),
]
Models = Annotated[
    int | None,
    Option(metavar="N", help="Train this many poisoned models for each attack, and as many clean ones. [default: 20]"),
]
Epochs = Annotated[
    int | None, Option(metavar="N", help="Train each model for this many epochs. [default: the data set's recipe]")
]
Seed = Annotated[
    int | None,
    Option(metavar="N", help="The seed of all random choices. Another seed gives an independent repeat. [default: 0]"),
]
FileArch = Annotated[
    str | None,
    Option(
        "--arch",
        metavar="ARCH",
        help="The model's architecture, if its file does not say: a built-in or timm name such as resnet18, or "
        "file.py:factory.",
    ),
]
Mean = Annotated[
    str | None,
    Option(
        metavar="M,M,M",
        help="The mean of each channel that was subtracted from the images when the model in the file was trained.",
    ),
]
Std = Annotated[
    str | None,
    Option(
        metavar="S,S,S",
        help="The standard deviation of each channel that the images were divided by in that training. Give it "
        "with --mean.",
    ),
]
Size = Annotated[
    int | None, Option(metavar="N", min=1, help="Scale images to N x N pixels before they enter the model.")
]
ClassMap = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="A file that says which of the model's outputs each class name stands for, in lines such as cat,3.",
    ),
]
Logger = Annotated[
    str | None,
    Option(
        metavar="csv|tensorboard",
        help="Also write each model's training curves in this format, under logs/ in the --out folder.",
    ),
]
StoreDir = Annotated[
    Path | None,
    Option(
        "--store",
        metavar="DIR",
        help="The folder that keeps trained models and results, so that later runs reuse them. [default: "
        "$TROJBENCH_STORE or the user cache]",
    ),
]
Out = Annotated[Path, Option(metavar="DIR", help="Write the tables and report.html to this folder.")]
Executor = Annotated[
    str, Option(metavar="local|ray", help="Run the jobs on this machine (local) or on a Ray cluster (ray).")
]
Workers = Annotated[
    int | None,
    Option(
        metavar="N",
        help="Run at most this many jobs at once. With 1 they run in this process, where a debugger can reach "
        "them. [default: all cores]",
    ),
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Show the number of jobs and an estimate of their time, and run none of them.")
]


def set_option(kind: str, example: str) -> Any:
    """`--set`, for a command that runs one defense."""
    return Option(
        "--set", metavar="KEY=VALUE", help=f"Change a parameter of the {kind}, as in {example}. Repeat it for more."
    )


def among(arguments: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    """Those of a command's arguments that its work takes under the same name."""
    return {name: value for name, value in arguments.items() if name in names}


def given(assignments: list[str] | None, **options: Any) -> dict[str, Any]:
    """The settings on the command line."""
    from pydantic_core import from_json  # Unlike `json`, it limits the nesting.

    settings = {}
    for assignment in assignments or ():
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals):
            raise InputError(f"--set takes KEY=VALUE, as in utt.norm=5, not {assignment!r}.")
        try:
            value = from_json(text.replace("\u00a0", " ")) if text.startswith(("[", "{")) or text == "null" else text
        except ValueError as error:
            raise InputError(f"The value of {name} is not valid JSON: {error}.") from None
        settings[name.lower() if "." in name else name.lower().replace("-", "_")] = value
    return settings | {name: value for name, value in options.items() if value not in (None, [])}


def parameters_of(defense: str, assignments: list[str] | None) -> dict[str, Any]:
    """For a command that runs one defense."""
    from trojbench.config import registry

    prefix, settings = f"{registry.label(defense).lower()}.", given(assignments)
    if strangers := [name for name in settings if not name.startswith(prefix)]:
        raise InputError(f"--set takes {prefix}NAME=VALUE here, not {strangers[0]}.")
    return {name.removeprefix(prefix): value for name, value in settings.items()}
