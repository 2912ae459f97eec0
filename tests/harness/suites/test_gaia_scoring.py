import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handoff_gate_harness.suites.gaia.scoring import final_answer, is_correct


@pytest.mark.parametrize(
    ("answer", "reference", "correct"),
    [
        ("$1,000", "1000", True),
        ("17.0", "17", True),
        ("50%", "50", True),
        ("Sea Gull.", "seagull", True),
        ("a; B", "a, b", True),
        ("1, 2.0", "1,2", True),
        ("17 km", "17", False),
        ("the seagull", "seagull", False),
        ("b, a", "a, b", False),
        ("a, b.", "a, b", False),
        ("1000", "1,000", False),
        ("FINAL ANSWER: 3", "3", False),
    ],
)
def test_the_reference_decides_how_to_compare(answer, reference, correct):
    assert is_correct(answer, reference) is correct


@pytest.mark.parametrize(
    "reply",
    [
        "3",
        "I count three.\nFINAL ANSWER: 3\n",
        "FINAL ANSWER: 2\nNo, wait.\nFinal answer: 3",
        "**FINAL ANSWER:** 3",
        "**FINAL ANSWER**: **3**",
        "**FINAL ANSWER: 3**",
    ],
)
def test_the_answer_follows_the_last_marker(reply):
    assert final_answer(reply) == "3"


@pytest.mark.full
def test_verdicts_equal_those_of_the_official_scorer():
    from inspect_evals.gaia.scorer import question_scorer

    texts = st.text("01aAé.,;$% -", max_size=4)

    @settings(max_examples=1000)
    @given(texts, texts, texts)
    def agree(shared, answer, reference):
        for pair in ((answer, reference), (shared + answer, shared), (shared, reference + shared)):
            assert is_correct(*pair) == question_scorer(*pair)[0]

    agree()
