"""A MkDocs hook that writes the command-line reference, from what `--help` prints."""

from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from typer.main import get_command

from trojbench.cli import app


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "reference/command-line.md", content=page()))


def page() -> str:
    group: Any = get_command(app)
    top = group.context_class(group, info_name="trojbench")
    commands = [command.context_class(command, top, name) for name, command in group.commands.items()]
    introduction = "# Command line\n\nEvery command and option. `trojbench COMMAND --help` prints the same."
    return "\n\n".join([introduction, *map(_section, [top, *commands])])


def _section(context: Any) -> str:
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    lines = [f"## `{context.command_path}`", "", command.help, "", f"```text\n{usage}\n```", ""]
    lines += ["| Argument or option | Meaning |", "|---|---|"]
    for name, meaning in filter(None, (parameter.get_help_record(context) for parameter in command.params)):
        # Inside a code span, the table would keep the backslash that protects a bar.
        lines.append(f"| <code>{_escaped(name)}</code> | {_escaped(meaning)} |")
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return " ".join(text.replace("<", "&lt;").replace("|", "&#124;").split())
