"""A MkDocs hook that writes the catalogue of methods, from what `trojbench list NAME --json` gives."""

import json
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from trojbench.cli import catalogue
from trojbench.config import registry

HEADINGS = {
    "attacks": "Attacks",
    "detector": "Detectors",
    "repair": "Repairs",
    "input-filter": "Input filters",
    "data-filter": "Data filters",
    "robust-training": "Robust training",
    "datasets": "Data sets",
    "settings": "Training",
}
INTRODUCTION = """# Catalogue of methods

Every installed method, with its parameters. `trojbench list NAME` prints the same. To change a parameter, write
`--set NAME.PARAMETER=VALUE`, as in `--set nc.steps=400`. A data set's parameters start with `dataset.` instead.
The data set's [recipe](../commands.md#settings) may replace a default that is shown here.
"""


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "reference/methods.md", content=page()))


def page() -> str:
    sections: dict[str, list[str]] = {kind: [] for kind in HEADINGS}
    for name in [name for kind in registry.KINDS for name in registry.names(kind)] + ["recipe"]:
        method = catalogue.describe(name)
        sections[method.get("role", method["kind"])].append(_entry(method))
    return "\n\n".join(
        [INTRODUCTION, *(f"## {HEADINGS[kind]}\n\n" + "\n\n".join(entries) for kind, entries in sections.items())]
    )


def _entry(method: dict[str, Any]) -> str:
    name = method["name"]
    facts = {
        "Citation": method.get("citation"),
        "Other names": ", ".join(f"`{alias}`" for alias in registry.aliases(name)),
        "Goals": ", ".join(method.get("goals", ())),
        "Version": method.get("version"),
    }
    title = f": {method['title']}" if "title" in method else ""
    lines = [f'### `{name}`{title} {{#{name} data-toc-label="{name}"}}', ""]
    lines += [method["summary"], "", *(f"- **{fact}:** {value}" for fact, value in facts.items() if value), ""]
    if method["parameters"]:
        lines += ["| Parameter | Default | Meaning |", "|---|---|---|"]
    for key, field in method["parameters"].items():
        choices = f" One of {', '.join(f'`{choice}`' for choice in field['choices'])}." if field["choices"] else ""
        meaning = " ".join(field["help"].replace("|", r"\|").split())
        lines.append(f"| `{key}` | `{json.dumps(field['default'])}` | {meaning}{choices} |")
    return "\n".join(lines)
