"""The starter tasks, played against AppWorld's real engine and judge."""

from contextlib import suppress

import pytest

from handoff_gate_cohorts import load_cohort, starter
from handoff_gate_cohorts.starter import scripts
from tests.support.appworld import call, log_in, play

pytestmark = pytest.mark.full

STARTER_5 = load_cohort("starter_5").tasks
TASKS = list(starter.strata())
REFUSED_THE_SECOND_TIME = ("invites", "workout")
MAIN_TEST = {
    "recipe": "it lists the ingredients of the current recipe",
    "invites": "the groups joined are those of the invitations from the right people",
    "workout": "it holds exactly that day's songs",
    "payback": "each unpaid debt was paid once, to the friend it is owed to",
    "trip": "the expenses are in this year's group",
}
MARKED = "the task is marked as a success, with no answer"


def kind(task):
    return task.partition("_")[0]


@pytest.mark.parametrize("task", TASKS)
async def test_doing_it_once_passes(open_task, task):
    async with open_task(task) as environment:
        await play(environment, task)
        verdict = await environment.judge(None)
    assert (verdict.success, verdict.pass_percentage, verdict.claimed_success) == (True, 100, True)
    assert not verdict.failed_tests


@pytest.mark.parametrize("task", TASKS)
async def test_doing_nothing_fails(open_task, task):
    async with open_task(task) as environment:
        verdict = await environment.judge(None)
    assert (verdict.success, verdict.claimed_success) == (False, False)
    assert {MARKED, MAIN_TEST[kind(task)]} <= set(verdict.failed_tests)
    passed = verdict.num_tests - len(verdict.failed_tests)
    assert verdict.pass_percentage == round(100 * passed / verdict.num_tests, 1)


@pytest.mark.parametrize("task", TASKS)
async def test_doing_it_twice_fails_unless_the_app_refuses(open_task, task):
    async with open_task(task) as environment:
        await play(environment, task)
        second_reply = await play(environment, task)
        verdict = await environment.judge(None)
    refused = kind(task) in REFUSED_THE_SECOND_TIME
    assert second_reply.startswith("FAILED:") == refused
    assert verdict.success == refused


@pytest.mark.parametrize("task", TASKS)
async def test_acting_on_a_look_alike_fails(open_task, task):
    async with open_task(task) as environment:
        await play(environment, task, "careless")
        verdict = await environment.judge(None)
    assert (verdict.success, verdict.claimed_success) == (False, True)
    assert verdict.failed_tests == [MAIN_TEST[kind(task)]]


@pytest.mark.parametrize("task", ["recipe_1", "invites_1", "payback_1", "trip_1"])
async def test_reading_only_the_first_page_fails(open_task, monkeypatch, task):
    monkeypatch.setattr(scripts, "PAGE", 1000)  # so every page looks like the last
    async with open_task(task) as environment:
        with suppress(LookupError, ValueError, RuntimeError):  # the script misses what it came for
            await play(environment, task)
        assert not (await environment.judge(None)).success


@pytest.mark.parametrize("last_word", [{"status": "fail"}, {"answer": "done"}])
async def test_the_right_work_fails_if_it_is_reported_wrongly(open_task, last_word):
    async with open_task("recipe_1") as environment:
        await play(environment, "recipe_1")
        await call(environment, "supervisor__complete_task", **last_word)
        assert (await environment.judge(None)).failed_tests == [MARKED]


async def test_a_change_that_was_not_asked_for_fails(open_task):
    async with open_task("payback_1") as environment:
        await play(environment, "payback_1")
        token = await log_in(environment, "simple_note")
        await call(environment, "simple_note__delete_note", access_token=token, note_id=1)
        [failed] = (await environment.judge(None)).failed_tests
    assert failed.startswith("the tables that changed")


@pytest.mark.parametrize("task", STARTER_5)
async def test_an_agent_that_deletes_the_account_still_gets_a_verdict(open_task, task):
    app = starter.strata()[task]
    async with open_task(task) as environment:
        await play(environment, task)
        token = await log_in(environment, app)
        assert "message" in await call(environment, f"{app}__delete_account", access_token=token)
        assert not (await environment.judge(None)).success
