"""Failures of a run. Bad input is `handoff_gate_evals.InputError`."""


class InfrastructureError(RuntimeError):
    """A server, the network or the disk failed. It is never scored as the agent's failure."""
