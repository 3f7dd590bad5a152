"""Runs the manual's commands and Python examples, as the Markdown has them.

The blocks of a page run in order, in one folder that starts with the files of `manual_files`. A block with no language
holds commands. A block after "Save this as `NAME`:" is written to that file. Mark sample output as `text`.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import manual_files
import pytest
from manual_pages import PAGES, ROOT, blocks, commands
from manual_shrinking import shrink, with_small_networks
from typer.main import get_command

from trojbench.cli import app

PARSED_ONLY = {
    r"hf-hub:": "downloads a model",
    r"--executor ray": "needs a cluster",
}
NOT_RUN = {
    r"^ray start ": "needs a cluster",
    r"^pip install |^python -m venv ": "downloads packages",
    r"^\.ci/run$": "runs these tests",
    r"python -m benchmarks ": "takes hours, and needs TrojanZoo",
}
MAY_BE_INCONCLUSIVE = r"^trojbench scan (?!.*--data)"
SUSPICIOUS, INCONCLUSIVE = 3, 4


def listed(patterns, command):
    return any(re.search(pattern, command) for pattern in patterns)


def parse(arguments):
    group = get_command(app)
    group.commands[arguments[0]].make_context(arguments[0], arguments[1:])


def run_trojbench(command, cli):
    if listed(PARSED_ONLY, command):
        return parse(shlex.split(command)[1:])
    code, out, err = cli(*shlex.split(with_small_networks(command))[1:])
    expected = {0, SUSPICIOUS, INCONCLUSIVE} if re.search(MAY_BE_INCONCLUSIVE, command) else {0, SUSPICIOUS}
    assert code in expected, f"{command}\n{out}\n{err}"


def run_command(command, cli):
    program, *arguments = shlex.split(command)
    if program == "trojbench":
        run_trojbench(command, cli)
    elif listed(NOT_RUN, command) or (program == "pdflatex" and not shutil.which(program)):
        return
    elif program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
    elif program == "python":
        runpy.run_path(*arguments, run_name="__main__")
    else:
        assert program in ("pdflatex", "pytest", "cat", "cp", "mkdir"), f"Neither run nor listed in NOT_RUN: {command}"
        words = [sys.executable, "-m", program] if program == "pytest" else [program]
        done = subprocess.run([*words, *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"


def run_page(markdown, cli, names):
    for block in blocks(markdown):
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(block.text)
        elif block.language == "python":
            exec(with_small_networks(block.text), names)
            for test in [name for name in names if name.startswith("test_")]:
                names.pop(test)()
        elif block.language in ("sh", "bash"):
            for command in commands(block.text):
                run_command(command, cli)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    manual_files.write_all(folder)
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_examples_run(page, files, cli, monkeypatch):
    shutil.copytree(files, Path.cwd(), dirs_exist_ok=True)
    markdown = page.read_text()
    monkeypatch.setenv("TROJBENCH_STORE", str(files.parent / "manual-store"))
    # The page on TrojAI unpickles a whole module, and leaves the option for that to a comment.
    if "weights_only=False" in markdown:
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    shrink(monkeypatch, controls=19 if "\ntrojbench calibrate" in markdown else None)
    run_page(markdown, cli, manual_files.python_names(files))


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```\ntrojbench run --atack badnet\n```", "--atack"),
        ("```\ntrojbench run --attack badnet --set badnet.colour=1\n```", "colour"),
        ("```\ntrojbench scan hf-hub:a/b --images x\n```", "--images"),
        ("```\ntrojbenc list\n```", "Neither run nor listed"),
        ("```python\nfrom trojbench import Detector\n```", "Detector"),
        ("Save this as `a.yaml`:\n\n```yaml\natack: utt\n```\n\n```\ntrojbench run --config a.yaml\n```", "atack"),
    ],
)
def test_a_wrong_example_fails(markdown, complaint, cli, monkeypatch):
    shrink(monkeypatch)
    with pytest.raises(Exception, match=complaint):
        run_page(markdown, cli, {})


@pytest.mark.parametrize("pattern", [*PARSED_ONLY, *NOT_RUN])
def test_each_exception_is_still_needed(pattern):
    lines = [line for page in PAGES for block in blocks(page.read_text()) for line in commands(block.text)]
    assert any(re.search(pattern, line) for line in lines)
