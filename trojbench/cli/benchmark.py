"""The commands that make tables."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from trojbench.api.errors import InputError
from trojbench.cli import options

RESULTS = Path("results")


def run(
    attack: Annotated[
        list[str] | None,
        Option(
            metavar="A[,B]",
            help="The attacks to run, each a name from `trojbench list`, module:Class or file.py:Class.",
        ),
    ] = None,
    defense: options.Defenses = None,
    dataset: Annotated[
        str | None,
        Option(
            metavar="NAME|FOLDER",
            help="The images to train on: a data set from `trojbench list`, or a folder that holds a folder for each "
            "class. [default: mnist5k]",
        ),
    ] = None,
    data_dir: options.DataDir = None,
    arch: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The architecture to train: a built-in name such as resnet9, a timm name, or file.py:factory. "
            "[default: lenet5]",
        ),
    ] = None,
    init: Annotated[
        list[str] | None,
        Option(
            metavar="N|MODEL[,MODEL]",
            help="Fine-tune every model from one of these pretrained models, instead of training it from scratch. A "
            "number N first trains that many.",
        ),
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_map: options.ClassMap = None,
    training: Annotated[
        str | None,
        Option(
            metavar="standard|pgd",
            help="Train on the images as they are (standard), or on adversarial examples (pgd). [default: standard]",
        ),
    ] = None,
    goal: Annotated[
        str | None,
        Option(
            "--goal",
            metavar="GOAL",
            help="What the trigger does: one-to-one sends one class to a target class, all-to-one sends every class "
            "there, and all-to-all sends each class to the next. [default: one-to-one]",
        ),
    ] = None,
    models: options.Models = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="Read settings from this YAML file. Options on the command line override it."),
    ] = None,
    pruning: Annotated[
        list[str] | None,
        Option(
            metavar="layer,global,fine",
            help="Also plot accuracy and attack success as these kinds of pruning remove more of each model.",
        ),
    ] = None,
    analysis: options.Analyses = None,
    export: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Also write the models, their triggers and clean images to this empty folder, for `evaluate`, "
            "`scan` or other tools.",
        ),
    ] = None,
    export_training_sets: Annotated[
        bool,
        Option(
            "--export-training-sets",
            help="With --export, also write each poisoned training set, with a folder for each class.",
        ),
    ] = False,
    logger: options.Logger = None,
    store: options.StoreDir = None,
    out: options.Out = RESULTS,
    executor: options.Executor = "local",
    workers: options.Workers = None,
    dry_run: options.DryRun = False,
) -> None:
    """Train poisoned models and clean controls, and test defenses on them."""
    arguments = dict(locals())
    from trojbench.cli.terminal import Terminal, exit_on_failures
    from trojbench.config.experiment import Experiment
    from trojbench.config.suites import merge, read_settings

    given = options.given(assignments, **options.among(arguments, Experiment.model_fields))
    terminal = Terminal(store, out, executor, workers, logger=logger, dry_run=dry_run)
    results = terminal.run(merge(read_settings(config) if config else {}, given), export, export_training_sets)
    if export:
        echo(f"The zoo is in {export / 'zoo.csv'}.")
    exit_on_failures(results)


def sweep(
    suite: Annotated[
        str,
        Argument(
            metavar="SUITE|FILE", help="The suite to run: a name from `trojbench list`, or a YAML file of your own."
        ),
    ],
    data_dir: options.DataDir = None,
    models: options.Models = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    logger: options.Logger = None,
    store: options.StoreDir = None,
    out: options.Out = RESULTS,
    executor: options.Executor = "local",
    workers: options.Workers = None,
    dry_run: options.DryRun = False,
) -> None:
    """Run a suite of experiments, such as a paper's table."""
    from trojbench.cli.terminal import Terminal, exit_on_failures

    given = options.given(assignments, data_dir=data_dir, models=models, epochs=epochs, seed=seed)
    exit_on_failures(Terminal(store, out, executor, workers, logger=logger, dry_run=dry_run).sweep(suite, given))


def evaluate(
    zoo: Annotated[
        Path,
        Argument(
            metavar="ZOO.csv",
            help="A table that lists the models' files and says which are poisoned, or the folder of a NIST TrojAI "
            "round.",
        ),
    ],
    defense: options.Defenses = None,
    arch: Annotated[
        list[str] | None,
        Option(
            metavar="ARCH",
            help="The architecture of the models that name none. Repeat it to allow several file.py:factory functions.",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="A folder of clean images for the detectors, with a folder for each class."),
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    analysis: options.Analyses = None,
    store: options.StoreDir = None,
    out: options.Out = RESULTS,
    executor: options.Executor = "local",
    workers: options.Workers = None,
    dry_run: options.DryRun = False,
) -> None:
    """Test detectors on models that were trained elsewhere and are known to be clean or poisoned."""
    from trojbench.cli.terminal import Terminal, exit_on_failures
    from trojbench.zoos import Defaults

    given = options.given(assignments, defense=defense, analysis=analysis, seed=seed)
    terminal = Terminal(store, out, executor, workers, dry_run=dry_run)
    exit_on_failures(terminal.evaluate(zoo, Defaults(arch or [], data, mean, std), given))


def leaderboard(
    folder: Annotated[
        Path,
        Argument(
            metavar="[DIR]", help="The folder of leaderboards. Each folder in it holds one suite's .jsonl records."
        ),
    ] = Path("leaderboards"),
    check: Annotated[
        bool, Option("--check", help="Write nothing, and fail if a table disagrees with the records.")
    ] = False,
) -> None:
    """Rebuild the leaderboards' tables and pages from their records."""
    from trojbench.report.leaderboard import Leaderboard

    board = Leaderboard(folder)
    if not check:
        board.write()
        echo(f"Rebuilt {len(board.reports)} suite(s). Open {folder / 'index.html'}.")
    elif stale := board.stale_files():
        raise InputError(f"These files disagree with the records: {', '.join(stale)}. Run `trojbench leaderboard`.")
