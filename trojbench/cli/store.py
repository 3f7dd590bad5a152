"""The command that looks after the store."""

from typing import Annotated

from typer import Option, echo

from trojbench.api.errors import InputError
from trojbench.cli import options
from trojbench.runtime.writing import check_writable


def store(
    root: options.StoreDir = None,
    prune: Annotated[bool, Option("--prune", help="Remove damaged entries and the leftovers of killed runs.")] = False,
    unused_days: Annotated[
        float | None,
        Option(metavar="N", min=0, help="With --prune, also remove the results that no run has used for N days."),
    ] = None,
) -> None:
    """Show the size of the store of trained models and results, or prune it."""
    from rich.filesize import decimal

    from trojbench.engine import upkeep
    from trojbench.engine.store import Store

    if unused_days is not None and not prune:
        raise InputError("--unused-days only takes effect with --prune.")
    opened = Store.open(root)
    if prune:
        check_writable(opened.root)
        echo(f"Removed {upkeep.prune(opened, unused_days)} entries.")
    usage = upkeep.usage(opened)
    echo(f"{opened.root}: {decimal(sum(size for _, size in usage.values()))}")
    for name, (count, size) in usage.items():
        echo(f"  {name:<11}{count:>7}{decimal(size):>12}")
