"""The leaderboards: a report for each folder of records, and a front page that ranks the defenses."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from trojbench.api.errors import InputError
from trojbench.config.suites import suite_title
from trojbench.report.formats import markdown_text, to_markdown
from trojbench.report.names import Names
from trojbench.report.page import render
from trojbench.report.publish import Report, check_no_foreign_tables, distinct, view_files
from trojbench.report.quoted import published_defense_views, published_view, quoted_views
from trojbench.report.standings import Standing, standings
from trojbench.results import records
from trojbench.runtime.writing import whole_or_nothing, write_files

QUOTED, PUBLISHED, PUBLISHED_DEFENSES = "quoted.csv", "published.csv", "published-defenses.csv"
SUMMARISED = ("attacks", "triggers", "auc", "unseen", "mitigation", "filters")


class Leaderboard:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files: dict[Path, list[Path]] = {}
        for file in sorted(folder.rglob("*.jsonl")):
            parts = file.relative_to(folder).parts
            files.setdefault(Path(parts[0] if len(parts) > 1 else ""), []).append(file)
        self.reports: dict[Path, Report] = {}
        for place, paths in files.items():
            if zoos := records.merge(zoo for path in paths for zoo in records.load(path)):
                report = self.reports[place] = Report(suite_title(place.name) or (folder / place).resolve().name, zoos)
                if (published := folder / place / PUBLISHED).exists():
                    report.views = [published_view(published, report.sections)]
                if (published := folder / place / PUBLISHED_DEFENSES).exists():
                    report.views = [*published_defense_views(published, report.tables), *report.views]
        if not self.reports:
            raise InputError(f"{folder} holds no records. Copy a run's records.jsonl into a folder under it.")
        for report, title in zip(self.reports.values(), distinct(r.title for r in self.reports.values()), strict=True):
            report.title = title
        sections = [section for report in self.reports.values() for section in report.sections]
        self.quoted = quoted_views(folder / QUOTED, sections) if (folder / QUOTED).exists() else []
        self.standings = list(standings(self.reports))

    def _summaries(self) -> dict[str, str]:
        files = {(place / "summary.md").as_posix(): _summary(report) for place, report in self.reports.items()}
        return {"rankings.md": _rankings(self.standings), **files}

    def kept_files(self) -> dict[str, str]:
        """Those that are worth keeping in version control. The rest are built on demand."""
        files = self._summaries()
        for place, report in self.reports.items():
            files |= {(place / name).as_posix(): text for name, text in report.table_files().items()}
        return files

    def stale_files(self) -> list[str]:
        def is_stale(path: Path, text: str) -> bool:
            return not path.exists() or path.read_text(encoding="utf-8") != text

        return [name for name, text in self.kept_files().items() if is_stale(self.folder / name, text)]

    def write(self) -> None:
        files: dict[str, str | bytes] = {"index.html": render("leaderboard.html", board=self), **self._summaries()}
        if self.quoted:
            files["papers.html"] = render("papers.html", views=self.quoted)
        names = Names([zoo for report in self.reports.values() for zoo in report.zoos])
        for view in (*self.quoted, *(standing.view for standing in self.standings)):
            files |= view_files("", view, names.for_print(view))
        for place, report in self.reports.items():
            check_no_foreign_tables(self.folder / place)
            own = report.files("suite.html", home="../index.html" if place.name else "index.html")
            files |= {(place / name).as_posix(): content for name, content in own.items()}
        with whole_or_nothing(self.folder, ".leaderboard-files.json") as draft:
            write_files(draft, files)


def _rankings(standings: Sequence[Standing]) -> str:
    parts = [
        f"{to_markdown(standing.view)}\n[The whole suite]({quote((standing.place / 'summary.md').as_posix())})\n"
        for standing in standings
    ]
    return "\n".join(["# The defenses, ranked\n", *parts])


def _summary(report: Report) -> str:
    parts = [f"# {markdown_text(report.title)}\n", markdown_text(" ".join(report.answer)) + "\n"]
    parts += [markdown_text(report.names.legend) + "\n", *map(to_markdown, report.views)]
    for section in report.sections:
        parts.append(f"## {markdown_text(section.zoo.name)}\n\n{markdown_text(section.scale)}.\n")
        parts.append("    " + " ".join(section.command.splitlines()) + "\n")
        parts += [to_markdown(view) for view in section.views if view.name in SUMMARISED]
    return "\n".join(parts)
