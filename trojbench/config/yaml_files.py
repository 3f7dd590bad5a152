"""Reading YAML that people type, within limits that keep it quick."""

import re
from pathlib import Path
from typing import Any

import yaml

from trojbench.api.errors import InputError

MAX_BYTES = 1_000_000
MAX_ALIASES = 20
MAX_DEPTH = 20
ODD_SPACE = re.compile(r"(?<!\w)[{0}]|[{0}](?!\w)".format("\u00a0\u2007\u202f"))
"""A no-break space, as web pages put in copied text. Between two letters it may be part of a file's name."""


class _Loader(yaml.SafeLoader):
    """Reads keys in any letter case, and refuses a repeated one, which YAML would drop in silence."""

    def __init__(self, content: Any) -> None:
        super().__init__(content)  # This decodes all of it.
        self.buffer = ODD_SPACE.sub(" ", self.buffer)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
            key.value = key.value.strip().lower()
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError as error:  # Such as a date with a 13th month.
            raise yaml.MarkedYAMLError(problem=str(error)[:200], problem_mark=node.start_mark) from None


def read_yaml(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"The file {path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a settings file.")
    content = path.read_bytes()
    try:
        _check_limits(path, content)
        return yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text: {error.reason} at position {error.position}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from None


def _check_limits(path: Path, content: bytes) -> None:
    """Stops at the first excess, since the parser slows down with each level."""
    aliases = 0
    open_anchors: list[str | None] = []
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_anchors.append(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            open_anchors.pop()
        elif isinstance(event, yaml.AliasEvent):
            aliases += 1
            if event.anchor in open_anchors:
                raise InputError(f"{path}: the value &{event.anchor} contains itself.")
        if aliases > MAX_ALIASES:
            raise InputError(f"{path} is over the limit of {MAX_ALIASES} YAML aliases.")
        if len(open_anchors) > MAX_DEPTH:
            raise InputError(f"{path} is nested over the limit of {MAX_DEPTH} levels.")
