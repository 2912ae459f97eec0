"""Stops a LangGraph planner from launching the same work twice. Start reading at _gate.py.

agent = create_agent(model, tools, middleware=[HandoffGate("launch_worker")])
"""

from handoff_gate._base.errors import GateError, LedgerError, NotStarted
from handoff_gate._base.events import GateEvent
from handoff_gate._base.judging import WorkerResult, used_tools
from handoff_gate._claims.ledger import Ledger, LedgerClaim
from handoff_gate._companions.soft_drop import SoftDrop
from handoff_gate._companions.unattended import Unattended
from handoff_gate._companions.worker_cap import WorkerCap
from handoff_gate._companions.write_once import WriteOnce
from handoff_gate._gate import HandoffGate
from handoff_gate._idempotency import idempotency_key
from handoff_gate._pipeline.last_words import not_run
from handoff_gate._state import GateState

# Both distributions take their version from this line.
__version__ = "0.3.0"

__all__ = [
    "GateError",
    "GateEvent",
    "GateState",
    "HandoffGate",
    "Ledger",
    "LedgerClaim",
    "LedgerError",
    "NotStarted",
    "SoftDrop",
    "Unattended",
    "WorkerCap",
    "WorkerResult",
    "WriteOnce",
    "idempotency_key",
    "not_run",
    "used_tools",
]
