"""The starter world: tasks of our own for AppWorld's engine, and the scripts that do them."""

from handoff_gate_cohorts.starter.source import WORLD_SOURCE, strata

__all__ = ["WORLD_SOURCE", "strata"]
