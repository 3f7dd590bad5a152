"""`--help` and `--version`."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command
from wording import is_sentence

from trojbench.cli import app

GROUP = get_command(app)
COMMANDS = {"trojbench": GROUP, **GROUP.commands}


@pytest.mark.parametrize("text", [None, "[default: 0]", "In pixels.", "Of training, without --model.", "Adam's."])
def test_a_fragment_is_no_sentence(text):
    assert not is_sentence(text)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_is_a_sentence(name):
    command = COMMANDS[name]
    texts = {name: command.help} | {parameter.name: parameter.help for parameter in command.params}
    assert len(texts) > 1
    assert {key: text for key, text in texts.items() if not is_sentence(text)} == {}


def test_the_list_of_commands_cuts_no_sentence_short(cli):
    listing = cli("--help")[1].partition("Commands:")[2]
    assert "calibrate" in listing and "..." not in listing


def test_the_version_comes_without_torch():
    code = "import sys, trojbench.cli as c; c.app(['--version'], standalone_mode=False); print('torch' in sys.modules)"
    shown = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert shown.split() == ["trojbench", project["version"], "False"]


def test_every_line_of_a_parameters_help_is_indented(cli):
    parameters = cli("list", "topo")[1].partition("  topo.")[2].splitlines()[1:]
    assert parameters and all(line.startswith("  ") for line in parameters)
