import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate_graphs.routing import read_answer


@pytest.mark.parametrize(
    "text",
    [
        '{"action": "agent_01"}',
        '```json\n{"rationale": "a {brace}", "action": " agent_01 "}\n```',
        '<think>{"action": "STOP"}</think>agent_01',
        'Not {"action": "STOP"} but {"action": "agent_01"}.',
        '{"action": "agent_01", "runner_up": {"action": "STOP"}}',
        '{"rationale": "two\nlines", "action": "agent_01"}',
        "**agent_01**.",
    ],
)
def test_the_action_is_found_in_what_models_write(text):
    assert read_answer(text)["action"] == "agent_01"


@pytest.mark.parametrize(
    "text", ["agent_01 or agent_02", '{"action": 1}', '{"action": "agent_01"', '{"a":' * 3000], ids=range(4)
)
def test_nothing_is_guessed(text):
    assert read_answer(text)["action"] not in ("agent_01", "agent_02", "STOP")


@given(st.text().filter(lambda text: "{" not in text), st.text(), st.floats(0, 1))
def test_an_object_is_read_whatever_surrounds_it(prose, rationale, confidence):
    answer = {"rationale": rationale, "action": "STOP", "confidence": confidence}
    assert read_answer(f"{prose}{json.dumps(answer)}{prose}") == answer
