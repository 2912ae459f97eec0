"""With no --jobs, a run takes what the server and the machine give, and stays within its budgets."""

import asyncio
import heapq
import itertools
import random
import threading
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate_cohorts import load_cohort
from handoff_gate_harness import Task, run
from handoff_gate_harness.episodes.agents import DoNothing, Episode
from handoff_gate_harness.event_loop import DaemonThreads
from handoff_gate_harness.models import throttle
from handoff_gate_harness.runs import runner, schedule
from handoff_gate_harness.suites.appworld import AppWorldSuite
from tests.benchmarks.harness_server import LookupServer
from tests.support.openai_server import OpenAIServer, Reply
from tests.support.toy import SIMPLE, Bank, Payments, acted

TWINS = '[arms.a]\ngraph = "single"\n[arms.b]\ngraph = "single"\n'


@pytest.fixture
def play(tmp_path, monkeypatch):
    def play(server, text, tasks, suite="tests.benchmarks.harness_work:suite", option="tasks", **options):
        cohort = tmp_path / "c.toml"
        cohort.write_text(
            f'suite = "{suite}"\nsuite_options.{option} = {tasks}\nmodel = "openai:gpt-4.1"\n{text}'
        )
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return run(cohort, out=tmp_path / "run", **options)

    return play


@pytest.mark.full
def test_a_server_that_takes_few_at_once_loses_no_episode_and_waiting_is_free(play):
    # An episode's two calls take 0.2 seconds. In the queue for the two slots, the last waits ten times that.
    limits = "[retry]\nattempts = 2\nfirst_wait = 0.1\n[budget]\nseconds = 1.5\n"
    with LookupServer(turns=1, seconds=0.1, capacity=2) as server:
        result = play(server, SIMPLE + limits, 30)
    assert [record.stop_reason for record in acted(result.folder)] == ["finished"] * 30
    assert server.statuses.count(200) == 60
    assert 0 < server.statuses.count(429) < 80


def test_no_episode_starts_once_the_runs_time_is_spent_and_a_resume_plays_the_rest(play, monkeypatch):
    # Each request takes one second of the run.
    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: len(server.requests)))
    with OpenAIServer(lambda _: Reply("done")) as server:
        result = play(server, f"{SIMPLE}[budget]\nrun_seconds = 3\n", 10, jobs=1)
        assert "run_seconds = 3" in result.unfinished
        assert (len(acted(result.folder)), len(server.requests)) == (3, 3)
        assert play(server, f"{SIMPLE}[budget]\nrun_seconds = 1000\n", 10).unfinished is None
    assert (len(acted(result.folder)), len(server.requests)) == (10, 10)


class Watched(Payments):
    open_now, most_of_one_task, most = Counter(), 0, 0

    @asynccontextmanager
    async def open(self, task):
        Watched.open_now[task.id] += 1
        Watched.most_of_one_task = max(Watched.most_of_one_task, *Watched.open_now.values())
        Watched.most = max(Watched.most, Watched.open_now.total())
        await asyncio.sleep(0.01)
        yield Bank(self, task)
        Watched.open_now[task.id] -= 1


def test_tasks_overlap_but_never_two_episodes_of_one_task_and_the_run_says_so(play, capsys):
    with OpenAIServer(lambda request: Reply("No.")) as server:
        play(server, TWINS, 6, f"{__name__}:Watched", "count", repeats=2, progress=True)
    assert (Watched.most, Watched.most_of_one_task) == (6, 1)
    assert capsys.readouterr().err.count("name a `reset`") == 1


@pytest.mark.parametrize(
    ("budget", "episodes"), [("run_tokens = 5000", 5000 / 550), ("run_cost = 0.02", 0.02 / 0.0014)]
)
@pytest.mark.full
def test_a_parallel_run_passes_its_budget_by_less_than_one_episode(play, budget, episodes):
    with LookupServer(turns=4, seconds=0.02) as server:
        result = play(server, f"{SIMPLE}[budget]\n{budget}\n", 60)
    assert budget in result.unfinished
    assert episodes <= len(server.statuses) / 5 < episodes + 1


@pytest.mark.full
def test_episodes_that_turn_out_dear_are_stopped_at_the_budget_and_resumed_for_free(play):
    def respond(request):
        task, turns = request["messages"][1]["content"], len(request["messages"]) // 2 - 1
        return Reply("done") if task == "Task 0" or turns == 20 else Reply(calls=[("lookup", {"key": "k"})])

    with OpenAIServer(respond) as server:
        play(server, f"{SIMPLE}[budget]\nrun_tokens = 5000\n", 12)
        assert 5000 <= server.tokens_sent <= 5000 + 21 * 130
        result = play(server, f"{SIMPLE}[budget]\nrun_tokens = 1000000\n", 12)
    assert [record.success for record in acted(result.folder)] == [True] * 12
    assert len(server.requests) == 1 + 11 * 21


@pytest.mark.parametrize(("free_megabytes", "room"), [(100, 1), (1500, 5), (10**6, 16)])
def test_appworlds_servers_stay_within_the_machine(monkeypatch, free_megabytes, room):
    monkeypatch.setattr(schedule, "_free_bytes", lambda: free_megabytes * 2**20)
    monkeypatch.setattr(schedule.os, "cpu_count", lambda: 2)
    assert schedule.machine_room(load_cohort("plan_fit_5"), AppWorldSuite()) == room


def limit_after(slots, seconds_for_a_call):
    """Simulates a server that works on `slots` calls and queues the rest, as busy as the limit allows."""
    now, free_at, answers = 0, [0] * slots, []
    model = throttle.Throttle()
    result = SimpleNamespace(generations=[SimpleNamespace(message=None)])
    for _ in range(2000):
        while model._under_way < int(model.limit):
            done = max(now, heapq.heappop(free_at)) + seconds_for_a_call()
            heapq.heappush(free_at, done)
            model._under_way += 1
            heapq.heappush(answers, (done, now, model._under_way))
        now, sent_at, load = heapq.heappop(answers)
        model._note_answer(result, load, now - sent_at)
        model._release_slot()
    return model.limit


def test_the_limit_falls_for_a_server_that_queues_and_not_for_one_that_is_only_erratic():
    luck = random.Random(0)
    assert 4 <= limit_after(4, lambda: luck.uniform(4, 6)) <= 16
    assert limit_after(1000, lambda: luck.lognormvariate(1, 0.7)) >= 50


def test_the_limit_grows_with_a_round_of_answers_that_arrive_together():
    model, result = throttle.Throttle(10), SimpleNamespace(generations=[SimpleNamespace(message=None)])
    model._under_way = 10
    for load in range(1, 11):
        model._note_answer(result, load, 1)
        model._release_slot()
    assert model.limit == throttle.GROWTH * 10


def test_jobs_never_queue_for_a_thread_and_the_threads_end_with_their_pool():
    together = threading.Barrier(50, timeout=30)
    with DaemonThreads() as pool:
        for _ in range(3):
            jobs = [pool.submit(lambda: (together.wait(), threading.current_thread())) for _ in range(50)]
            threads = {job.result()[1] for job in jobs}
    for thread in threads:
        thread.join(30)
    assert (len(threads), any(thread.is_alive() for thread in threads)) == (50, False)


@given(st.lists(st.none() | st.integers(0, 3), max_size=30), st.randoms(use_true_random=False))
def test_a_schedule_plays_everything_once_and_one_of_a_group_at_a_time(groups, luck):
    episodes = [Episode(Task("t"), "a", place, DoNothing()) for place in range(len(groups))]
    plan, playing, ended = schedule.Schedule(episodes, lambda episode: groups[episode.repeat]), [], []
    while playing := [*playing, *itertools.islice(iter(plan.take, None), luck.randint(1, 4))]:
        busy = [groups[each.repeat] for each in playing if groups[each.repeat] is not None]
        assert len(busy) == len(set(busy))
        ended.append(playing.pop(luck.randrange(len(playing))))
        plan.finish(ended[-1])
    assert sorted(each.repeat for each in ended) == list(range(len(groups)))
