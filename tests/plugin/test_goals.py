import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.goals import Goal, compare, split_worker
from handoff_gate_rules.history import History
from handoff_gate_rules.launches import Hold, Launch, Return, Rules, Twin, decide, decide_message
from tests.support.shared_cases import GOALS


def goal(given):
    return Goal(given if isinstance(given, dict) else {"goal": given})


@pytest.mark.parametrize(("first", "second", "request_", "likeness"), GOALS)
def test_the_shared_table_of_goals(first, second, request_, likeness):
    assert compare(goal(second), goal(first), goal(request_)) == likeness
    assert compare(goal(first), goal(second), goal(request_)) == likeness


def test_the_argument_that_picks_an_agent_belongs_to_the_worker():
    arguments = {"coworker": " Senior  Writer", "task": "Write."}
    assert split_worker("delegate", arguments) == ("delegate/senior writer", {"task": "Write."})


@given(st.text(), st.text())
def test_any_text_is_the_same_as_itself_with_more_space_around_it(text, request):
    assert compare(goal(f"  {text}\n"), goal(text), goal(request)) == "same"


@given(st.integers(0, 10**9), st.integers(0, 10**9))
def test_every_digit_counts(one, other):
    likeness = compare(goal(f"Close order {one}."), goal(f"Close order {other}."), goal(""))
    assert likeness == ("same" if one == other else "different")


WORDINGS = ["pay {} $20", "Pay {} $20.", "send twenty dollars to {}", "make sure that {} gets paid"]
calls = st.tuples(st.sampled_from(["Ann", "Bob", "Cy"]), st.sampled_from(WORDINGS))


@given(st.lists(calls, max_size=12))
def test_a_planner_that_never_answers_pays_everyone_once_in_any_words_and_order(asked):
    history, paid = History("Pay Ann, Bob and Cy."), []
    for step, (name, wording) in enumerate(asked):
        twins = [Attempt.of_call(f"{step}/{n}", "pay", {"goal": wording.format(name)}) for n in range(2)]
        first, second = decide_message(history, twins, Rules(tools=["pay"]))
        assert isinstance(second, Twin if isinstance(first, Launch) else Return | Hold)
        paid += [name] * isinstance(first, Launch)
        twins[0].reason = {Launch: "succeeded", Return: "duplicate", Hold: "possible_duplicate"}[type(first)]
        history.add(twins[0])
    assert sorted(paid) == sorted({name for name, _ in asked})


def test_a_goal_that_an_earlier_release_gave_another_fingerprint_is_still_known():
    stored, again = (
        Attempt.of_call(key, "launch", {"goal": "Pay (5 + 5) * 2"}) for key in ("step/a", "step/b")
    )
    stored.fingerprint, stored.reason, stored.content = "of release 0.2", "succeeded", "Paid."
    history = History()
    history.add(stored)
    assert decide(history, again, Rules(tools=["launch"])).result is stored
