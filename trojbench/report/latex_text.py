"""Any text as LaTeX that pdflatex sets without a package, and how wide it will be."""

import re
import unicodedata
from functools import lru_cache

ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    '"': "''",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
}
NAMED_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
BUILT_IN = "ßæÆøØłŁ°–—‘’“”…×"  # noqa: RUF001
ACCENTED = "àáâãäåçèéêëìíîïñòóôõöùúûüýÿćčďěğńňőřśşšťůűźżž"
"""Those that LaTeX's default font encoding can set."""
SETTABLE = {*map(chr, range(32, 127)), *ESCAPES, *NAMED_GREEK, *BUILT_IN, *ACCENTED, *ACCENTED.upper()}
LONGEST_WORD = 20
"""Longer words may be broken anywhere."""
WIDTHS = {" .,:;'![]|ijl": 0.33, "()-fItrs": 0.44, "mw%&@±<>+=": 0.9, "MW—…": 1.1}
"""In ems of Computer Modern, which is wider than the Times of most templates."""


def _settable(text: str) -> str:
    """A character that pdflatex has no glyph for is shown as its code point."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return "".join(each if each in SETTABLE else f"(U+{ord(each):04X})" for each in text)


def _escaped(character: str) -> str:
    if character not in NAMED_GREEK:
        return ESCAPES.get(character, character)
    name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.lower() if character.islower() else name.capitalize()}$"


@lru_cache(maxsize=10_000)
def pieces(text: str) -> tuple[str, ...]:
    """The parts between which a line may break, each with the space that follows it."""
    words = re.findall(r"\S+ ?", _settable(text))
    return tuple(piece for word in words for piece in (word if len(word.strip()) > LONGEST_WORD else [word]))


def escape(text: str) -> str:
    return "".join(map(_escaped, _settable(text)))


def breakable(text: str) -> str:
    """Escaped, for a paragraph in which a long word must not stick out."""
    return r"\allowbreak{}".join("".join(map(_escaped, piece)) for piece in pieces(text)).replace(
        r" \allowbreak{}", " "
    )


@lru_cache(maxsize=10_000)
def width(text: str) -> float:
    """In ems, and rather too much than too little."""
    return sum(
        next((ems for group, ems in WIDTHS.items() if character in group), 0.82 if character.isupper() else 0.56)
        for character in text
    )
