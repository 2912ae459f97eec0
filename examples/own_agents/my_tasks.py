"""Two tasks, each judged by the agent's last reply."""

from handoff_gate_harness import Case

CASES = [
    Case("bolts", "How many bolts are in stock?", judge=lambda answer: "240" in answer),
    Case("hinges", "How many hinges are in stock?", judge=lambda answer: "17" in answer),
]
