"""GAIA, from the user's own copy of the gated data set."""

from handoff_gate_harness.suites.gaia.suite import GaiaSuite

__all__ = ["GaiaSuite"]
