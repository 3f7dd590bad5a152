"""A MkDocs hook that lists the public Python names for mkdocstrings to describe."""

from pkgutil import iter_modules

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import trojbench
import trojbench.toolkit

RETURNED = (
    "workflows.library.Tables",
    "workflows.victim.Victim",
    "workflows.scanning.result.ScanResult",
    "workflows.repairing.result.RepairResult",
    "workflows.auditing.result.AuditResult",
    "workflows.guard.Guard",
)


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "reference/api.md", content=api_page()))
    files.append(File.generated(config, "reference/toolkit.md", content=toolkit_page()))


def api_page() -> str:
    public = {name: f"trojbench.{name}" for name in trojbench.__all__}
    sections = {
        "Functions": [path for name, path in public.items() if name.islower()],
        "What they return": [f"trojbench.{path}" for path in RETURNED],
        "Classes for plugins": [path for name, path in public.items() if not name.islower()],
        "Testing a plugin": ["trojbench.testing.assert_conforms"],
    }
    introduction = (
        "# Python API\n\nImport the functions and the classes for plugins from `trojbench`, "
        "and `assert_conforms` from `trojbench.testing`.\n\n"
    )
    return introduction + "".join(f"## {title}\n\n{_described(paths, 3)}" for title, paths in sections.items())


def toolkit_page() -> str:
    modules = [f"trojbench.toolkit.{module.name}" for module in iter_modules(trojbench.toolkit.__path__)]
    return "# Toolkit\n\nThe modules of `trojbench.toolkit`, which any plugin may import.\n\n" + _described(modules, 2)


def _described(paths: list[str], level: int) -> str:
    return "".join(f"::: {path}\n    options:\n      heading_level: {level}\n\n" for path in paths)
