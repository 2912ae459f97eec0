"""The retail and airline domains of tau2-bench, as adapted by inspect-evals."""

from handoff_gate_harness.suites.tau.suite import TauSuite

__all__ = ["TauSuite"]
