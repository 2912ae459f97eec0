"""`handoff-gate cohorts`."""

import sys
from typing import Annotated

import typer

from handoff_gate_evals.errors import InputError
from handoff_gate_harness.cli.common import JsonFlag, console, print_json


def cohorts(
    name: Annotated[str | None, typer.Argument(help="Print this one's file, to start your own from.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the built-in cohorts."""
    from rich.table import Table

    from handoff_gate_cohorts.loading import BUILT_IN, builtin_cohorts

    known = {cohort.name: cohort for cohort in builtin_cohorts()}
    if name is not None and name not in known:
        raise InputError(f"Unknown cohort '{name}'; choose from {', '.join(known)}.")
    if as_json:
        chosen = [known[name]] if name else known.values()
        listed = {"name", "description", "suite", "tasks"}
        print_json(
            {"cohorts": [each.model_dump(include=listed) | {"arms": list(each.arms)} for each in chosen]}
        )
    elif name:
        sys.stdout.write((BUILT_IN / f"{name}.toml").read_text(encoding="utf-8"))
    else:
        table = Table("cohort", "suite", "what it is", box=None, pad_edge=False)
        for cohort in known.values():
            table.add_row(cohort.name, cohort.suite, cohort.description)
        console().print(table)
