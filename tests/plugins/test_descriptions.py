"""What the built-in methods say about themselves, in `trojbench list` and in tables."""

from collections import Counter

import pytest
from wording import is_sentence

from trojbench import Attack
from trojbench.config import registry
from trojbench.config.recipe import Recipe

LONGEST_SHORT_NAME = 22
METHODS = {kind: [registry.load(kind, name) for name in registry.names(kind)] for kind in registry.KINDS}
EVERY_METHOD = [method for methods in METHODS.values() for method in methods]


@pytest.mark.parametrize("settings", [Attack, Recipe, *EVERY_METHOD])
def test_every_parameter_has_a_sentence_of_help(settings):
    """A subclass that gives a field a new default must repeat its docstring."""
    texts = {name: field.description for name, field in settings.model_fields.items()}
    assert {name: text for name, text in texts.items() if not is_sentence(text)} == {}


@pytest.mark.parametrize("method", EVERY_METHOD)
def test_a_title_is_a_short_name_and_perhaps_an_explanation(method):
    short, comma, explanation = vars(method)["title"].partition(",")
    assert short[:1].isupper() and len(short) <= LONGEST_SHORT_NAME and "(" not in short
    assert not comma or (explanation.startswith(" ") and explanation[1].islower())


@pytest.mark.parametrize("kind", METHODS)
def test_no_two_methods_share_a_short_name(kind):
    counts = Counter(method.title.partition(",")[0].lower() for method in METHODS[kind])
    assert [name for name, count in counts.items() if count > 1] == []
