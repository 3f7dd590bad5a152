"""A MkDocs hook that brings into the site whatever a page links to outside docs/.

So a link is written once, as a path in the repository, and works both on a git host and on the site.
"""

import posixpath
import re
from functools import partial
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
LANGUAGES = {".py": "python", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml", ".json": "json", ".cff": "yaml", "": ""}
# Code is matched first, so that what looks like a link inside it stays as it is.
CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|\]\((?![a-z]+:|#)(?P<path>[^)#\s]+)", re.MULTILINE | re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> None:
    root = Path(config.docs_dir).parent.resolve()
    waiting = [root / name for name in ROOT_PAGES] + sorted((root / "docs").rglob("*.md"))

    def redirect(page: Path, match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = (_folder_of(page) / match["path"]).resolve()
        if not (target.exists() and target.is_relative_to(root)):
            raise PluginError(f"{page.relative_to(root)} links to {match['path']}, which is not in the repository.")
        if target not in waiting:
            waiting.append(target)
        return "](" + posixpath.relpath(_address(target, root), posixpath.dirname(_address(page, root)) or ".")

    for path in waiting:
        address = _address(path, root)
        if earlier := files.get_file_from_path(address):
            files.remove(earlier)
        if address.endswith(".md"):
            content = CODE_OR_LINK.sub(partial(redirect, path), _markdown(path, root))
            files.append(File.generated(config, address, content=content))
        else:
            files.append(File.generated(config, address, abs_src_path=str(path)))


def _folder_of(page: Path) -> Path:
    return page if page.is_dir() else page.parent


def _address(path: Path, root: Path) -> str:
    """Where a file of the repository lies in the site."""
    name = path.relative_to(root).as_posix()
    if name in ROOT_PAGES:
        return ROOT_PAGES[name]
    if path.is_file() and name.startswith("docs/"):
        return name.removeprefix("docs/")
    # MkDocs leaves out hidden folders.
    name = re.sub(r"(^|/)\.", r"\1", name)
    return f"repository/{name}.md" if path.is_dir() or path.suffix in LANGUAGES else f"repository/{name}"


def _markdown(path: Path, root: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if _is_source(each))
        body = "\n".join(f"- [`{name}`]({name})" for name in names)
    else:
        body = f"````{LANGUAGES[path.suffix]}\n{path.read_text()}\n````"
    return f"---\nsearch:\n  exclude: true\n---\n# `{path.relative_to(root).as_posix()}`\n\n{body}\n"


def _is_source(path: Path) -> bool:
    return not (path.name.startswith(".") or path.name in ("__pycache__", "build") or path.suffix == ".egg-info")
