"""All that the gate takes from LangGraph's private API. tests/plugin/test_private_api.py pins each use."""

from collections.abc import Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._constants import PUSH, TASKS
from langgraph._internal._runnable import coerce_to_runnable
from langgraph.pregel._read import ChannelRead
from langgraph.types import Send


def read_state(config: RunnableConfig, key: str) -> Any:
    """A key of the graph's state, or None. A node under `Send` is given only its payload."""
    try:
        return ChannelRead.do_read(config, select=key)
    except (KeyError, RuntimeError):
        return None


def sends_of_step(config: RunnableConfig) -> tuple[list[Send], int | None]:
    """This step's `Send`s, and which of them started the calling node (None if an edge did)."""
    path = config.get("metadata", {}).get("langgraph_path", ())
    if len(path) < 2 or path[0] != PUSH:
        return [], None
    return list(read_state(config, TASKS)), path[1]


def as_runnable(node: Runnable[Any, Any] | Callable[..., Any], name: str) -> Runnable[Any, Any]:
    """What `add_node` makes of a node: a function gets its `config`, `runtime` and so on."""
    return coerce_to_runnable(node, name=name, trace=False)
