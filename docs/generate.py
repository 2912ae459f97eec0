"""A MkDocs hook that fills the reference pages from the code, so that they cannot drift from it.

A page asks for a part with a comment on a line of its own, such as `<!-- generate: commands -->`.
A quotation that begins with "This is generated" tells readers of the plain Markdown how to get that part,
and is left out of the site.
"""

import json
import re
from importlib import import_module
from inspect import cleandoc
from typing import Any, Literal, get_args, get_origin

import griffe
import typer
from pydantic import BaseModel

from handoff_gate_cohorts.cohort import Arm, Cohort, JudgeSpec
from handoff_gate_cohorts.delegation import Condition, DelegationSpec, PeerSpec
from handoff_gate_cohorts.settings import Budget, ModelSpec, Price, Retry
from handoff_gate_harness.cli.app import app

COHORT_TABLES: dict[str, type[BaseModel]] = {
    "The top level": Cohort,
    "`[arms.NAME]`": Arm,
    "A model": ModelSpec,
    "`[judge]`": JudgeSpec,
    "`[budget]`": Budget,
    "`[retry]`": Retry,
    "`[prices.MODEL]`": Price,
    "`[delegation]`": DelegationSpec,
    "`[[delegation.pool]]`": PeerSpec,
    "`[delegation.custom.NAME]`": Condition,
}


def on_page_markdown(markdown: str, **_: Any) -> str:
    parts = {"api": api, "commands": commands, "cohort": cohort_keys}
    markdown = re.sub(r"(?m)^> This is generated.*\n(?:> .*\n)*", "", markdown)
    return re.sub(
        r"(?m)^<!-- generate: (\w+) (.*?) ?-->$", lambda asked: parts[asked[1]](*asked[2].split()), markdown
    )


def api(module: str, *first: str) -> str:
    """Asks mkdocstrings for each name that the module exports, beginning with the names in `first`."""
    names = dict.fromkeys([*first, *import_module(module).__all__])
    return "\n\n".join(f"::: {module}.{name}" for name in names if not name.startswith("_"))


def commands() -> str:
    group: Any = typer.main.get_command(app)
    sections = []
    for name, command in group.commands.items():
        context = typer.Context(command, info_name=f"handoff-gate {name}")
        helps = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        rows = [(f"`{option}`", meaning.replace("*", r"\*")) for option, meaning in helps]
        usage = f"```text\n{command.get_usage(context)}\n```"
        sections += [f"## {name}", cleandoc(command.help), usage, _table(("Option", "Meaning"), rows)]
    return "\n\n".join(sections)


def cohort_keys() -> str:
    package = griffe.load("handoff_gate_cohorts")
    sections = []
    for heading, model in COHORT_TABLES.items():
        source = package[f"{model.__module__.partition('.')[2]}.{model.__name__}"]
        rows = [
            (f"`{key}`", _default(model, key), _meaning(source[key]) + _choices(field.annotation))
            for key, field in model.model_fields.items()
            if not field.exclude
        ]
        summary = source.docstring.value.partition("\n\n")[0] if source.docstring else ""
        sections += [f"### {heading}", summary, _table(("Key", "Default", "Meaning"), rows)]
    return "\n\n".join(sections)


def _meaning(attribute: griffe.Attribute) -> str:
    if attribute.docstring is None:
        raise ValueError(f"{attribute.path} needs a docstring, which is its entry in the manual.")
    return attribute.docstring.value


def _choices(annotation: Any) -> str:
    if get_origin(annotation) is not Literal:
        return "".join(map(_choices, get_args(annotation)))
    choices = get_args(annotation)
    return f" Choose from {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""


def _default(model: type[BaseModel], key: str) -> str:
    field = model.model_fields[key]
    if (model, key) == (Cohort, "name"):  # The loader fills it in.
        return "the file's name"
    if field.is_required():
        return "required"
    default = field.default.name if isinstance(field.default, ModelSpec) else field.default
    return f"`{json.dumps(default)}`" if isinstance(default, int | float | str) and default != "" else ""


def _table(headings: tuple[str, ...], rows: list[Any]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(" ".join(cell.split()) for cell in line) + " |" for line in lines)
