"""The multi-turn categories of the Berkeley Function Calling Leaderboard."""

from handoff_gate_harness.suites.bfcl.suite import BfclSuite

__all__ = ["BfclSuite"]
