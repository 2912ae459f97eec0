"""A graph on a LangGraph server as an arm.

The server streams the events that LangChain's callbacks would get here. They are passed to those callbacks
and to the meter, so a served episode has the same kind of trace as any other.
"""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing
from dataclasses import asdict
from typing import Any
from urllib.parse import unquote
from uuid import UUID

import httpx
from langchain_core.messages import AIMessage, ToolMessage, messages_from_dict
from langchain_core.outputs import ChatGeneration, LLMResult
from langgraph.errors import GraphBubbleUp
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command, Interrupt
from langgraph_sdk import get_client

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import AGENT_ERROR
from handoff_gate_harness.errors import EpisodeStopped, InfrastructureError
from handoff_gate_harness.models.meter import Meter
from handoff_gate_harness.models.prices import Bill, Tariff
from handoff_gate_harness.secrets import Secrets

_CONTROL_FLOW = ("GraphInterrupt", "NodeInterrupt", "ParentCommand")
_GRAPHS_OWN_FAULT = re.compile("BadRequest|InvalidRequest|ContextOverflow|Validation|OutputParser")
"""The errors of a model call for which the graph that built the request answers."""


class ServedGraph(RemoteGraph):
    """A graph on a LangGraph server.

    `RemoteGraph` leaves the events out of its stream, so this class asks its client for them.
    """

    input_fields: Sequence[str] | None = None
    output_fields: Sequence[str] | None = None
    """The keys of the graph's input and output, where the server states them."""
    meter: Meter
    tariff_of: Callable[[str], Tariff]

    async def ainvoke(self, input: Any, config: Any = None, **_: Any) -> Any:
        assert self.client
        values = dict(config["configurable"])
        is_resume = isinstance(input, Command)
        command = asdict(input) if is_resume else None
        runs: Any = self.client.runs
        stream = runs.stream(
            values.pop("thread_id"),
            self.assistant_id,
            input=None if is_resume else input,
            command=command,
            config={
                **{key: config[key] for key in ("recursion_limit", "tags") if key in config},
                "configurable": values,
            },
            metadata=config.get("metadata"),
            stream_mode=["events", "values", "updates"],
            if_not_exists="create",
            on_disconnect="cancel",  # Leaving the stream is how a budget stops the graph.
        )
        with _Events(config["callbacks"], self.meter, self.tariff_of) as events:
            async with aclosing(stream):
                return await self._follow(stream, events)

    async def _follow(self, stream: Any, events: "_Events") -> Any:
        state: Any = {}
        interrupts: dict[str, Interrupt] = {}
        with self.meter.clock.paused():  # The first part comes when the run leaves the server's queue.
            await asyncio.wait_for(anext(stream, None), self.meter.budget.seconds)
        async for mode, data, *_ in stream:
            if mode == "events":
                events.take(data)
            elif mode == "values":
                state = data
            elif mode == "updates":
                paused = (Interrupt(each["value"], each["id"]) for each in data.get("__interrupt__", ()))
                interrupts |= {each.id: each for each in paused}
            elif mode == "error":
                raise events.blamed(data)
        if events.are_unfinished:
            raise InfrastructureError(f"The server ended its stream before {self.assistant_id} had finished.")
        if isinstance(state, dict):
            state = {key: _with_messages(value) for key, value in state.items() if key != "__interrupt__"}
        return {**state, "__interrupt__": list(interrupts.values())} if interrupts else state


async def open_served(
    source: str | RemoteGraph, meter: Meter, tariff_of: Callable[[str], Tariff], resources: AsyncExitStack
) -> ServedGraph:
    """The graph at an address, or behind a `RemoteGraph` of the user's, once the server has confirmed it."""
    if isinstance(source, str):
        address, _, name = source.rstrip("/").rpartition("/")
        client = await resources.enter_async_context(get_client(url=address))
        graph = ServedGraph(unquote(name), client=client)
    else:
        address = "The server"
        graph = ServedGraph(source.assistant_id, client=source.client, config=source.config)
    graph.meter, graph.tariff_of = meter, tariff_of
    try:
        schemas = await _schemas(graph, address)
    except httpx.HTTPError as error:
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
        if status in (401, 403):
            raise InputError(f"{address} refused the key; put one in LANGGRAPH_API_KEY.") from None
        if status in (404, 405):
            raise InputError(
                f"{address} is no LangGraph server, or lacks {graph.name}; correct it."
            ) from None
        raise InfrastructureError(
            f"{address} does not answer ({Secrets().describe(error)}); start it."
        ) from None
    graph.input_fields, graph.output_fields = (
        list((schemas.get(f"{side}_schema") or {}).get("properties", ())) or None
        for side in ("input", "output")
    )
    return graph


def server_fault(error: Exception, description: str) -> Exception | None:
    """The outage that an error of the server's client stands for. None for any other error."""
    is_clients = isinstance(error, httpx.HTTPError | TimeoutError)
    return InfrastructureError(f"The LangGraph server failed: {description}") if is_clients else None


async def _schemas(graph: RemoteGraph, address: str) -> Mapping[str, Any]:
    assert graph.client
    assistants, assistant_id = graph.client.assistants, graph.assistant_id
    if not re.fullmatch(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", assistant_id):
        found = await assistants.search(metadata={"created_by": "system"}, limit=1000)
        by_graph = {each["graph_id"]: each["assistant_id"] for each in found}
        if assistant_id not in by_graph:
            raise InputError(
                f"{address} has no graph '{assistant_id}'; choose from {', '.join(sorted(by_graph))}."
            )
        assistant_id = by_graph[assistant_id]
    return await assistants.get_schemas(assistant_id)


class _Events(ExitStack):
    """Turns the events of one run into callbacks. Leaving the block ends whatever is still under way."""

    def __init__(self, handlers: Sequence[Any], meter: Meter, tariff_of: Callable[[str], Tariff]) -> None:
        super().__init__()
        self._handlers, self._meter, self._tariff_of = handlers, meter, tariff_of
        self._under_way: dict[str, tuple[str, dict[str, Any]]] = {}
        self._model_calls: dict[str, ExitStack] = {}
        self._model_error: str | None = None
        """The class of the latest error of a model call."""
        self._root: str | None = None
        self.callback(self._end_the_rest)

    @property
    def are_unfinished(self) -> bool:
        return self._root is None or self._root in self._under_way

    def take(self, event: Mapping[str, Any]) -> None:
        kind, _, stage = event["event"].removeprefix("on_").rpartition("_")
        if kind not in ("chain", "tool", "chat_model"):
            return
        if stage == "start":
            self._start(kind, event)
        elif stage in ("end", "error") and event["run_id"] in self._under_way:
            _, ids = self._under_way.pop(event["run_id"])
            if stage == "end":
                self._end(kind, event, ids)
            else:
                self._fail(kind, event["data"].get("error"), ids)
            if call := self._model_calls.pop(event["run_id"], None):
                call.close()

    def blamed(self, error: Mapping[str, Any]) -> Exception:
        """What it means that the run ended with this error. The server gives only a class and a message."""
        name = str(error.get("error"))
        description = Secrets().scrub(f"{name}: {error.get('message')}")
        if name == self._model_error and not _GRAPHS_OWN_FAULT.search(name):
            return InfrastructureError(f"The served graph's model failed: {description}")
        return EpisodeStopped(AGENT_ERROR, description)

    def _start(self, kind: str, event: Mapping[str, Any]) -> None:
        self._root = self._root or event["run_id"]
        # The server leaves out the events of hidden steps, so a parent may be unknown.
        parent = next((each for each in reversed(event["parent_ids"]) if each in self._under_way), None)
        ids = {"run_id": UUID(event["run_id"]), "parent_run_id": parent and UUID(parent)}
        about = {"name": event["name"], "metadata": event["metadata"], "tags": event["tags"], **ids}
        given, serialized = event["data"].get("input"), {"name": event["name"]}
        self._under_way[event["run_id"]] = kind, ids
        if kind == "chat_model":
            prompt = _with_messages(given["messages"][0])
            self._tell("on_chat_model_start", serialized, [prompt], invocation_params={}, **about)
            depth = event["metadata"].get("langgraph_checkpoint_ns", "").count("|")
            self._meter.add_model(_model_name(event), depth)
            self._model_calls[event["run_id"]] = call = self.enter_context(ExitStack())
            call.enter_context(self._meter.call())
        elif kind == "tool":
            self._tell("on_tool_start", serialized, str(given), inputs=given, **about)
        else:
            self._tell("on_chain_start", serialized, None, **about)

    def _end(self, kind: str, event: Mapping[str, Any], ids: dict[str, Any]) -> None:
        output = event["data"].get("output")
        if kind == "chat_model":
            reply = AIMessage(**{**output, "type": "ai"})
            self._tell("on_llm_end", _result(reply), **ids)
            tariff = self._tariff_of(_model_name(event))
            self._meter.add_usage(bill := tariff.bill(reply))
            self._meter.require_countable(tariff.model, bill)
        elif kind == "tool":
            is_message = isinstance(output, dict) and output.get("type") == "tool"
            self._tell("on_tool_end", ToolMessage(**output) if is_message else output, **ids)
        else:
            self._tell("on_chain_end", None, **ids)

    def _fail(self, kind: str, error: Any, ids: dict[str, Any]) -> None:
        error = error if isinstance(error, Mapping) else {"message": error}
        if kind == "chat_model":
            self._model_error = error.get("error")
        exception = GraphBubbleUp if error.get("error") in _CONTROL_FLOW else RuntimeError
        self._tell(
            f"on_{'llm' if kind == 'chat_model' else kind}_error", exception(error.get("message")), **ids
        )

    def _end_the_rest(self) -> None:
        for kind, ids in reversed(self._under_way.values()):
            if kind == "chat_model":  # It was sent, so it has cost something that nobody will tell us.
                self._tell("on_llm_end", _result(AIMessage("")), **ids)
                self._meter.add_usage(Bill())
            else:
                self._fail(kind, "It was cut off.", ids)

    def _tell(self, callback: str, *args: Any, **kwargs: Any) -> None:
        for handler in self._handlers:
            getattr(handler, callback)(*args, **kwargs)


def _result(reply: AIMessage) -> LLMResult:
    return LLMResult(generations=[[ChatGeneration(message=reply)]])


def _model_name(event: Mapping[str, Any]) -> str:
    about = event["metadata"]
    return ":".join(filter(None, [about.get("ls_provider"), about.get("ls_model_name") or event["name"]]))


def _with_messages(value: Any) -> Any:
    """A list of messages as objects again, so that a judge sees the state as it would a local graph's."""
    kinds = ("human", "ai", "system", "tool", "AIMessageChunk")
    if isinstance(value, list) and all(
        isinstance(each, dict) and each.get("type") in kinds and "content" in each for each in value
    ):
        return messages_from_dict([{"type": each["type"], "data": each} for each in value])
    return value
