"""Any text as LaTeX that pdflatex sets without a package, and how wide it will be."""

import re
import unicodedata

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
LONGEST_WORD = 20
"""Longer words may be broken anywhere."""
WIDTHS = {" .,:;'![]|ijl": 0.33, "()-fItrs": 0.44, "mw%&@±<>+=": 0.9, "MW—…": 1.1}
"""In ems of Computer Modern, which is wider than the Times of most templates."""


def _settable(text: str) -> str:
    """A character that pdflatex has no glyph for is shown as its code point."""

    def is_known(character: str) -> bool:
        return " " <= character <= "~" or character in (*ESCAPES, *NAMED_GREEK, *BUILT_IN, *ACCENTED, *ACCENTED.upper())

    text = " ".join(unicodedata.normalize("NFC", text).split())
    return (
        text
        if text.isascii() and text.isprintable()
        else "".join(c if is_known(c) else f"(U+{ord(c):04X})" for c in text)
    )


def _escaped(character: str) -> str:
    if character not in NAMED_GREEK:
        return ESCAPES.get(character, character)
    name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.lower() if character.islower() else name.capitalize()}$"


def pieces(text: str) -> list[str]:
    """The parts between which a line may break, each with the space that follows it."""
    words = re.findall(r"\S+ ?", _settable(text))
    return [piece for word in words for piece in (word if len(word.strip()) > LONGEST_WORD else [word])]


def escape(text: str) -> str:
    parts = ["".join(map(_escaped, piece)) for piece in pieces(text)]
    return "".join(part if part.endswith(" ") else rf"{part}\allowbreak{{}}" for part in parts[:-1]) + "".join(
        parts[-1:]
    )


def width(text: str) -> float:
    """In ems, and rather too much than too little."""
    return sum(
        next((ems for group, ems in WIDTHS.items() if character in group), 0.82 if character.isupper() else 0.56)
        for character in text
    )
