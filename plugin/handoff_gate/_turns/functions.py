"""Finds the turn of a gated function, which has no state: a `gate.run()`, or the graph's newest input."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import cast
from uuid import NAMESPACE_OID, uuid4, uuid5
from weakref import WeakKeyDictionary

from langgraph.runtime import get_runtime

from handoff_gate._base.compat import checkpoint_ids, ended_in_a_pause, task_config
from handoff_gate._base.errors import GateError
from handoff_gate._base.formats import Turn
from handoff_gate._claims.journal import WRONG_MODE
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._turns.inputs import input_of, newest_input, unfinished_before
from handoff_gate._turns.invocation import execution, invocation, journal_of, log_for, own_graph, thread_id
from handoff_gate._worker import worker_depth
from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.values import as_json, digest

REMEMBERED_NAMES = 1024
"""With neither a checkpointer nor a ledger, a gate knows this many named turns again."""


@dataclass
class Calls:
    """The gated calls of one run of a node, or of one `gate.run()`. Each stands for a planner's message.

    Code that runs again after a pause makes the same calls, and each then gets the name that it had before.
    """

    name: str
    is_loop: bool = False
    """Whether each call is a message of its own. Otherwise the first call of each goal is in one message."""
    changes: int = 0
    """Counts the calls that have ended, and did more than read."""
    results: dict[str, tuple[str, int]] = field(default_factory=dict)
    """For each goal that has a result, the name of its message and `changes` at that time."""
    unfinished: set[str] = field(default_factory=set)
    """The goals that have had a pending result. Each further call of one is a poll, and a new message."""
    counts: Counter[str] = field(default_factory=Counter)

    def message_of(self, asked: Attempt, log: TurnLog) -> str:
        # The caller is shown every block but a return, which gives it only the value.
        is_answer = asked.follow_up and any(
            each.stopped or (each.blocked and each.reason != "duplicate") for each in log.attempts()
        )
        if (
            self.is_loop
            or is_answer
            or asked.fingerprint in self.unfinished
            or self.follows_other_work(asked)
        ):
            return self.next_name(f"{asked.fingerprint}/{asked.follow_up}")
        return self.results[asked.fingerprint][0] if asked.fingerprint in self.results else self.name

    def next_name(self, kind: str) -> str:
        self.counts[kind] += 1
        return f"{self.name}/{kind}/{self.counts[kind]}"

    def follows_other_work(self, asked: Attempt) -> bool:
        return asked.fingerprint in self.results and self.results[asked.fingerprint][1] < self.changes

    def note_end(self, message: str, asked: Attempt, ran: Attempt) -> None:
        """`ran` is the call's own attempt, or the one whose result it was given."""
        if ran.step == asked.step and (ran.launched or ran.succeeded) and not ran.only_read:
            self.changes += 1
        if ran.succeeded:
            self.results[asked.fingerprint] = message, self.changes
        if ran.is_pending:
            self.unfinished.add(asked.fingerprint)


@dataclass
class _Block:
    """One `with gate.run()`."""

    turn: Turn
    place: str
    is_in_graph: bool
    logs: dict[tuple[Options, int], TurnLog] = field(default_factory=dict)
    calls: dict[int, Calls] = field(default_factory=dict)


_block: ContextVar[_Block | None] = ContextVar("handoff_gate_block", default=None)
_named_logs: WeakKeyDictionary[Options, OrderedDict[object, TurnLog]] = WeakKeyDictionary()


@contextmanager
def explicit_turn(name: str | None) -> Iterator[None]:
    is_in_graph = _is_in_graph()
    place = _calls_of_node().next_name("run") if is_in_graph else uuid4().hex
    turn = Turn(number=1, id=name or place, turn=name, is_named=name is not None)
    token = _block.set(_Block(turn, place, is_in_graph))
    try:
        yield
    finally:
        _block.reset(token)


def current_calls() -> Calls:
    if block := _block.get():
        return block.calls.setdefault(worker_depth(), Calls(block.place, is_loop=True))
    return _calls_of_node()


def _calls_of_node() -> Calls:
    task, runs = execution(), cast(dict[Hashable, Calls], invocation().node_runs)
    return runs.setdefault((task.task_id, task.node_attempt, worker_depth()), Calls(task.task_id))


async def log_of_function(options: Options) -> TurnLog:
    block, depth = _block.get(), worker_depth()
    if block and block.is_in_graph and _is_in_graph():
        return await invocation().once((options, block.turn, depth), partial(_load, block.turn, options))
    if block:
        new = TurnLog(block.turn, thread_id(), depth)
        return block.logs.setdefault((options, depth), _remembered(options, new))
    if not _is_in_graph():
        raise GateError("Outside a graph, the gate cannot tell where a run begins. Use `with gate.run():`.")
    named = str(options.turn(None, task_config())) if options.turn else None
    return await invocation().once((options, named, own_graph(), depth), partial(_open_log, options, named))


async def _open_log(options: Options, named: str | None) -> TurnLog:
    if named is not None:
        turn = Turn(number=1, id=f"{execution().thread_id}/{named}", turn=named, is_named=True)
        return await _load(turn, options)
    # Planners that work side by side in subgraphs each have a turn of their own. A `@task` is no subgraph:
    # it has the checkpoint of the graph around it.
    branch = digest(own_graph()) if own_graph() else ""
    checkpoints = checkpoint_ids()
    subgraph = branch if checkpoints.get(own_graph()) != checkpoints.get("") else ""
    try:
        start = await invocation().once("newest input", newest_input)
    except WRONG_MODE as error:
        raise GateError(
            "This checkpointer cannot be reached from here, so the gate would forget the function's calls. "
            "Gate an `async def` in an async graph, and a plain function in a sync one."
        ) from error
    name = start or invocation().name
    log = await _load(Turn(number=1, id=name + subgraph, turn=name, branch=branch), options)
    # A run may have been cut off before its first gated call, and so have taken over nothing itself.
    while not (subgraph or log.history.attempts) and (last := await unfinished_before(start)):
        if not (start := await input_of(last)):
            break
        before = await _load(Turn(number=1, id=start, turn=start), options)
        if ended_in_a_pause(last) and not before.has_paused_worker:
            break
        await log.inherit(before)
    return log


async def _load(turn: Turn, options: Options) -> TurnLog:
    depth = worker_depth()
    # Its checkpoint's id starts with zeros, so that it never counts as a thread's newest.
    journal_id = "0" * 8 + str(uuid5(NAMESPACE_OID, as_json([turn.id, options.tools, depth])))[8:]
    log = log_for(turn, depth, journal_of(journal_id, is_inner=True))
    await log.load((), ())
    return log if log.is_durable else _remembered(options, log)


def _remembered(options: Options, new: TurnLog) -> TurnLog:
    """The log that this gate already has under the turn's name, or else the new one."""
    if not new.turn.is_named:
        return new
    logs, name = _named_logs.setdefault(options, OrderedDict()), (new.turn.id, new.depth)
    log = logs.setdefault(name, new)
    logs.move_to_end(name)
    if len(logs) > REMEMBERED_NAMES:
        logs.popitem(last=False)
    return log


def _is_in_graph() -> bool:
    with suppress(RuntimeError):
        return getattr(get_runtime(), "execution_info", None) is not None
    return False
