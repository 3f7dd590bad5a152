"""Several models' results as one table."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from trojbench.report.formats import Cell, View, to_csv
from trojbench.report.page import render
from trojbench.toolkit.digits import counted, number, percent
from trojbench.workflows.scanning.progress import printable
from trojbench.workflows.scanning.result import GRAVITY, ScanResult
from trojbench.workflows.scanning.verdict import certainty, class_label

CSV_COLUMNS = (
    *("file", "verdict", "target", "target_name", "source", "source_name", "defense", "score", "threshold"),
    *("false_positive_rate", "accuracy", "trigger_success", "success_without_trigger", "held_out_images", "seconds"),
    "reason",
)


def table_view(results: Sequence[ScanResult], total: int) -> View:
    """Without the columns that are empty. The title counts the verdicts."""
    rows = [_cells(result) for result in results]
    names = dict.fromkeys(name for row in rows for name in row)
    header = [name for name in names if any(row.get(name) for row in rows)]
    cells = [[Cell(printable(row.get(name, ""))) for name in header] for row in rows]
    counts = Counter(result.verdict for result in results)
    verdicts = [f"{counts[name]} {name.replace('-', ' ')}" for name in reversed(GRAVITY) if name in counts]
    scanned = counted(total, "model") if len(results) == total else f"{len(results)} of {total} models"
    return View("scans", f"{scanned}: {', '.join(verdicts)}", "", header, cells)


def reasons(results: Sequence[ScanResult]) -> list[str]:
    """Why a model has no verdict."""
    return [
        printable(each.reason if each.reason.startswith(f"{each.file} ") else f"{each.file}: {each.reason}")
        for each in results
        if each.verdict in ("error", "inconclusive")
    ]


def error_rates(results: Sequence[ScanResult]) -> list[str]:
    """Once for each detector and kind of model."""
    judged = [each for result in results for each in result.detectors or [result] if each.calibration]
    return list(dict.fromkeys(f"{each.defense}: {certainty(each)}" for each in judged))


def table_as_csv(results: Sequence[ScanResult], reports: Sequence[str]) -> str:
    rows = [
        {name: getattr(result, name) for name in CSV_COLUMNS}
        | {"notes": " ".join(result.notes), "report": report}
        | {f"{each.defense}_score": each.score for each in result.detectors}
        for result, report in zip(results, reports, strict=True)
    ]
    return to_csv(pd.DataFrame(rows).map(lambda value: printable(value) if isinstance(value, str) else value))


def table_as_page(results: Sequence[ScanResult], reports: Sequence[str], total: int) -> str:
    view = table_view(results, total)
    rows = list(zip(results, reports, view.rows, strict=True))
    return render("scan-table.html", view=view, rows=rows, reasons=reasons(results), error_rates=error_rates(results))


def _cells(result: ScanResult) -> dict[str, str]:
    target, source = (
        "" if index is None else class_label(index, result.names) for index in (result.target, result.source)
    )
    return {
        "Model": result.file or "",
        "Verdict": result.verdict.replace("-", " "),
        "Target": target,
        "Source": source if result.verdict == "suspicious" else "",
        "Score": number(result.score, 2, result.threshold),
        "Threshold": number(result.threshold, 2, result.score),
        "Trigger success": percent(result.trigger_success) if result.trigger_success is not None else "",
        "Accuracy": "" if result.accuracy is None else f"{result.accuracy:.1%}",
    } | {each.defense: _against_threshold(each) for each in result.detectors}


def _against_threshold(result: ScanResult) -> str:
    if result.score is None or result.threshold is None:
        return "no answer"
    score, threshold = number(result.score, 2, result.threshold), number(result.threshold, 2, result.score)
    return f"{score} {'>' if result.score > result.threshold else '<='} {threshold}"
