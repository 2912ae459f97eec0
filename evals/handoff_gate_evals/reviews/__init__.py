"""Reviews of Langfuse traces: the workers that really ran, what was wasted, and holes in the telemetry."""
