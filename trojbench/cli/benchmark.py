"""The commands that make tables."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from trojbench.cli import options
from trojbench.errors import InputError, validated

RESULTS = Path("results")


def run(
    attack: Annotated[list[str] | None, Option(metavar="A[,B]", help="Names, module:Class or file.py:Class.")] = None,
    defense: options.Defenses = None,
    dataset: Annotated[str | None, Option(metavar="NAME|FOLDER", help="[default: mnist5k]")] = None,
    data_dir: options.DataDir = None,
    arch: Annotated[
        str | None, Option(metavar="NAME", help="resnet9, a timm name or file.py:factory. [default: lenet5]")
    ] = None,
    training: Annotated[str | None, Option(metavar="standard|pgd", help="[default: standard]")] = None,
    goal: Annotated[str | None, Option(help="one-to-one, all-to-one or all-to-all. [default: one-to-one]")] = None,
    models: options.Models = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="YAML settings, which the options override.")] = None,
    pruning: Annotated[list[str] | None, Option(metavar="layer,global,fine", help="Also draw pruning curves.")] = None,
    analysis: options.Analyses = None,
    export: Annotated[Path | None, Option(metavar="DIR", help="Also write the zoo as `evaluate` reads it.")] = None,
    store: options.StoreDir = None,
    out: options.Out = RESULTS,
    executor: options.Executor = "local",
    workers: options.Workers = None,
    dry_run: options.DryRun = False,
) -> None:
    """Train poisoned models and clean controls, and test detectors on them."""
    from trojbench.spec import Experiment
    from trojbench.suites import merge, read_settings

    given = options.given(
        assignments,
        attack=attack,
        defense=defense,
        pruning=pruning,
        analysis=analysis,
        dataset=dataset,
        data_dir=data_dir,
        arch=arch,
        training=training,
        goal=goal,
        models=models,
        epochs=epochs,
        seed=seed,
    )
    settings = merge(read_settings(config) if config else {}, given)
    if settings.keys() <= Experiment.model_fields.keys() and not settings.get("attack"):
        raise InputError("Name an attack, as in --attack utt. `trojbench list` shows them all.")
    experiment = validated(Experiment, settings)

    from trojbench.cli.terminal import exit_on_failures, run_in_terminal
    from trojbench.harness.export import check_export, export_zoo
    from trojbench.harness.plan import plan
    from trojbench.harness.store import Store

    opened = Store.open(store)
    zoo = plan(experiment, opened, dry_run, executor)
    if export:
        check_export(export)
    results = run_in_terminal(zoo.name, [zoo], opened, out, executor, workers, dry_run)
    if export:
        export_zoo(results.finished[0], opened, export)
        echo(f"The zoo is in {export / 'zoo.csv'}.")
    exit_on_failures(results)


def sweep(
    suite: Annotated[str, Argument(metavar="SUITE|FILE", help="`trojbench list` names the suites.")],
    data_dir: options.DataDir = None,
    models: options.Models = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    store: options.StoreDir = None,
    out: options.Out = RESULTS,
    executor: options.Executor = "local",
    workers: options.Workers = None,
    dry_run: options.DryRun = False,
) -> None:
    """Run a suite of experiments, such as a paper's table."""
    from trojbench.suites import load_suite

    loaded = load_suite(suite, options.given(assignments, data_dir=data_dir, models=models, epochs=epochs, seed=seed))

    from trojbench.cli.terminal import exit_on_failures, run_in_terminal
    from trojbench.harness.plan import plan
    from trojbench.harness.store import Store

    opened = Store.open(store)
    zoos = [plan(experiment, opened, dry_run, executor) for experiment in loaded.experiments]
    exit_on_failures(run_in_terminal(loaded.title, zoos, opened, out, executor, workers, dry_run))


def evaluate(
    zoo: Annotated[Path, Argument(metavar="ZOO.csv", help="Or the folder of a NIST TrojAI round.")],
    defense: options.Defenses = None,
    arch: Annotated[
        list[str] | None,
        Option(metavar="ARCH", help="For models that name none. Repeat it to allow several factories."),
    ] = None,
    data: Annotated[Path | None, Option(metavar="FOLDER", help="Clean images in class folders.")] = None,
    mean: Annotated[str | None, Option(metavar="M,M,M", help="For models that do not normalise their input.")] = None,
    std: Annotated[str | None, Option(metavar="S,S,S")] = None,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    analysis: options.Analyses = None,
    store: options.StoreDir = None,
    out: options.Out = RESULTS,
    executor: options.Executor = "local",
    workers: options.Workers = None,
    dry_run: options.DryRun = False,
) -> None:
    """Test detectors on a labelled zoo that was trained elsewhere."""
    from trojbench.cli.terminal import exit_on_failures, run_in_terminal
    from trojbench.harness.foreign import plan_foreign
    from trojbench.harness.store import Store
    from trojbench.spec import Inspection
    from trojbench.suites import merge

    inspection = validated(Inspection, merge(options.given(assignments, defense=defense, analysis=analysis, seed=seed)))
    opened = Store.open(store)
    planned = plan_foreign(zoo, arch or [], data, mean, std, inspection, opened)
    exit_on_failures(run_in_terminal(planned.name, [planned], opened, out, executor, workers, dry_run))


def leaderboard(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Each folder in it holds .jsonl records.")] = Path(
        "leaderboards"
    ),
    check: Annotated[
        bool, Option("--check", help="Write nothing; fail if a table disagrees with the records.")
    ] = False,
) -> None:
    """Rebuild every table and the page from committed records."""
    from trojbench.report.leaderboard import Leaderboard

    board = Leaderboard(folder)
    if not check:
        board.write()
        echo(f"Rebuilt {len(board.reports)} suite(s). Open {folder / 'index.html'}.")
    elif stale := board.stale_files():
        raise InputError(f"These files disagree with the records: {', '.join(stale)}. Run `trojbench leaderboard`.")
