"""Finds the turn of a gated function, which has no state: a `gate.run()`, or the graph's newest input."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from uuid import NAMESPACE_OID, uuid4, uuid5
from weakref import WeakKeyDictionary

from langgraph.runtime import get_runtime

from handoff_gate._base.compat import task_config
from handoff_gate._base.errors import GateError
from handoff_gate._base.formats import Turn
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._turns.inputs import newest_input, start_of_cut_off_run
from handoff_gate._turns.invocation import execution, invocation, journal_of, log_for, own_graph, thread_id
from handoff_gate._worker import worker_depth
from handoff_gate_rules.values import as_json, digest

REMEMBERED_NAMES = 1024
"""With neither a checkpointer nor a ledger, a gate knows this many named turns again."""


@dataclass
class _Block:
    """One `with gate.run()`."""

    turn: Turn
    logs: dict[tuple[Options, int], TurnLog] = field(default_factory=dict)


_block: ContextVar[_Block | None] = ContextVar("handoff_gate_block", default=None)
_named_logs: WeakKeyDictionary[Options, OrderedDict[object, TurnLog]] = WeakKeyDictionary()


@contextmanager
def explicit_turn(name: str | None) -> Iterator[None]:
    token = _block.set(_Block(Turn(number=1, id=name or uuid4().hex, turn=name, is_named=name is not None)))
    try:
        yield
    finally:
        _block.reset(token)


def is_in_block() -> bool:
    return _block.get() is not None


async def log_of_function(options: Options) -> TurnLog:
    depth = worker_depth()
    if block := _block.get():
        if (options, depth) not in block.logs:
            block.logs.setdefault(
                (options, depth), _remembered(options, TurnLog(block.turn, thread_id(), depth))
            )
        return block.logs[options, depth]
    if not _is_in_graph():
        raise GateError("Outside a graph, the gate cannot tell where a run begins. Use `with gate.run():`.")
    named = str(options.turn(None, task_config())) if options.turn else None
    return await invocation().once((options, named, own_graph(), depth), partial(_open_log, options, named))


async def _open_log(options: Options, named: str | None) -> TurnLog:
    if named is not None:
        turn = Turn(number=1, id=f"{execution().thread_id}/{named}", turn=named, is_named=True)
        return await _load(turn, options)
    # Planners that work side by side in subgraphs each have a turn of their own.
    branch = digest(own_graph()) if own_graph() else ""
    start = await invocation().once("newest input", newest_input)
    name = start or invocation().name
    log = await _load(Turn(number=1, id=name + branch, turn=name, branch=branch), options)
    is_new = not (branch or log.history.attempts)
    if start and is_new and (before := await start_of_cut_off_run(start)):
        await log.inherit(await _load(Turn(number=1, id=before, turn=before), options))
    return log


async def _load(turn: Turn, options: Options) -> TurnLog:
    depth = worker_depth()
    # Its checkpoint's id starts with zeros, so that it never counts as a thread's newest.
    journal_id = "0" * 8 + str(uuid5(NAMESPACE_OID, as_json([turn.id, options.tools, depth])))[8:]
    log = log_for(turn, depth, journal_of(journal_id, is_inner=True))
    await log.load((), ())
    return log if log.journal else _remembered(options, log)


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
