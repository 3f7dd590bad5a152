import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import ablation, commands, detection, guard, methods, peers
from benchmarks.workbench import Timing
from trojbench.engine.store import Store

PARTS = (*commands.PARTS, *methods.SIZES, "guard", "zoo", "ablation", "training", "detection")
WITH_PEER = ("training", "detection")


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}. By default all.")] = None,
    trojanzoo: Annotated[str | None, typer.Option(help="The Python of an environment with TrojanZoo.")] = None,
    scan_budget: Annotated[float, typer.Option(help="Seconds after which a scan of a synthetic model stops.")] = 60,
    rows: Annotated[Path, typer.Option(help="The CSV file that `detection` completes.")] = detection.PUBLISHED,
) -> None:
    """Print Markdown tables of timings. Without --trojanzoo, `detection` measures only our side."""
    parts = parts or [part for part in PARTS if trojanzoo or part not in WITH_PEER]
    for part in parts:
        if part not in PARTS or (part == "training" and not trojanzoo):
            raise typer.BadParameter(f"{part} is not one of {', '.join(PARTS)}, or needs --trojanzoo")
    if timed := [part for part in parts if part != "detection"]:
        _print_timings(timed, trojanzoo or "", scan_budget)
    if "detection" in parts:
        print("", *detection.compare(rows, trojanzoo), sep="\n")


def _print_timings(parts: list[str], trojanzoo: str, scan_budget: float) -> None:
    print("| Work | Seconds | Peak MB | Peer's seconds | Ratio | Note |\n" + "| --- " * 6 + "|")
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            for work, seconds, peak, peer, note in _timings(part, Path(folder), trojanzoo, scan_budget):
                against = f"{peer:.4g} | {peer / seconds:.1f}x" if peer else " | "
                print(f"| {work} | {seconds:.3g} | {f'{peak:.0f}' if peak else ''} | {against} | {note} |", flush=True)


def _timings(part: str, folder: Path, trojanzoo: str, scan_budget: float) -> Iterable[Timing]:
    store = Store.open(folder / "store")
    if part in methods.SIZES:
        return methods.every_method(store, part, scan_budget)
    if part == "guard":
        return guard.guarding()
    if part == "ablation":
        return ablation.fast_path(folder)
    if part == "training":
        return peers.training(store, trojanzoo)
    return peers.lenet_zoo(store) if part == "zoo" else commands.every_command(folder, part, scan_budget)


if __name__ == "__main__":
    typer.run(main)
