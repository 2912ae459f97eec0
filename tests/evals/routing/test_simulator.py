import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate_evals import InputError
from handoff_gate_evals.routing import simulator
from handoff_gate_evals.routing.records import MOST_STEPS
from tests.support.routing_example import (
    AGENTS,
    FAMILIES,
    FIX,
    LOGS,
    METRICS,
    PUBLISH,
    RETHINK,
    REVIEW,
    SHIP,
    SPARE,
    TRANSLATE,
    TRIAGE,
    start,
    workflow,
)

ACTIONS = [*(card["agent_id"] for card in AGENTS), "STOP", "nobody"]


def labels(episode):
    return episode.simulator.labels(episode.state)


@pytest.mark.parametrize(
    ("record", "actions", "ending", "cost"),
    [
        (workflow("chain"), [TRIAGE, LOGS, FIX, PUBLISH, "STOP"], "GOAL_COMPLETE", 4),
        (workflow("release"), [PUBLISH, TRANSLATE, "STOP"], "GOAL_COMPLETE", 2),
        (workflow("chain"), [TRIAGE, "STOP"], "PREMATURE_STOP", 1),
        (workflow("release", max_steps=2), [REVIEW, PUBLISH], "STEP_LIMIT", 2),
        (workflow("release", max_cost=2), [SPARE], "COST_LIMIT", 2.5),
        (workflow("chain"), [FIX, FIX, FIX], "LOOP_LIMIT", 3),
        (workflow("chain"), ["nobody"] * 3, "LOOP_LIMIT", 0),
        (workflow("chain", max_stagnant_repeats=None), [FIX] * 8, "STEP_LIMIT", 8),
        (workflow("chain"), [FIX, LOGS] * 4, "STEP_LIMIT", 8),
        (workflow("failure_recovery"), [LOGS, FIX], "UNRECOVERABLE_STATE", 2),
        (workflow("release", transitions=[SHIP | {"status": "HARD_FAILURE"}]), [PUBLISH], "HARD_FAILURE", 1),
        (
            workflow("release", transitions=[SHIP | {"cost_override": 0}]),
            [PUBLISH, "STOP"],
            "GOAL_COMPLETE",
            0,
        ),
    ],
)
def test_how_an_episode_ends(record, actions, ending, cost):
    assert start(record, *actions[:-1]).state.ending is None
    state = start(record, *actions).state
    assert (state.ending, state.steps, state.cost) == (ending, len(actions), cost)


def test_a_dearer_agent_is_admissible_but_not_efficient():
    assert labels(start(workflow("chain"), TRIAGE, LOGS)) == ((FIX, SPARE), (FIX, SPARE), (FIX,))


def test_branches_may_be_taken_in_either_order():
    assert set(labels(start(workflow("join"))).efficient) == {LOGS, METRICS}


def test_an_action_that_leaves_no_step_for_stop_is_admissible_but_no_progress():
    assert labels(start(workflow("release", max_steps=2))) == ((REVIEW, PUBLISH), (PUBLISH,), (PUBLISH,))


def test_an_agent_that_cannot_be_paid_for_is_not_admissible():
    assert labels(start(workflow("chain", max_cost=4), TRIAGE, LOGS)).admissible == (FIX,)


def test_a_quick_dear_way_and_a_slow_cheap_way_are_both_efficient():
    shortcut = SHIP | {"action": SPARE, "requires_all": ["triage_pending"], "cost_override": 6}
    record = workflow("chain", transitions=[*FAMILIES["chain"][2], shortcut])
    assert set(labels(start(record)).efficient) == {TRIAGE, SPARE}
    assert start(record, SPARE, "STOP").regret() == (0, 2)
    assert start(record, TRIAGE, LOGS, FIX, PUBLISH, "STOP").regret() == (3, 0)


@pytest.mark.parametrize(
    ("condition", "at_first", "after_review"),
    [
        ({"requires_any": ["reviewed", "error_found"]}, False, True),
        ({"forbids": ["reviewed"]}, True, False),
        ({"requires_artifacts": ["patch"]}, False, False),
        ({"requires_last_actions": [REVIEW]}, False, True),
        ({"requires_last_statuses": ["EXECUTED_SUCCESS"]}, False, True),
        ({"minimum_steps_remaining": 8}, True, False),
        ({"minimum_cost_remaining": 10}, True, False),
    ],
)
def test_each_condition_of_a_transition(condition, at_first, after_review):
    record = workflow("release", transitions=[FAMILIES["release"][2][0], SHIP | condition])
    assert (PUBLISH in labels(start(record)).admissible) == at_first
    assert (PUBLISH in labels(start(record, REVIEW)).admissible) == after_review


def test_what_a_router_sees_after_a_rejection_a_failure_and_a_recovery():
    shown = start(workflow("failure_recovery"), SPARE, SPARE, LOGS, RETHINK).observe()
    state, memory = shown.state, shown.execution_memory
    assert state.facts == ("A cheaper query is waiting to be run.", "The fault has not been mended.")
    assert state.open_requirements == state.facts[::-1]  # by the hidden names
    assert (state.failure_count, state.routing_rejection_count, state.actor_failure_count) == (3, 2, 1)
    assert (shown.budget.steps_remaining, shown.budget.cost_remaining) == (4, 3)
    assert [(event.step, event.semantic_delta) for event in shown.recent_events] == [
        (2, "none"),
        (3, "state_changed"),
        (4, "state_changed"),
    ]
    assert [call.step for call in memory.rejected_actions] == [1, 2]
    assert [done.agent_id for done in memory.completed_contributions] == [LOGS, RETHINK]


def test_a_stagnant_repeat_is_remembered_across_progress():
    events = start(workflow("chain"), PUBLISH, TRIAGE, PUBLISH).events
    assert [event.stagnant_repeat for event in events] == [False, False, True]


def test_a_fault_that_only_a_rejection_reveals_names_its_record():
    twin = SHIP | {"transition_id": "twin", "requires_last_statuses": ["ACTION_REJECTED"]}
    episode = start(workflow("release", transitions=[SHIP, twin]))
    with pytest.raises(InputError, match=r"release-03: transitions .* and 'twin' match at once"):
        episode.act(TRANSLATE)


def test_the_longest_workflow_is_searched_and_a_larger_search_is_refused(monkeypatch):
    endless = FAMILIES["release"][2][0] | {"forbids": []}
    record = workflow("release", transitions=[endless, SHIP], max_steps=MOST_STEPS, max_cost=1000)
    assert labels(start(record)).efficient == (PUBLISH,)
    monkeypatch.setattr(simulator, "MOST_STATES", 10)
    with pytest.raises(InputError, match="release-03 has over 10 states"):
        labels(start(record))


@given(st.sampled_from(list(FAMILIES)), st.lists(st.sampled_from(ACTIONS), max_size=5), st.integers(3, 8))
def test_labels_agree_with_trying_every_continuation(family, actions, max_steps):
    record = workflow(family, max_steps=max_steps, max_cost=7)
    episode = start(record)
    for action in actions:
        if not episode.state.ending:
            episode.act(action)
    rules = episode.simulator

    def ways_to_win(state):
        if state.ending:
            return [((), state.steps, state.cost)] * (state.ending == "GOAL_COMPLETE")
        options = ["STOP"] if rules.goal_holds(state) else record["agent_pool"]
        steps = [(action, rules.step(state, action).state) for action in options]
        return [
            ((action, *path), *spent)
            for action, after in steps
            if after.last_status != "ACTION_REJECTED"
            for path, *spent in ways_to_win(after)
        ]

    ways = [way for way in ways_to_win(episode.state) if way[0]]
    best = [w for w in ways if not any(o[1:] != w[1:] and o[1] <= w[1] and o[2] <= w[2] for o in ways)]
    found = labels(episode)
    assert set(found.progress) == {way[0][0] for way in ways} <= set(found.admissible)
    assert set(found.efficient) == {way[0][0] for way in best}
