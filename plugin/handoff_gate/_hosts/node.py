"""The host for a worker that is a node or a subgraph, also under `Send`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from langchain_core.messages import BaseMessage, ToolCall
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.types import Command

from handoff_gate._base import wording
from handoff_gate._base.compat import as_runnable, has_key, read_state, sends_of_step, task_config
from handoff_gate._base.formats import KEY
from handoff_gate._base.messages import messages_of
from handoff_gate._base.mode import as_async, run_sync
from handoff_gate._base.outputs import (
    Output,
    answer_in,
    fields_of,
    messages_in,
    parts,
    with_messages,
    with_update,
)
from handoff_gate._hosts import graph
from handoff_gate._hosts.edges import follows_own_call, values_left
from handoff_gate._hosts.payloads import as_given, routed_calls, step_for
from handoff_gate._options import Options
from handoff_gate._pipeline.answers import Outcome, answer_instead, record_block
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate._pipeline.launching import handle
from handoff_gate._pipeline.twins import answer_twins
from handoff_gate._state import records_in
from handoff_gate._turns.finding import current_log
from handoff_gate._turns.invocation import execution, own_graph
from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.launches import Launch, Twin, Wait

Node = Runnable[Any, Any] | Callable[..., Any]


def guarded_node(worker: Node, name: str, options: Options) -> Runnable[Any, Any]:
    runnable = as_runnable(worker, name)
    runs_in_thread = not isinstance(worker, Runnable) and not iscoroutinefunction(worker)

    async def guarded(payload: Any, run: Callable[[Any], Awaitable[Any]]) -> Output:
        call, is_sent = await _open(payload, name, options)
        call.runs_in_thread = runs_in_thread
        # An edge leads to one task for all of a message's calls, and the worker is shown only the first.
        others = [] if is_sent or options.observes else list(map(call.beside, range(1, len(call.step.calls))))
        withheld = {other.tool_call["id"] for other in others} - {call.tool_call["id"]}
        given = payload if options.observes else as_given(payload, withheld)

        async def work() -> Output:
            return _as_commands(await run(given))

        outcome = await handle(call, work)
        if outcome.reported_as == "twin":  # The call that runs answers this one.
            return Command(update={"messages": []})
        answered = [*await answer_twins(call, outcome), *await _refuse(others, call.asked)]
        await graph.warn_or_raise_if_stuck(call, outcome)
        output = graph.with_record(call, _with_original_goto(call, outcome), answered)
        if is_sent:
            return output
        if not call.has_started:
            return _answering_all(output, call.tool_call, payload)
        is_edited = given is not payload and routed_calls(payload)
        return _rejoining(output, messages_of(payload)[-1].id, withheld) if is_edited else output

    # LangGraph finds a subgraph by looking for it among the names that these two functions use.
    def invoke(payload: Any, config: RunnableConfig) -> Output:
        return run_sync(guarded(payload, as_async(partial(runnable.invoke, config=config))))

    async def ainvoke(payload: Any, config: RunnableConfig) -> Output:
        return await guarded(payload, partial(runnable.ainvoke, config=config))

    return RunnableLambda(invoke, ainvoke, name=name)


async def _open(payload: Any, name: str, options: Options) -> tuple[GatedCall, bool]:
    """The call that the node's input stands for, and whether a `Send` brought it."""
    messages = messages_of({"messages": read_state("messages")})
    # A payload's copy of the record may be stale, so the record is read from the graph.
    state = {**(fields_of(payload) or {}), "messages": messages}
    state.pop(KEY, None)
    log = await current_log(options, state, "node")
    sends, own = sends_of_step()
    node = task_config()["metadata"]["langgraph_node"]
    # The tasks of one step of `Send`s share what is read from the payloads.
    source = (own_graph(), execution().checkpoint_id) if sends else object()
    if log.step((options, node), source) is None:
        await log.adopt(records_in(state, ()), messages)
        log.note_request(messages)
    with log.lock:
        if (read := log.step((options, node), source)) is None:
            sent = {place: send.arg for place, send in enumerate(sends) if send.node == node}
            step = step_for(payload, sent, name, options, log, messages)
            read = step, {among_all: place for place, among_all in enumerate(sent)}
            log.steps[options, node] = source, read
    step, places = read
    call = GatedCall(options=options, log=log, step=step, place=places.get(own, 0), host="node")
    if not call.asked.is_payload:
        call.asked.follows_other_work = follows_own_call(call.asked, log, options, messages)
    if call.asked.goal == "{}":
        call.on_success = lambda attempt, output: attempt.notes.update(left=values_left(payload, output))
    return call, own is not None


def _with_original_goto(call: GatedCall, outcome: Outcome) -> Outcome:
    """A node that routes by `Command` has no edge out, so its stand-in must route as it did."""
    if not isinstance(outcome.output, BaseMessage):
        return outcome
    original = outcome.source or _last_that_routed(call)
    goto = tuple(original.notes.get("goto", ())) if original else ()
    return replace(outcome, output=Command(update={"messages": [outcome.output]}, goto=goto))


def _last_that_routed(call: GatedCall) -> Attempt | None:
    newest_first = reversed(call.log.attempts())
    return next((a for a in newest_first if a.tool == call.asked.tool and "goto" in a.notes), None)


async def _refuse(others: Sequence[GatedCall], first: Attempt) -> list[Outcome]:
    """Answers the calls that the worker was not shown, apart from the twins of the one that it was."""
    answered = []
    for call in others:
        with call.log.lock:
            decision = call.step.plan[call.place]
        if isinstance(decision, Twin) and decision.first is first:
            continue
        if isinstance(decision, Launch | Twin | Wait):
            outcome = await record_block(call, "worker_cap", wording.ONE_AT_A_TIME, is_lost=True)
        else:
            outcome = await answer_instead(call, decision)
        answered.append(outcome)
        await call.report(outcome.attempt, outcome.reported_as)
    return answered


def _rejoining(output: Output, request: str | None, withheld: set[str | None]) -> Output:
    """The history keeps the whole request, and the gate's answers come straight after it."""

    def reordered(messages: list[Any]) -> list[Any]:
        kept = [message for message in messages if not request or getattr(message, "id", None) != request]
        return sorted(kept, key=lambda message: getattr(message, "tool_call_id", 0) not in withheld)

    return [part if part.graph else with_messages(part, reordered) for part in parts(output)]


def _answering_all(output: Output, call: ToolCall, payload: Any) -> Output:
    """The worker would have answered every call that led to it, so its stand-in does."""
    asked = routed_calls(payload)
    if len(asked) < 2:
        return output
    answer = answer_in(output, call)
    answered = {getattr(message, "tool_call_id", None) for message in messages_in(output)}
    open_ids = [each["id"] for each in asked if each["id"] not in answered]
    copies = [answer.model_copy(update={"tool_call_id": each, "id": None}) for each in open_ids]
    return with_update(output, {}, copies)


def _as_commands(returned: Any) -> Output:
    if isinstance(returned, list | tuple):
        return [_as_commands(part) for part in returned]
    if isinstance(returned, dict):  # A subgraph's private keys must not reach the planner or the journal.
        returned = {key: value for key, value in returned.items() if has_key(key)}
    return returned if isinstance(returned, Command) else Command(update=returned)
