"""The handoff gate and its companions."""
