"""The models and system prompts that a served graph used. Its code cannot be read, so these stand for it."""

import re

from handoff_gate_evals.traces.model import Trace
from handoff_gate_harness.suites.protocol import Environment
from handoff_gate_harness.user_code.fingerprints import digest, stable_json


def models_and_prompts(trace: Trace, environment: Environment) -> dict[str, str]:
    """Digests, keyed by `model` or `prompt`, then the step that made the call, then the case's fields.

    Two episodes of one app should agree wherever they share a key, unless a prompt quotes the task.
    """
    by_id = {each.id: each for each in trace.observations}
    fields = {key: value for key, value in environment.graph_input.items() if key != "messages"}
    case = digest([stable_json([fields, dict(environment.graph_config)])])
    found: dict[str, set[str]] = {}
    for call in (each for each in trace.observations if each.type == "GENERATION"):
        steps: list[str] = []
        above = by_id.get(call.parent_id or "")
        while above and above.parent_id:
            steps.insert(0, above.name)
            above = by_id.get(above.parent_id)
        messages = call.input if isinstance(call.input, list) else []
        system = [
            each.get("content")
            for each in messages
            if isinstance(each, dict) and each.get("role") == "system"
        ]
        # Without its digits, a prompt that states the time is the same prompt later.
        for kind, text in (("model", call.model or ""), ("prompt", re.sub(r"\d+", "", str(system)))):
            found.setdefault(f"{kind} {'/'.join(steps)} {case}", set()).add(text)
    return {key: digest(texts) for key, texts in found.items() if len(texts) == 1}
