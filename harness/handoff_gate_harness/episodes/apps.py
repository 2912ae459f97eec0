"""A user's app as an arm: finds its graph, and fits a task to the graph's input and output."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from copy import deepcopy
from dataclasses import asdict, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

from dotenv import load_dotenv
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import Runnable
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from pydantic import BaseModel

from handoff_gate_cohorts.cohort import Arm, Given
from handoff_gate_evals.display.formats import listed
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.files.text import open_text
from handoff_gate_graphs.single import Graph
from handoff_gate_harness.episodes.served import ServedGraph

APP_FILE = "langgraph.json"
_MAX_CHARS = 1_000_000
_USUAL_INPUTS = ("input", "question", "query", "task", "prompt", "topic")
_USUAL_OUTPUTS = ("final_answer", "answer", "final_report", "output", "response", "result", "generation")
RUN_CONFIG = ("recursion_limit", "max_concurrency", "metadata", "tags")


def graph_reference(graph: str, folder: Path | None) -> str:
    """`graph` as `file.py:name` or `module:name`. A name in `langgraph.json` also loads its `env`."""
    return graph if isinstance(graph, Given) else _reference_in_app(graph, folder)


@cache
def _reference_in_app(graph: str, folder: Path | None) -> str:
    source, colon, name = graph.rpartition(":")
    if colon and not source.endswith(".json"):
        return graph
    places = [Path(place or "", source or APP_FILE) for place in (folder, None)]
    path = next(filter(Path.is_file, places), places[0]).resolve()
    with open_text(path) as file:
        text = file.read(_MAX_CHARS)
    try:
        app = json.loads(text)
        graphs = {key: each if isinstance(each, str) else each["path"] for key, each in app["graphs"].items()}
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} lists no graphs ({type(error).__name__}: {error}); correct it.") from None
    if name not in graphs:
        raise InputError(f"{path} has no graph '{name}'; choose from {listed(list(graphs), 10)}.")

    if isinstance(env := app.get("env"), str):
        load_dotenv(path.parent / env)
    elif isinstance(env, dict):
        os.environ.update({key: str(value) for key, value in env.items() if key not in os.environ})
    packages = [path.parent / each for each in app.get("dependencies", ["."]) if str(each).startswith(".")]
    sys.path += [str(each.resolve()) for root in packages for each in (root, root / "src") if each.is_dir()]
    file_or_module, _, attribute = graphs[name].rpartition(":")
    return f"{path.parent / file_or_module}:{attribute}" if file_or_module.endswith(".py") else graphs[name]


def brings_own_model(found: Any) -> bool:
    """Whether this is a graph, or a function that makes one from nothing or from a config."""
    if isinstance(found, Runnable | StateGraph):
        return True
    if not callable(found):
        return False
    parameters = inspect.signature(found).parameters.values()
    positional = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
    if len(positional) > 1 or any(each.kind is each.VAR_POSITIONAL for each in positional):
        return False  # It takes a model and tools.
    return all(each.name == "config" or each.default is not each.empty for each in parameters)


async def own_graph(found: Any, config: Any, resources: AsyncExitStack) -> Any:
    """The app's graph for one episode, made as LangGraph's server would make it."""
    if not isinstance(found, Runnable | StateGraph):
        takes_config = "config" in inspect.signature(found).parameters
        found = found(config=config) if takes_config else found()
        if inspect.isawaitable(found):
            found = await found
        elif isinstance(found, AbstractAsyncContextManager):
            found = await resources.enter_async_context(found)
        elif isinstance(found, AbstractContextManager):
            found = resources.enter_context(found)
    return found.compile() if isinstance(found, StateGraph) else found


def run_config(arm: Arm, of_task: Mapping[str, Any]) -> Any:
    """An arm's `config` and a task's as LangGraph takes them. Keys that it lacks are `configurable`."""
    config: dict[str, Any] = {"configurable": {}}
    for values in map(dict, deepcopy([arm.config or {}, dict(of_task)])):
        config |= {key: values.pop(key) for key in RUN_CONFIG if key in values}
        config["configurable"] |= values.pop("configurable", {}) | values
    return config


def compiled(graph: Graph) -> Any:
    """The LangGraph graph behind any `with_config` or `with_retry`, or None if it is some other runnable."""
    while isinstance(graph, RunnableBindingBase):
        graph = graph.bound
    return graph if isinstance(graph, Pregel) else None


class Ports:
    """Where a graph takes a task and leaves its answer. The default for both is `messages`."""

    def __init__(self, graph: Graph, arm: Arm, task: Mapping[str, Any]) -> None:
        """`task` holds the fields of a case whose input is an object."""
        self._arm, self._task = arm, task
        self._builder = None if arm.is_built_in else getattr(compiled(graph), "builder", None)
        self._fields: Collection[str] | None = None
        self._outputs: Collection[str] | None = None
        if isinstance(graph, ServedGraph):
            self._fields, self._outputs = graph.input_fields, graph.output_fields
        elif self._builder:
            self._fields = _fields(self._builder.input_schema)
            self._outputs = _fields(self._builder.output_schema)
        self._known = {key: task[key] for key in task if key in (self._fields or ()) and key != "messages"}

    def config(self, of_task: Mapping[str, Any]) -> Any:
        """The task's fields that the state has no key for join it, unless they are the user's message."""
        others = {key: value for key, value in self._task.items() if key not in (*self._known, "messages")}
        return run_config(
            self._arm, {**others, **of_task} if self._known or "messages" in self._task else of_task
        )

    def options(self, config: Any) -> dict[str, Any]:
        """More arguments for `ainvoke`. A graph with a context schema gets a context, even if empty."""
        if not (schema := self._builder and self._builder.context_schema):
            return {}
        values = config["configurable"]
        return {"context": {key: values[key] for key in _fields(schema) if key in values}}

    def input(self, messages: Sequence[BaseMessage], *, with_fields: bool) -> dict[str, Any]:
        """A thread keeps the arm's and the task's fields, and a reducer would add them a second time."""
        fields = {**(self._arm.input or {}), **self._known}
        given = deepcopy(fields) if with_fields else {}  # A graph may change what it is given.
        if self._fields is None or "messages" in self._fields:
            given["messages"] = list(messages)
        task_is_in_fields = with_fields and self._known and "messages" not in self._task
        if self._arm.input_key is None and (task_is_in_fields or "messages" in given):
            return given
        free = [key for key in self._fields or () if key not in fields and key not in given]
        key = self._chosen("input_key", free, _USUAL_INPUTS)
        if self._fields is not None and key not in self._fields:
            raise InputError(
                f"{self._arm.graph} has no input '{key}'; choose from {listed(list(self._fields))}."
            )
        return given | {key: list(messages) if key.endswith("messages") else messages[-1].text}

    def answer(self, state: Any, given: Mapping[str, Any]) -> str:
        """A structured response, or else the last message, or else the key that holds the answer."""
        if not isinstance(state, Mapping):
            return _text(state)
        if self._arm.output_key:
            if self._outputs is not None and self._arm.output_key not in self._outputs:
                raise InputError(
                    f"{self._arm.graph} has no such output_key; choose from {listed(list(self._outputs))}."
                )
            return _text(state.get(self._arm.output_key))
        if state.get("structured_response") is not None:
            return _text(state["structured_response"])
        if isinstance(state.get("messages"), list):
            said = _text(convert_to_messages(state["messages"]))
            return said or next((_text(state[key]) for key in _USUAL_OUTPUTS if state.get(key)), "")
        outputs = state if self._outputs is None else self._outputs
        new = [key for key in outputs if key not in (*given, *self._known)]
        return _text(state.get(self._chosen("output_key", new, _USUAL_OUTPUTS)))

    def _chosen(self, option: str, keys: Sequence[str], usual: Sequence[str]) -> str:
        if named := getattr(self._arm, option):
            return str(named)
        fitting = keys if len(keys) == 1 else [key for key in keys if key in usual]
        if len(fitting) != 1:
            raise InputError(
                f"{self._arm.graph} has no 'messages' in its state; set {option} in its arm"
                + (f" to one of {listed(list(keys), 10)}." if keys else ".")
            )
        return fitting[0]


@cache
def _fields(schema: Callable[..., Any]) -> Mapping[str, Any]:
    return schema.model_fields if hasattr(schema, "model_fields") else get_type_hints(schema)


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, BaseMessage) for item in value):
        return _last_reply(value)
    if isinstance(value, BaseMessage):
        return str(value.text)
    if isinstance(value, BaseModel):
        return value.model_dump_json()
    if value is None or isinstance(value, str):
        return value or ""
    is_record = is_dataclass(value) and not isinstance(value, type)
    return json.dumps(asdict(value) if is_record else value, ensure_ascii=False, default=str)


def _last_reply(messages: Sequence[BaseMessage]) -> str:
    """The last reply, the results of `return_direct` tools, or the arguments of a call to an answer tool."""
    results: list[str] = []
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            results.insert(0, message.text)
        elif isinstance(message, AIMessage) and not results:
            calls = [call["args"] for call in message.tool_calls]
            return str(message.text) or "\n".join(map(_text, calls))
        else:
            break
    return "\n".join(results)
