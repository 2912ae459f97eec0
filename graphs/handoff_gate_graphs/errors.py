"""How a model tells the graph that one agent must stop."""


class AgentBudgetSpent(Exception):
    """One agent has used its model calls or its time. A planner hears of it as a failed worker."""
