"""What the tests of help texts take for a sentence."""

import re

FRAGMENT = re.compile(r"(Of|In|As|Or|For|Along|Against|Their|Its|It|That|By default|The same)\b")
"""How a text starts if it leans on the name beside it, or on the text before it."""


def is_sentence(text):
    text = re.sub(r"\s*\[default[^]]*\]$", "", text or "")
    return text[:1].isupper() and text.endswith(".") and len(text.split()) >= 4 and not FRAGMENT.match(text)
