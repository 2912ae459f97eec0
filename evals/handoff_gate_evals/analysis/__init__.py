"""What happened in one trace: its tree, model calls, tool calls and spawn attempts."""

from handoff_gate_evals.analysis.analyse import Analysis, analyse
from handoff_gate_evals.analysis.calls import ToolCall
from handoff_gate_evals.analysis.generations import Generation
from handoff_gate_evals.analysis.spawns import Spawn
from handoff_gate_evals.analysis.tree import Node, Tree
from handoff_gate_evals.analysis.usage import Tokens

__all__ = ["Analysis", "Generation", "Node", "Spawn", "Tokens", "ToolCall", "Tree", "analyse"]
