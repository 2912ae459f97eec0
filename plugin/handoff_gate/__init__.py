"""Stops a LangGraph planner from launching the same work twice.

agent = create_agent(model, tools, middleware=[HandoffGate("launch_worker")])
"""

from handoff_gate._errors import GateError, LedgerError
from handoff_gate._events import GateEvent
from handoff_gate._gate import HandoffGate
from handoff_gate._ledger import Ledger
from handoff_gate._results import WorkerResult
from handoff_gate._soft_drop import SoftDrop
from handoff_gate._state import GateState
from handoff_gate._unattended import Unattended
from handoff_gate._used_tools import used_tools
from handoff_gate._worker_cap import WorkerCap
from handoff_gate._write_once import WriteOnce

__all__ = [
    "GateError",
    "GateEvent",
    "GateState",
    "HandoffGate",
    "Ledger",
    "LedgerError",
    "SoftDrop",
    "Unattended",
    "WorkerCap",
    "WorkerResult",
    "WriteOnce",
    "used_tools",
]
