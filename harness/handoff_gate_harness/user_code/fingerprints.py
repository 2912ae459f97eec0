"""Digests of a user's code, by which a resume tells that stored verdicts are out of date.

A whole file's digest would not do: adding a case beside a graph would then outdate the graph. So only the
top-level statements that a name depends on count, followed through the user's own modules.
"""

import ast
import inspect
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from handoff_gate_cohorts.cohort import Given
from handoff_gate_harness.user_code.loading import is_users, locate, own_file
from handoff_gate_harness.user_code.references import bound_values, held_by, is_users_function, names_in

_PLAIN = (str, bytes, int, float, type(None), re.Pattern, Path)
_KNOWN: dict[int, tuple[object, str]] = {}
"""Digests by the id of what they are of. Holding that object keeps its id from being used again."""


class Dependency(NamedTuple):
    """A top-level name of the user's that some code relies on."""

    file: str | None
    statements: list[ast.stmt]
    value: Any


def fingerprint(reference: str, folder: Path | None) -> str:
    """A digest of the statements that define `reference`, and of all of the user's that those rely on.

    Comments and layout do not count. It is worked out once in a process, as the code is imported once.
    """
    return _traced(reference, folder)[0]


def dependencies(reference: str, folder: Path | None) -> list[Dependency]:
    """The names whose statements are in the `fingerprint`."""
    return _traced(reference, folder)[1]


def _traced(reference: str, folder: Path | None) -> tuple[str, list[Dependency]]:
    if not isinstance(reference, Given):
        return _traced_by_name(reference, folder)
    # An object has no statement to start from, so the functions, tools and prompts that it holds stand in.
    seen: set[object] = set()
    parts: set[str] = set()
    names = []
    for value in held_by(reference.value):
        if isinstance(value, FunctionType) and is_users_function(value):
            parts.update(_compiled(value.__code__))
            names += [(_parsed(value.__globals__), name) for name in names_in(value.__code__)]
        elif isinstance(value, str | BaseMessage):
            parts.add(value if isinstance(value, str) else value.text)
    parts.update(part for source, name in names for part in _definitions(source, [name], seen))
    return digest(sorted(parts)), _dependencies_in(seen)


@cache
def _traced_by_name(reference: str, folder: Path | None) -> tuple[str, list[Dependency]]:
    module, name = locate(reference, folder)
    seen: set[object] = set()
    return digest(_definitions(_parsed(vars(module)), [name.partition(".")[0]], seen)), _dependencies_in(seen)


def _dependencies_in(seen: set[Any]) -> list[Dependency]:
    names = [(source, name) for source, name in seen if name in source.statements]
    return [
        Dependency(source.file, source.statements[name], source.values.get(name)) for source, name in names
    ]


def fingerprint_once(function: object) -> str:
    """The same for a function or a tool that has no name to be found by, with the values that it holds."""
    if id(function) not in _KNOWN:
        _KNOWN[id(function)] = function, digest(_parts(function, set()))
    return _KNOWN[id(function)][1]


def digest(parts: Iterable[str], length: int = 16) -> str:
    """A short hash. Run folders hold these, so no use of it may change its parts or its length."""
    return sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:length]


def stable_json(value: object) -> str:
    """The same text for equal data, to take a digest of."""
    return json.dumps(value, sort_keys=True, default=str)


def _parts(value: Any, seen: set[object]) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield "a path" if isinstance(value, Path) else repr(value)
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, FunctionType) and is_users_function(value):
            yield from _compiled(value.__code__)
            yield from _definitions(_parsed(value.__globals__), sorted(names_in(value.__code__)), seen)
        elif isinstance(value, set | frozenset):
            yield from sorted(repr(item) for item in value if isinstance(item, _PLAIN))
        elif own_file(module := inspect.getmodule(type(value))):
            yield from _definitions(_parsed(vars(module)), [type(value).__name__], seen)
        else:
            yield getattr(value, "__qualname__", type(value).__name__)
        if isinstance(value, Mapping):
            items = [part for pair in value.items() for part in pair]
        else:
            items = list(value) if isinstance(value, list | tuple) else bound_values(value)
        for item in items:
            yield from _parts(item, seen)


def _compiled(code: CodeType) -> Iterator[str]:
    yield f"{code.co_code.hex()} {code.co_names}"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _compiled(constant)
        else:
            yield repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


class _ModuleStatements:
    """A module's top-level statements, by the names that each one binds or changes."""

    def __init__(self, file: str | None, package: str) -> None:
        self.file, self.package = file, package
        self.values: Mapping[str, Any] = {}
        self.statements: dict[str, list[ast.stmt]] = {}
        with suppress(OSError, SyntaxError, ValueError):  # A notebook has no file to read.
            for statement in ast.parse(Path(file or "").read_bytes()).body:
                if isinstance(statement, ast.ClassDef):  # A suite may list more tasks, and its run grow.
                    statement.body = [each for each in statement.body if getattr(each, "name", "") != "tasks"]
                for name in dict.fromkeys(_changed_by(statement)):
                    self.statements.setdefault(name, []).append(statement)


_source_at = cache(_ModuleStatements)
_unparsed = cache(ast.unparse)


def _parsed(namespace: Mapping[str, Any]) -> _ModuleStatements:
    source = _source_at(namespace.get("__file__"), namespace.get("__package__") or "")
    source.values = namespace
    return source


def _changed_by(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name
            return
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))) | ast.Lambda() | ast.comprehension():
            return
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
        case ast.Name(ctx=ast.Store()):
            yield node.id
        case ast.Expr(value=ast.Call()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            # As in `builder.add_node(...)` and `PROMPTS["root"] = ...`.
            inner: Any = node.value
            while isinstance(inner, ast.Call | ast.Attribute | ast.Subscript):
                inner = inner.func if isinstance(inner, ast.Call) else inner.value
            if isinstance(inner, ast.Name):
                yield inner.id
    for child in ast.iter_child_nodes(node):
        yield from _changed_by(child)


def _definitions(source: _ModuleStatements, names: Iterable[str], seen: set[object]) -> Iterator[str]:
    for name in names:
        if (source, name) in seen:
            continue
        seen.add((source, name))
        for statement in source.statements.get(name) or source.statements.get("*") or []:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                yield from _imported(source, statement, name, seen)
                continue
            yield (text := _unparsed(statement))
            if re.search(r"\.read(_text)?\(", text) and isinstance(source.values.get(name), str):
                yield source.values[name]  # This is a prompt that is kept in a file.
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    yield from _definitions(source, [node.id], seen)
                elif isinstance(node, ast.Import | ast.ImportFrom):
                    yield from _imported(source, node, None, seen)


def _imported(
    source: _ModuleStatements, statement: ast.Import | ast.ImportFrom, wanted: str | None, seen: set[object]
) -> Iterator[str]:
    """What an import brings under the name `wanted`, or under any name. A module counts whole."""
    for alias in statement.names:
        if wanted and alias.name != "*" and wanted not in _changed_by(alias):
            continue
        origin, name = alias.name, None
        if isinstance(statement, ast.ImportFrom):
            origin = resolve_name("." * statement.level + (statement.module or ""), source.package)
            name = wanted if alias.name == "*" else alias.name
        if alias.name != "*":
            yield f"{origin} {name}"
        if whole := _users_source(f"{origin}.{name}" if name else origin):
            yield from _definitions(whole, list(whole.statements), seen)
        elif name and (holder := _users_source(origin)):
            yield from _definitions(holder, [name], seen)


def _users_source(name: str) -> _ModuleStatements | None:
    """A module of the user's, whether or not it has been imported yet."""
    if module := sys.modules.get(name):
        return _parsed(vars(module)) if own_file(module) else None
    parent = name.rpartition(".")[0]
    search = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    spec = PathFinder.find_spec(name, search)
    return _source_at(spec.origin, spec.parent or "") if spec and is_users(name, spec.origin) else None
