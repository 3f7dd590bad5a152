"""The pictures and analyses of a finished zoo, read from the store."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from trojbench.engine.job import Job
from trojbench.engine.store import Store
from trojbench.report.formats import Cell, Plot, View
from trojbench.report.publish import Extras, slug
from trojbench.stages.detect import Scan
from trojbench.stages.metrics import side_by_side
from trojbench.toolkit.pictures import FIGURE_FORMATS, png
from trojbench.workflows.collect import Finished


def gather_extras(finished: Finished, store: Store, failures: Mapping[str, str]) -> Extras:
    extras = Extras(_galleries(finished, store))
    for job in finished.analyses:
        if job.key in failures:
            extras.notes.append(f"The analysis failed: {failures[job.key]}")
            continue
        study, pictures = store.result(job.key), store.tensors(job.key)
        extras.notes += study["notes"]
        for number, caption in enumerate(study["captions"]):
            files = {suffix: pictures[f"{number}.{suffix}"].numpy().tobytes() for suffix in FIGURE_FORMATS}
            extras.plots.append(Plot(f"analysis-{len(extras.plots) + 1}", caption, files))
        for name, table in study["tables"].items():
            extras.tables[slug(name)] = pd.DataFrame(table["data"], columns=table["columns"])
            rows = [[Cell(_text(value)) for value in row] for row in table["data"]]
            extras.views.append(View(slug(name), name.replace("_", " ").capitalize(), "", table["columns"], rows))
    return extras


def _text(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _galleries(finished: Finished, store: Store) -> dict[str, dict[str, bytes]]:
    """For the first admitted model of each attack, so that the examples are not picked."""

    def picture(job: Job, caption: str) -> dict[str, bytes]:
        pair = store.tensors(job.key).get("picture") if job.key in store else None
        return {} if pair is None else {caption: png(side_by_side(pair))}

    records, zoo = finished.records, finished.zoo
    true: dict[str, bytes] = {}
    beside = {}
    for attack in records.attacks:
        rows = [row for row, model in enumerate(records.models) if model.attack == attack]
        row = next((row for row in rows if records.models[row].admitted), rows[0])
        model = records.models[row]
        aim = "" if model.target is None else f", to class {model.target}"
        planted = picture(zoo.members[row].measure, f"{model.model}: the true trigger{aim}")
        recovered: dict[str, bytes] = {}
        for label, job in zoo.defense_jobs[row]["scans"].items():
            if isinstance(job, Scan):
                recovered |= picture(job, f"{label}: recovered for class {model.scans[label].target}")
        true |= planted
        beside[f"Recovered from {model.model}{aim}"] = recovered and planted | recovered
    return {"Trigger gallery": true, **beside}
