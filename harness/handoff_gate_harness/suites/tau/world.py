"""A tau domain's own tools, on a database that is loaded once and copied a row at a time."""

import gzip
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from inspect import iscoroutine
from typing import Any

from langchain_core.tools import ToolException
from pydantic import ValidationError, validate_call

from handoff_gate_harness.event_loop import finish
from handoff_gate_harness.suites.tau.data import TauTask, path


@dataclass(frozen=True)
class Domain:
    toolkit: Any
    """The class whose methods are the tools that use the database."""
    database: Any
    tools: dict[str, Any]
    """Inspect's definition of each tool."""


@cache
def load_domain(name: str) -> Domain:
    from inspect_ai.tool import ToolDef

    package, class_name = f"inspect_evals.tau2.{name}", f"{name.title()}AgentTools"
    toolkit = getattr(import_module(f"{package}.{class_name}"), class_name)
    rows = gzip.decompress(path(f"domains/{name}/db.json.gz").read_bytes())
    database = toolkit.model_fields["db"].annotation.model_validate_json(rows)
    tools = [ToolDef(make()) for make in getattr(import_module(f"{package}.tools"), f"all_{name}_tools")]
    return Domain(toolkit, database, {tool.name: tool for tool in tools})


class _CopiedRows(dict[str, Any]):
    """Copies a row when it is first fetched by key, which is how tau's tools reach every row they change."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(original)
        self._original = original

    def __getitem__(self, key: str) -> Any:
        row = super().__getitem__(key)
        if key in self._original and row is self._original[key]:
            row = self[key] = row.model_copy(deep=True)
        return row

    def changes(self) -> dict[str, str]:
        copies = {key: _canonical(row) for key, row in self.items() if row is not self._original.get(key)}
        return {key: row for key, row in copies.items() if row != _canonical(self._original.get(key))}


class TauWorld:
    """One episode's database."""

    def __init__(self, domain: str) -> None:
        from inspect_ai.util import Store

        self.domain = load_domain(domain)
        self._tables = {name: _CopiedRows(rows) for name, rows in self.domain.database}
        self.database = self.domain.database.model_copy(update=self._tables)
        self._toolkit = self.domain.toolkit(store=Store(), db=self.database, initialized=True)

    def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Raises ToolException for whatever the tool raises, as tau's own environment tells the agent."""
        method = getattr(self._toolkit, name, None)
        try:
            result = (
                validate_call(method)(**arguments) if method else self.domain.tools[name].tool(**arguments)
            )
            result = finish(result) if iscoroutine(result) else result
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise ToolException(f"Error: {'; '.join(faults)}") from error
        except Exception as error:
            raise ToolException(f"Error: {error}") from error
        return result if isinstance(result, str) else json.dumps(result, sort_keys=True)

    def changes(self) -> dict[str, str]:
        """The rows that differ from the start. Equal changes mean an equal database hash, tau's own test."""
        tables = self._tables.items()
        return {f"{name}/{key}": row for name, table in tables for key, row in table.changes().items()}


def reference_changes(entry: TauTask) -> dict[str, str]:
    world = TauWorld(entry.domain)
    for action in entry.actions:
        with suppress(ToolException):  # some references hold a call that fails, which tau ignores too
            world.call(action.name, action.args)
    return world.changes()


def _canonical(row: Any) -> str:
    return "" if row is None else json.dumps(row.model_dump(), sort_keys=True, default=str)
