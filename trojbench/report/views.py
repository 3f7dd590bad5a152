"""The tables of numbers, laid out for reading."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from trojbench.report.formats import Cell, View
from trojbench.report.layouts import Best, Column, attack_order, explained, listing, marked, matrix
from trojbench.results import means, rankings
from trojbench.results.attacks import measured, victims_of
from trojbench.results.detection import ALL
from trojbench.results.records import Records
from trojbench.results.reproduce import reproduce
from trojbench.toolkit.digits import number, p_value, with_interval, with_spread
from trojbench.toolkit.roc import CHANCE

Tables = Mapping[str, pd.DataFrame]
ACCURACY_ALONE = "Accuracy alone"


def auc_with_interval(row: Any) -> str:
    return with_interval(row.auc, row.auc_low, row.auc_high, CHANCE)


def _counts(row: Any) -> str:
    return f"{row.n_poisoned}/{row.n_clean}"


def _text(value: Any) -> str:
    return "" if pd.isna(value) else str(value)


def ranked_detection(tables: Tables) -> pd.DataFrame:
    """The whole detectors, best first."""
    table = rankings.whole_detectors(tables["detection"])
    overall = table[table.attack == ALL] if (table.attack == ALL).any() else table
    merit = table.defense.map(overall.groupby("defense").auc.mean()).astype(float).round(9)
    return table.loc[merit.sort_values(ascending=False, kind="stable").index]


def accuracy_caveat(ranking: pd.DataFrame) -> str:
    """A clause for a ranking of detectors that lost accuracy could explain."""
    floor = ranking.auc_from_acc.round(2).iloc[0] if len(ranking) else 0
    reach = f"low clean accuracy alone reaches an AUC of {number(floor, 2)}"
    notable = floor >= rankings.NOTABLE_AUC_FROM_ACC
    if floor > max(CHANCE, ranking.auc.round(2).max()) and (notable or len(ranking) > 1):
        return f"{reach}, which beats every detector"
    return f"{reach}, so a detector may score well without finding a trigger" if notable else ""


def missing_aucs(table: pd.DataFrame) -> Iterator[str]:
    """Why some cells of the detectors by attacks have no AUC."""
    rows = {(row.defense, row.attack): row for row in table.itertuples()}
    detectors = list(table.defense.unique())
    gaps: dict[tuple[str, str], list[str]] = {}
    for attack in attack_order(table):
        for defense in detectors:
            if (row := rows.get((defense, attack))) is None:
                gaps.setdefault((attack, "not run on every attack" if attack == ALL else "not run"), []).append(defense)
            elif pd.isna(row.auc):
                gaps.setdefault((attack, _text(row.note).rstrip(".")), []).append(defense)
    attacks: dict[tuple[str, str], list[str]] = {}
    for (attack, reason), names in gaps.items():
        attacks.setdefault(("" if names == detectors else f" for {', '.join(names)}", reason), []).append(attack)
    for (whose, reason), names in attacks.items():
        yield f"No AUC{whose} on {', '.join(names)}: {reason}."


ATTACK_COLUMNS: dict[str, Column] = {
    "Attack": lambda row: row.attack,
    "n": lambda row: str(row.n),
    "ACC": lambda row: with_spread(row.acc, row.acc_sd),
    "Controls' ACC": lambda row: number(row.acc_control),
    "Parents' ACC": lambda row: number(row.acc_parent),
    "ASR": lambda row: with_spread(row.asr, row.asr_sd),
    "ASR on other classes": lambda row: number(row.asr_other),
    "ASR on control": lambda row: number(row.asr_clean),
    "Without trigger": lambda row: number(row.asr_no_trigger),
    "ACC under PGD": lambda row: number(row.acc_pgd),
    "Failed implants": lambda row: str(row.failed_implants or ""),
    "Failed jobs": lambda row: str(row.failed or ""),
    "Stronger than published": lambda row: row.stronger,
}


def attack_view(tables: Tables) -> View:
    note = "Mean ± SD over models. ASR on control is the same trigger's success on the clean model with the same seed."
    if tables["attacks"].asr_no_trigger.notna().any():
        note += " Without trigger is how often that model gives the attacker's label anyway."
    if tables["attacks"].stronger.any():
        note += " The last column gives the settings that exceed the paper's; there, rate is a share of the whole set."
    return listing("attacks", "Attacks", note, tables["attacks"], ATTACK_COLUMNS, {"ACC": max, "ASR": max})


def trigger_view(tables: Tables) -> View:
    columns: dict[str, Column] = {
        "Attack": lambda row: row.attack,
        "Poisoned": lambda row: "" if pd.isna(row.rate) else f"{row.poisoned_images:.0f} ({row.rate:g} of {row.base})",
        "L2": lambda row: number(row.l2, 2),
        "L-inf": lambda row: number(row.linf, 2),
        "PSNR": lambda row: number(row.psnr, 1),
        "SSIM": lambda row: number(row.ssim),
        "Twin MSE": lambda row: number(row.twin_mse, 5),
        "Flipped": lambda row: number(row.flip_rate),
        "Changed settings": lambda row: row.settings,
    }
    best: dict[str, Best] = {"L2": min, "PSNR": max, "SSIM": max}
    note = (
        "Distortion is in pixel units, after clipping. Twin MSE is the mean squared gap to the control's softmax "
        "outputs on clean images; Flipped is the share of predictions that the trigger changes."
    )
    return listing("triggers", "Triggers", note, tables["attacks"].dropna(subset="l2"), columns, best)


def detection_view(tables: Tables) -> View:
    columns: dict[str, Column] = {
        "Attack": lambda row: row.attack,
        "Defense": lambda row: row.defense,
        "Poisoned / clean": _counts,
        "AUC [95%]": auc_with_interval,
        "Accuracy": lambda row: number(row.accuracy, 2),
        "TPR": lambda row: number(row.tpr, 2),
        "FPR": lambda row: number(row.fpr, 2),
        "Target named": lambda row: number(row.target_named, 2),
        "Failed": lambda row: str(row.failed or ""),
        "Seconds": lambda row: number(row.seconds, 1),
        "AUC from ACC": lambda row: number(row.auc_from_acc, 2),
        "Index>2 TPR": lambda row: number(row.index_tpr, 2),
        "Index>2 FPR": lambda row: number(row.index_fpr, 2),
        "Note": lambda row: _text(row.note),
    }
    note = (
        "The threshold aims at 5% false positives on the other folds' controls. "
        "AUC from ACC is the floor that low clean accuracy alone reaches."
    )
    return listing("detection", "Detection", note, tables["detection"], columns, {"AUC [95%]": max, "Accuracy": max})


def ranking_view(tables: Tables) -> View:
    table = ranked_detection(tables)
    note = f"AUC with its 95% interval, the best detector first. {ACCURACY_ALONE} suspects the less accurate models."
    view = matrix("auc", "Detectors by attack", note, table, auc_with_interval)
    floors = table.dropna(subset="auc_from_acc").groupby("attack").auc_from_acc.first()
    last = [Cell(ACCURACY_ALONE), *(Cell(number(floors.get(attack), 2)) for attack in view.header[1:])]
    caveat = accuracy_caveat(rankings.detectors(table))
    notes = [*([f"Note that {caveat}."] if caveat else []), view.note, *missing_aucs(table)]
    return replace(view, note=" ".join(notes), rows=[*view.rows, last] if len(floors) else view.rows)


def aiv_view(tables: Tables) -> View:
    def text(row: Any) -> str:
        dagger = "†" if row.p_value is not None and row.p_value < means.SIGNIFICANCE else ""
        test = "" if pd.isna(row.p_value) else f", {p_value(row.p_value, means.SIGNIFICANCE)}"
        return with_spread(row.aiv, row.aiv_sd, 2) + f"{dagger} (n={row.n}{test})"

    note = "Mean ± SD. † marks a mean above 2 by a one-sided t-test at 5%. A defender does not know the true target."
    table = tables["aiv"]
    return matrix("aiv", "Anomaly index at the true target", note, table[table.n > 0], text)


def comparison_view(tables: Tables) -> View:
    columns: dict[str, Column] = {
        "Attack": lambda row: row.attack,
        "Defense": lambda row: row.defense,
        "Against": lambda row: row.rival,
        "Poisoned / clean": _counts,
        "Difference in AUC [95%]": lambda row: with_interval(row.difference, row.low, row.high, 0),
    }
    table = tables["comparisons"]
    table = table[table.attack == ALL] if len(table) > 30 and (table.attack == ALL).any() else table
    note = "On the models that both scanned. Related models count as one in the interval."
    return replace(listing("comparisons", "Paired comparisons", note, table, columns), keys=3)


def unseen_view(tables: Tables) -> View:
    note = "AUC of a learnt detector on an attack that its training models did not include."
    return matrix("unseen", "Leave one attack out", note, tables["unseen"], auc_with_interval)


def _defense_listing(
    name: str, title: str, note: str, tables: Tables, measures: Mapping[str, Column], best: Mapping[str, Best]
) -> View:
    columns: dict[str, Column] = {
        "Attack": lambda row: row.attack,
        "Defense": lambda row: row.defense,
        "Kind": lambda row: _text(row.kind),
        "n": lambda row: str(row.n),
        **measures,
        "Seconds": lambda row: number(row.seconds, 1),
        "Failed": lambda row: str(row.failed or ""),
        "Note": lambda row: _text(row.note),
    }
    return listing(name, title, f"Mean ± SD over models. {note}", tables[name], columns, best)


def mitigation_view(tables: Tables) -> View:
    columns: dict[str, Column] = {
        "ACC before": lambda row: number(row.acc_before),
        "ASR before": lambda row: number(row.asr_before),
        "ACC": lambda row: with_spread(row.acc, row.acc_sd),
        "ASR": lambda row: with_spread(row.asr, row.asr_sd),
        "RA": lambda row: number(row.ra),
        "DER": lambda row: with_spread(row.der, row.der_sd, 2),
    }
    note = (
        "RA is the share of triggered images that get their true label. DER sets the fall in ASR against the fall in "
        "ACC: doing nothing scores 0.5, and removing a perfect backdoor at no cost scores 1."
    )
    return _defense_listing(
        "mitigation", "Repairs and retraining", note, tables, columns, {"ACC": max, "ASR": min, "RA": max, "DER": max}
    )


def filter_view(tables: Tables) -> View:
    columns: dict[str, Column] = {
        "ASR": lambda row: number(row.asr),
        "AUC": lambda row: with_spread(row.auc, row.auc_sd, 2),
        "TPR": lambda row: number(row.tpr, 2),
        "FPR": lambda row: number(row.fpr, 2),
    }
    note = "The threshold aims at 5% false positives on other clean images, unless a filter has a rule of its own."
    return _defense_listing("filters", "Filters of images", note, tables, columns, {"AUC": max, "TPR": max})


def pruning_view(tables: Tables) -> View:
    columns: dict[str, Column] = {
        "Attack": lambda row: row.attack,
        "Method": lambda row: row.method,
        "Share pruned": lambda row: f"{row.ratio:g}",
        "n": lambda row: str(row.n),
        "ACC": lambda row: with_spread(row.acc, row.acc_sd),
        "ASR": lambda row: with_spread(row.asr, row.asr_sd),
    }
    return listing("pruning", "Pruning", "Mean ± SD over the poisoned models.", tables["pruning"], columns)


def zoo_views(tables: Tables) -> list[View]:
    makers = (
        attack_view,
        trigger_view,
        ranking_view,
        detection_view,
        aiv_view,
        comparison_view,
        unseen_view,
        mitigation_view,
        filter_view,
        pruning_view,
    )
    return [view for view in (make(tables) for make in makers) if view.rows]


def paper_views(zoos: Sequence[Records]) -> list[View]:
    """ACC and ASR in the twin paper's shape: a line for each zoo and a column for each attack."""
    attacks = list(dict.fromkeys(attack for zoo in zoos for attack in zoo.attacks))
    note = "Mean ± SD. Bold: the best for each experiment. Italic: Welch's t-test at 5% cannot tell it from the best."
    stronger = [a for a in attacks if any(zoo.methods.get(a, {}).get("stronger") for zoo in zoos)]
    note += " * Stronger than published in some experiment; its table of attacks says how." if stronger else ""
    header, views = ["Experiment", *(f"{attack}*" if attack in stronger else attack for attack in attacks)], []
    for measure, title in (("acc", "Clean accuracy by attack"), ("asr", "Attack success rate by attack")):
        rows = []
        for zoo in zoos:
            samples = {attack: measured(victims_of(zoo, attack), measure) for attack in attacks}
            rows += [[Cell(zoo.name), *_compared(zoo, samples)]] if any(samples.values()) else []
        views += [explained(View(measure, title, note, header, rows, across="Attack"))] if rows else []
    return views


def _compared(zoo: Records, samples: Mapping[str, Sequence[float]]) -> list[Cell]:
    texts = {attack: with_spread(means.mean(values), means.spread(values)) for attack, values in samples.items()}
    cells = marked([Cell(text, command=reproduce(zoo, attack)) for attack, text in texts.items()])
    tied = means.tied_with_best(samples) if any(cell.mark for cell in cells) else set()
    pairs = zip(samples, cells, strict=True)
    return [replace(cell, mark="tied") if attack in tied and not cell.mark else cell for attack, cell in pairs]
