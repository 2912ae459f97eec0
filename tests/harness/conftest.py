# A run loads this in its first idle moment, which would use up the very short time-outs that tests set.
import handoff_gate_evals.comparison.html  # noqa: F401
