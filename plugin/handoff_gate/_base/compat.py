"""All that the gate takes from other packages beyond their public API: private names, keys and texts.

A private name is imported only when a host needs it. tests/plugin/test_private_api.py pins each use.
"""

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import version
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.config import get_config
from langgraph.constants import START
from langgraph.types import Send

from handoff_gate._base.errors import GateError

DECLINED = "User rejected the tool call"

# Both langgraph-supervisor and langgraph-swarm mark their handoffs with these.
HANDOFF_DESTINATION = "__handoff_destination"
HANDS_BACK = "__is_handoff_back"
HANDOFF_PREFIX = "transfer_"

# A saved write from this task came with a `Command`, and one to this channel answers an `interrupt()`.
CALLERS_TASK = "00000000-0000-0000-0000-000000000000"
RESUME_CHANNEL = "__resume__"
INTERRUPT_COUNTER = "interrupt_counter"

_BREAKS_OFF = re.compile(
    r"Model call (failed after \d+ attempt|limits exceeded: )|(Tool|'[^']+' tool) call limit reached: "
    r"|Sorry, need more steps to process this request"
)


def is_marked_as_internal(message: BaseMessage) -> bool:
    """LangChain marks the messages that it writes, and deepagents marks an async subagent's notice."""
    return "lc_source" in message.additional_kwargs or "deepagents_notification" in message.additional_kwargs


def breaks_a_run_off(answer: BaseMessage) -> bool:
    """Whether middleware wrote this last message, because the model was down or a limit was reached."""
    return bool(answer.additional_kwargs.get("deerflow_error_fallback") or _BREAKS_OFF.match(answer.text))


def task_config() -> RunnableConfig:
    """The config of the node or tool that is running. It is empty outside any."""
    try:
        return get_config()
    except RuntimeError:
        return {}


def setting(name: str) -> Any:
    return task_config().get("configurable", {}).get(name)


def checkpointer() -> BaseCheckpointSaver[Any] | None:
    """The outermost graph's checkpointer."""
    saver = setting("__pregel_checkpointer")
    return saver if isinstance(saver, BaseCheckpointSaver) else None


def saves_each_step() -> bool:
    return checkpointer() is not None and setting("__pregel_durability") != "exit"


def is_unfinished(saved: CheckpointTuple) -> bool:
    """Whether a graph had more to do at this checkpoint."""
    updated = saved.checkpoint.get("updated_channels") or ()
    return any(
        name.startswith(("branch:to:", "join:")) or name in (START, "__pregel_tasks") for name in updated
    )


def is_end_of_run(saved: CheckpointTuple) -> bool:
    """Whether a run ended at this checkpoint. A checkpointer that does not say what changed cannot tell."""
    is_known = saved.metadata.get("source") == "loop" and saved.checkpoint.get("updated_channels") is not None
    return is_known and not is_unfinished(saved)


def is_ended_by_update(saved: CheckpointTuple) -> bool:
    """Whether `update_state` has left a graph with nothing to do. Its checkpoint lists no changes."""
    return saved.metadata.get("source") == "update" and not any(
        name.startswith("branch:to:") or (name.startswith(("join:", "__pregel_tasks")) and value)
        for name, value in saved.checkpoint["channel_values"].items()
    )


def _tasks_that_wrote(saved: CheckpointTuple, wanted: str) -> set[str]:
    return {task for task, channel, _ in saved.pending_writes or () if channel == wanted}


def paused_tasks(saved: CheckpointTuple) -> set[str]:
    """The tasks that have called `interrupt()` at this checkpoint, whether they have been resumed or not."""
    return _tasks_that_wrote(saved, "__interrupt__")


def failed_tasks(saved: CheckpointTuple) -> set[str]:
    """The tasks that have raised at this checkpoint, whether they have run again since or not."""
    return _tasks_that_wrote(saved, "__error__")


def ended_in_a_pause(last: CheckpointTuple) -> bool:
    """A step can show both a pause and an error, in no order. The error counts, or a job could run twice."""
    return bool(paused_tasks(last)) and not failed_tasks(last)


def finished_tasks(saved: CheckpointTuple) -> set[str]:
    """The tasks whose result or error has been saved. A caller's `Command` counts as `CALLERS_TASK`."""
    writes, unfinished = saved.pending_writes or (), ("__interrupt__", RESUME_CHANNEL)
    return {task for task, channel, _ in writes if task == CALLERS_TASK or channel not in unfinished}


def answers_at_hand() -> list[Any]:
    """What the caller has resumed the outermost graph's step with. The checkpoint may not have it yet."""
    return [setting("__pregel_scratchpad").get_null_resume(False), *answers_by_interrupt().values()]


def answers_by_interrupt() -> Mapping[str, Any]:
    """The answers of a resume that names its interrupts. LangGraph does not save these as the caller's."""
    return setting("__pregel_resume_map") or {}


def runs_in_thread(tool: BaseTool | None) -> bool:
    """Whether LangChain moves this tool to a thread under `ainvoke`, where no cancellation stops it."""
    if tool is None:
        return False
    return tool.coroutine is None if hasattr(tool, "coroutine") else type(tool)._arun is BaseTool._arun


def checkpoint_ids() -> Mapping[str, str]:
    """The current checkpoint of this graph and of each around it, by namespace. The outermost is ""."""
    return setting("checkpoint_map") or {}


def read_state(key: str) -> Any:
    """A key of the graph's state, or None. A node under `Send` is given only its payload."""
    try:
        return _read(key)
    except (KeyError, RuntimeError):
        return None


def has_key(key: str) -> bool:
    """Whether the graph's state has this key. LangGraph drops a node's update of any other."""
    try:
        _read(key)
    except KeyError:
        return False
    return True


def _read(key: str) -> Any:
    return _private("langgraph.pregel._read", "ChannelRead").do_read(task_config(), select=key)


def sends_of_step() -> tuple[list[Send], int | None]:
    """This step's `Send`s, and which of them started the calling node (None if an edge did)."""
    path = task_config().get("metadata", {}).get("langgraph_path", ())
    if len(path) < 2 or path[0] != _private("langgraph._internal._constants", "PUSH"):
        return [], None
    return list(read_state(_private("langgraph._internal._constants", "TASKS"))), path[1]


def node_counters() -> dict[str, Callable[[], int]]:
    """What numbers the interrupts, subgraphs and tasks of the running node. Outside a graph there is none."""
    if (scratchpad := setting("__pregel_scratchpad")) is None:
        return {}
    return {
        name: getattr(scratchpad, name) for name in (INTERRUPT_COUNTER, "subgraph_counter", "call_counter")
    }


def replace_node_counter(name: str, counter: Callable[[], int]) -> None:
    object.__setattr__(setting("__pregel_scratchpad"), name, counter)


def as_runnable(node: Runnable[Any, Any] | Callable[..., Any], name: str) -> Runnable[Any, Any]:
    """What `add_node` makes of a node: a function gets its `config`, `runtime` and so on."""
    coerce = _private("langgraph._internal._runnable", "coerce_to_runnable")
    runnable: Runnable[Any, Any] = coerce(node, name=name, trace=False)
    return runnable


def one_tool_call(call: Mapping[str, Any], state: Any) -> dict[str, Any]:
    """The input on which a `ToolNode` runs a single call."""
    return {"__type": "tool_call_with_context", "tool_call": call, "state": state}


def _private(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError):
        raise GateError(
            f"This host needs {module}.{name}, which langgraph {version('langgraph')} does not have. "
            "Upgrade handoff-gate, or use the gate in create_agent or with gate.function()."
        ) from None
