"""AppWorld's engine and judge, on our starter world or on the official tasks."""

from handoff_gate_harness.suites.appworld.suite import AppWorldSuite

__all__ = ["AppWorldSuite"]
