"""The code blocks of the manual's pages."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "leaderboards/README.md"])
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
SAVED_AS = re.compile(r"[Ss]ave [^`]*\bas\s+`([^`]+)`[^`]*:$")


class Block(NamedTuple):
    language: str
    text: str
    file: str | None
    """The name that the sentence before it says to save it under."""


def blocks(markdown):
    for match in FENCED.finditer(markdown):
        saved = SAVED_AS.search(markdown[: match.start()].rstrip().rpartition("\n\n")[2])
        yield Block(match[2] or "sh", re.sub(f"(?m)^{match[1]}", "", match[3]), saved and saved[1])


def commands(text):
    """Without comments, and with continued lines joined."""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.replace("\\\n", " ").splitlines())
    return [line for line in lines if line]
