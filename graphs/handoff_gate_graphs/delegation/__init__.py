"""Letting an agent hand work to a peer model of its choice."""
