"""The commands that describe and check what is installed."""

import json
import re
from typing import Annotated, Any

from typer import Argument, Option, echo

from trojbench.api.errors import InputError
from trojbench.cli import options

FACTS = ("title", "version", "citation", "goals")


def list_methods(
    name: Annotated[
        str | None,
        Argument(
            metavar="[NAME]",
            help="The method whose parameters, defaults and citation to show. `recipe` shows how models are trained.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the answer as one JSON object.")] = False,
) -> None:
    """List the attacks, defenses, data sets and suites, or describe one method."""
    from trojbench.config import registry
    from trojbench.config.suites import suite_paths

    if name:
        description = describe(name)
        echo(json.dumps(description, indent=2) if as_json else _as_text(description))
        return
    names = {kind: registry.names(kind) for kind in (*registry.KINDS, "analyses")} | {"suites": list(suite_paths())}
    if as_json:
        echo(json.dumps(names))
        return
    for kind, each in names.items():
        if kind in ("attacks", "defenses"):
            echo("\n".join([f"{kind}:", *(f"  {one:<15} {_headline(kind, one)}".rstrip() for one in each)]))
        else:
            echo(f"{kind}: {' '.join(each)}")


def _headline(kind: str, name: str) -> str:
    """Its full name, year and other names."""
    from trojbench.config import registry

    stated = registry.literals(kind, name)
    year, others = re.search(r"\b\d{4}$", str(stated.get("citation"))), ", ".join(registry.aliases(name))
    return stated.get("title", "") + (f" ({year[0]})" if year else "") + (f"; also {others}" if others else "")


def describe(name: str) -> dict[str, Any]:
    import inspect

    from pydantic_core import to_jsonable_python

    from trojbench.config import registry
    from trojbench.config.recipe import Recipe

    kind = "settings" if name == "recipe" else registry.kind_of(name)
    method: Any = Recipe if name == "recipe" else registry.load(kind, name)
    parameters = {
        key: {
            "default": "required"
            if field.is_required()
            else to_jsonable_python(field.get_default(call_default_factory=True)),
            "help": field.description or "",
            "choices": _choices(field.annotation),
        }
        for key, field in method.model_fields.items()
    }
    facts = {fact: getattr(method, fact) for fact in FACTS if getattr(method, fact, None)}
    if kind == "defenses":
        from trojbench.workflows.kinds import kind_of

        facts["role"] = kind_of(method).name
    summary = inspect.cleandoc(method.__doc__ or "")
    return {"name": registry.label(name), "kind": kind, "summary": summary, **facts, "parameters": parameters}


def _choices(annotation: Any) -> list[str]:
    from typing import get_args

    return [annotation] if isinstance(annotation, str) else [c for arg in get_args(annotation) for c in _choices(arg)]


def _as_text(description: dict[str, Any]) -> str:
    lines = [f"{description['name']}: {description['summary']}"]
    lines += [f"Full name: {description['title']}"] if "title" in description else []
    lines += [f"Kind: {description['role']}"] if "role" in description else []
    lines += [f"Citation: {description['citation']}"] if "citation" in description else []
    lines += [f"Goals: {', '.join(description['goals'])}"] if "goals" in description else []
    owner = "dataset" if description["kind"] == "datasets" else description["name"]
    for key, field in description["parameters"].items():
        choices = f"  ({' | '.join(field['choices'])})" if field["choices"] else ""
        lines.append(f"  {owner}.{key} = {json.dumps(field['default'])}{choices}")
        lines += [f"      {line}" for line in field["help"].splitlines()]
    return "\n".join(lines)


def check(
    name: Annotated[
        str,
        Argument(
            metavar="NAME",
            help="The attack, defense or data set to test: a name from `trojbench list`, module:Class or "
            "file.py:Class.",
        ),
    ],
    data_dir: options.DataDir = None,
) -> None:
    """Test a plugin's shapes, determinism and reloading, and that it leaves a model untouched."""
    from trojbench.testing import ConformanceError, check_plugin

    try:
        for passed in check_plugin(name, data_dir):
            echo(f"ok  {passed}")
    except ConformanceError as error:
        raise InputError(f"{name} fails: {error}") from None
