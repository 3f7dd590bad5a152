"""Measuring and pruning a store."""

import shutil
import time
from collections import defaultdict
from pathlib import Path

from trojbench.engine.store import Store

DAY = 86_400


def _bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def usage(store: Store) -> dict[str, tuple[int, int]]:
    """The count and bytes of each kind of thing in the store."""
    folders = [folder for folder in (*sorted(store.entries.glob("*")), store.unfinished) if folder.is_dir()]
    sizes = {folder.name: (len(list(folder.iterdir())), _bytes(folder)) for folder in folders}
    return sizes | {store.data.name: (len(list(store.data.glob("v*"))), _bytes(store.data))}


def prune(store: Store, unused_days: float | None) -> int:
    """Remove damaged and long-unused entries, and all that was computed from them. Returns how many."""
    now = time.time()
    doomed, children = [], defaultdict(list)
    for key in store:
        unused = unused_days is not None and now - (store.entries / key).stat().st_mtime >= unused_days * DAY
        if unused or store.damage(key):
            doomed.append(key)
        else:
            for parent in store.record(key)["parents"]:
                children[parent].append(key)
    for key in doomed:  # Grows as it goes. A model trained again may differ, so its old scans must not outlive it.
        doomed += children.pop(key, [])
    removed = list(dict.fromkeys(reversed(doomed)))
    for key in removed:
        store.remove(key)

    # Younger leftovers may belong to a run that is still going. Snapshots are kept like entries.
    for leftover in [*store.unfinished.glob("*"), *store.data.glob(".decoding-*")]:
        days = (now - leftover.stat().st_mtime) / DAY
        if leftover.is_dir() and days >= 1:
            shutil.rmtree(leftover)
        elif leftover.is_file() and unused_days is not None and days >= unused_days:
            leftover.unlink()
    return len(removed)
