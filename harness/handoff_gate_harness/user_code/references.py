"""The live values that a user's function, tool or graph refers to."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dis import get_instructions
from functools import partial
from re import Pattern
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import StructuredTool, Tool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from handoff_gate_harness.user_code.loading import is_users, own_file

_CELLS_OF_A_CASE = ("input", "expected", "case")
_INERT_MODULES = ("re", "json", "math", "string", "decimal", "difflib")


def reachable(starts: Iterable[object], neighbours: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """The `starts`, their `neighbours`, theirs and so on, each once."""
    waiting, seen = list(starts), {}
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value  # Holding it keeps its id from being used again.
            yield value
            waiting += neighbours(value)


def held_by(*code: object) -> Iterator[Any]:
    """Everything that can be reached from `code` through the user's own functions, tools and graphs."""
    return reachable(code, lambda value: [*bound_values(value), *parts_of_graph(value), *_globals_of(value)])


def _globals_of(value: object) -> list[Any]:
    if not (isinstance(value, FunctionType) and is_users_function(value)):
        return []
    names = names_in(value.__code__)
    used = [value.__globals__[name] for name in names if name in value.__globals__]
    modules = [vars(each) for each in used if isinstance(each, ModuleType) and own_file(each)]
    return [*used, *(module[name] for module in modules for name in names if name in module)]


def shares_data(function: object, others: Iterable[object]) -> bool:
    """Whether `function` refers to what the `others` could have changed, such as a list or a file."""
    theirs = {id(value): value for value in held_by(*others)}
    return any(id(value) in theirs and _can_change(value) for value in held_by(function))


def reaches_outside(function: object) -> bool:
    """Whether a function of the user's might read anything but its arguments, such as a file or a list."""
    while isinstance(function, partial):
        if isinstance(function.func, FunctionType) and not is_users_function(function.func):
            return False  # It is one of our own judges, with a case's cells.
        bound = [value for name, value in function.keywords.items() if name not in _CELLS_OF_A_CASE]
        if any(map(reaches_outside, [*function.args, *bound])):
            return True
        function = function.func
    return any(not _is_inert(value) for value in held_by(function))


def _is_inert(value: object) -> bool:
    if isinstance(value, FunctionType) and is_users_function(value):
        imports = any(step.opname == "IMPORT_NAME" for step in get_instructions(value))
        return not imports and "open" not in names_in(value.__code__)
    if isinstance(value, ModuleType):
        return value.__name__ in _INERT_MODULES
    if isinstance(value, type | FunctionType):
        is_model = isinstance(value, type) and issubclass(value, BaseChatModel)
        return is_model or value.__module__.startswith("handoff_gate") or value.__module__ in _INERT_MODULES
    # A model is asked about the answer, and knows nothing of the app's data.
    return isinstance(value, str | int | float | Pattern | BaseChatModel | None)


def _can_change(value: object) -> bool:
    if isinstance(value, str):
        return os.path.exists(value)  # noqa: PTH110 - Path's raises on a long text
    return not (callable(value) or isinstance(value, int | float | Pattern | ModuleType | Runnable | None))


def parts_of_graph(value: object) -> list[Any]:
    """The nodes, tools, steps or functions that a runnable is made of."""
    if isinstance(value, Pregel):
        return [node.bound for node in value.nodes.values()]
    if isinstance(value, ToolNode):
        return list(value.tools_by_name.values())
    if isinstance(value, RunnableBindingBase):
        return [value.bound]
    if isinstance(value, RunnableWithFallbacks):
        return [value.runnable, *value.fallbacks]
    if isinstance(value, RunnableSequence):
        return value.steps
    return [vars(value).get("func"), vars(value).get("afunc")] if isinstance(value, Runnable) else []


def is_users_function(function: FunctionType) -> bool:
    file = function.__globals__.get("__file__", "notebook.py")
    return is_users(function.__globals__.get("__name__", ""), file)


def bound_values(value: object) -> list[Any]:
    """What a function or a tool carries with it, such as its defaults and the variables of its closure."""
    if isinstance(value, StructuredTool | Tool):
        return [value.func, value.coroutine, value.name, value.description]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if not isinstance(value, FunctionType):
        return []
    held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            held.append(cell.cell_contents)
    return held


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    )
