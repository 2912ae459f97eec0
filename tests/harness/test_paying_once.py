"""Dry runs, runs that grow, replay and shared replies, counted at the model's server."""

import json
import random
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from handoff_gate_evals import InputError
from handoff_gate_evals.records.run_folder import read_manifest, read_records, replies_path
from handoff_gate_harness import run
from tests.support.command import COMMAND, handoff_gate, heed_ctrl_c
from tests.support.openai_server import Fault
from tests.support.provider_server import MODELS, Answer, ProviderServer
from tests.support.toy import IMPORTABLE, SIMPLE, acted, cohort_file

TWINS = '[arms.a]\ngraph = "single"\n[arms.b]\ngraph = "single"\n'
APP = """
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

class Sum(BaseModel):
    total: int

single = create_agent(ChatOpenAI(model="gpt-4.1"))
warm = create_agent(ChatOpenAI(model="gpt-4.1", temperature=1))
typed = create_agent(ChatOpenAI(model="gpt-4.1"), response_format=Sum)
"""


def pays(request):
    task = request.messages[1].text.split()[-1]
    return Answer("Paid.") if request.turns else Answer(calls=[("pay", {"to": task})])


@pytest.fixture
def server(monkeypatch):
    with ProviderServer(pays).reached_by(monkeypatch) as server:
        yield server


@pytest.fixture
def start(tmp_path, server):
    """Starts the toy cohort, and gives the result with the number of calls that it paid for."""

    def start(text=TWINS, count=5, out="run", model="openai:gpt-4.1", padding=0, **options):
        before = len(server.requests)
        cohort = cohort_file(tmp_path, text, count=count, padding=padding)
        return run(cohort, model=model, out=tmp_path / out, **options), len(server.requests) - before

    return start


def outcomes(folder):
    return [(r.arm, r.task, r.repeat, r.success, r.tokens, r.stop_reason) for r in read_records(folder)]


@pytest.mark.full
def test_a_dry_run_calls_no_model_and_writes_nothing(tmp_path, server):
    cohort = cohort_file(tmp_path, f"{TWINS}[budget]\ncost = 0.25\n", count=24)
    said = handoff_gate("run", cohort, "--model", "openai:gpt-4.1", "--dry-run", cwd=tmp_path, env=IMPORTABLE)
    assert (said.returncode, server.requests, list(tmp_path.iterdir())) == (0, [], [cohort])
    for figure in ("72 episodes on 24 tasks", "$12.00", "25 points"):
        assert figure in " ".join(said.stdout.split())


@pytest.mark.parametrize(
    ("model", "budget", "most"),
    [
        ("openai:gpt-4.1", "tokens = 1000", 10 * 1000 * 8 / 1e6),
        ("openai:gpt-4.1", "cost = 1\nrun_cost = 3", 3),
        ("openai:gpt-4.1", "model_calls = 2", 10 * 2 * (1_047_576 * 2 + 32_768 * 8) / 1e6),
        ("openai:my-own", "tokens = 1000", None),
        ("scripted", "", 0),
    ],
)
def test_the_most_that_a_run_can_cost_follows_from_its_tightest_budget(start, model, budget, most):
    result, _ = start(f"{TWINS}[budget]\n{budget}\n", model=model, dry_run=True)
    assert result.preview.max_cost == (most and pytest.approx(most))
    assert result.preview.smallest_difference is None  # Five tasks can name no winner.


def test_a_dry_run_finds_a_factory_that_cannot_build_its_graph(start):
    with pytest.raises(InputError, match="compiled graph"):
        start('[arms.a]\ngraph = "tests.harness.test_own_agents:uncompiled"\n', dry_run=True)


@pytest.mark.full
def test_a_run_grows_and_each_episode_is_paid_for_once(start):
    first, calls = start(limit=3, arms=["b"])
    assert (calls, first.report.summary["arms"]["b"]["episodes"]) == (3 * 2, 3)
    stored = {path: path.read_bytes() for path in first.folder.glob("episodes/*")}
    assert start(dry_run=True)[0].preview.episodes_by_arm == {"a": 5, "b": 2, "do_nothing": 2}
    assert start(tasks=["t4"])[1] == 2 * 2
    assert start()[1] == 5 * 2
    assert start(repeats=2)[1] == 10 * 2
    assert start(f"{TWINS}{SIMPLE}")[1] == 5 * 2
    last, calls = start(limit=1, arms=["b"])

    manifest = read_manifest(last.folder)
    assert (calls, manifest.planned_episodes, len(read_records(last.folder))) == (0, 30, 30)
    assert (manifest.baseline, manifest.arms) == ("a", ["a", "b", "simple", "do_nothing"])
    assert all(path.read_bytes() == data for path, data in stored.items())


def test_an_arm_that_was_left_out_once_still_may_not_change(start):
    start(count=1)
    start(SIMPLE, count=1)
    with pytest.raises(InputError, match=r"arms.a.graph was 'single'.*--replay"):
        start(TWINS.replace("single", "planner", 1), count=1)


def test_prices_that_come_later_are_worked_out_from_the_stored_tokens(start, server):
    result, _ = start(SIMPLE, model="openai:my-own")
    assert ({record.cost for record in acted(result.folder)}, read_manifest(result.folder).prices) == (
        {None},
        {},
    )
    for price in (3, 5):
        _, calls = start(
            f"{SIMPLE}[prices]\nmy-own = {{ input = {price}, output = 10 }}\n", model="openai:my-own"
        )
        by_hand = sum(price * bill.input + 10 * bill.output for bill in server.bills) / 1e6
        assert (calls, sum(record.cost for record in acted(result.folder))) == (0, pytest.approx(by_hand))
        assert json.loads((result.folder / "spending.json").read_text())["cost"] == pytest.approx(by_hand)
    assert read_manifest(result.folder).prices["openai:my-own"]["source"] == "cohort file"


def test_a_listed_price_is_stored_with_its_source_and_date(start):
    price = read_manifest(start(count=1)[0].folder).prices["openai:gpt-4.1"]
    assert (price["input"], price["source"].split()[0], price["date"]) == (
        2,
        "genai-prices",
        time.strftime("%F"),
    )


def test_a_version_1_run_grows_and_takes_prices(tmp_path):
    stored = Path(__file__).parents[1] / "stored"
    folder = shutil.copytree(stored / "run_v1", tmp_path / "run")
    cohort = tmp_path / "cohort_v1.toml"
    cohort.write_text((stored / cohort.name).read_text() + "\n[prices.scripted]\ninput = 1e6\noutput = 1e6\n")
    records = acted(run(cohort, out=folder, repeats=2).folder)
    assert [record.cost for record in records] == [record.tokens for record in records]
    assert len(records) == 4


@pytest.mark.parametrize("api", MODELS)
def test_a_replay_pays_only_from_where_the_requests_differ(start, server, tmp_path, api):
    first, _ = start(model=MODELS[api], count=2)
    again, calls = start(model=MODELS[api], count=2, out="again", replay=first.folder)
    assert (calls, outcomes(again.folder)) == (0, outcomes(first.folder))
    for before, now in zip(acted(first.folder), acted(again.folder), strict=True):
        assert (now.cost, now.paid_cost, now.paid_tokens, now.reused_replies) == (before.cost, 0, 0, 2)
        assert (now.seconds, before.seconds > 0) == (None, True)

    # A longer tool result changes each second request, in which the server checks the reused first reply.
    _, calls = start(model=MODELS[api], count=2, out="third", replay=again.folder, padding=5)
    assert (calls, server.refusals) == (4, [])


@pytest.fixture
def own_app(tmp_path, server):
    (tmp_path / "app.py").write_text(APP)
    server.respond = lambda request: Answer('{"total": 4}')

    def start(expected, graphs, out, **options):
        (tmp_path / "cases.csv").write_text(f"ID;Input;Expected\nsum;2 + 2?;{expected}\n")
        arms = "".join(f'arms.{name}.graph = "./app.py:{graph}"\n' for name, graph in graphs.items())
        (tmp_path / "c.toml").write_text(f'suite = "cases.csv"\n{arms}')
        return acted(run(tmp_path / "c.toml", out=tmp_path / out, **options).folder)

    return start


@pytest.mark.parametrize("graph", ["single", "typed"])
def test_a_changed_expected_answer_costs_no_call_and_gives_new_verdicts(own_app, server, tmp_path, graph):
    [wrong] = own_app(5, {"a": graph}, "first")
    with pytest.raises(InputError, match="--replay"):
        own_app(4, {"a": graph}, "first")
    [right] = own_app(4, {"a": graph}, "second", replay=tmp_path / "first")
    assert (wrong.success, right.success, len(server.requests)) == (False, True, 1)


def test_models_that_differ_in_a_setting_share_nothing(own_app, server):
    own_app(4, {"a": "single", "b": "single", "c": "warm"}, "run", share_replies=True)
    assert sorted(request.body.get("temperature", 0) for request in server.requests) == [0, 1]


def test_a_reply_that_holds_a_key_is_not_stored_and_is_asked_for_again(start, server):
    key = server.env["OPENAI_API_KEY"]
    server.respond = lambda request: Answer(f"The key is {key}.") if request.turns else pays(request)
    first, _ = start(SIMPLE, count=1)
    assert key not in replies_path(first.folder, "simple", "t0", 0).read_text()
    assert start(SIMPLE, count=1, out="again", replay=first.folder)[1] == 1


def test_a_run_without_replies_is_not_replayed_at_full_price(start):
    with pytest.raises(InputError, match="no model replies"):
        start(replay=Path(__file__).parents[1] / "stored/run_v1")


@pytest.mark.full
def test_stored_replies_grow_in_step_with_the_episode(start, server):
    sizes = []
    for turns in (8, 80):
        server.respond = lambda r, turns=turns: Answer(calls=[("pay", {"to": "a"})] * (r.turns < turns))
        result, _ = start(SIMPLE, count=1, out=str(turns))
        sizes.append(replies_path(result.folder, "simple", "t0", 0).stat().st_size)
    assert sizes[1] <= 10 * sizes[0]


def test_arms_share_within_a_repeat_and_never_across_repeats(start):
    result, calls = start(count=2, repeats=3, share_replies=True)
    records = acted(result.folder)
    assert calls == 2 * 3 * 2
    assert sum(record.tokens for record in records) == 2 * sum(record.paid_tokens for record in records)
    assert sum(record.seconds is None for record in records) == 6
    arms = [result.report.summary["arms"][arm] for arm in "ab"]
    assert [arm["reused_replies"] for arm in arms] == [6, 6]
    assert [2 * arm["paid_cost"] for arm in arms] == pytest.approx([6 * arm["mean_cost"] for arm in arms])
    assert "a paid for" in (result.report.write_html(page := result.folder / "r.html") or page).read_text()


def test_a_second_sending_in_one_episode_gets_a_reply_of_its_own(start, server):
    def respond(request):
        if "create_agent" not in request.tools:
            return Answer(f"Worker reply {len(server.requests)}.")
        launch = ("create_agent", {"goal": "Look.", "context": "Here.", "tool_names": ["pay"]})
        results = "".join(message.text for message in request.messages if message.type == "tool")
        return Answer(calls=[launch]) if request.turns < 2 else Answer(results)

    server.respond = respond
    result, calls = start(TWINS.replace("single", "planner"), count=1, share_replies=True)
    a, b = acted(result.folder)
    assert (calls, a.answer) == (5, b.answer)
    assert "reply 2." in a.answer
    assert "reply 4." in a.answer


@pytest.mark.full
def test_sharing_leaves_the_success_rate_of_a_random_model_unbiased(start, server):
    """A worker succeeds with chance 0.4. One arm launches one, and the other tries again after a failure."""
    luck = random.Random(0)

    def respond(request):
        if "create_agent" not in request.tools:
            if request.turns:
                return Answer("Paid.")
            return pays(request) if luck.random() < 0.4 else Answer("FAILED: no.")
        tries = 2 if "read_notes" in request.tools else 1
        if request.turns == tries or "success" in request.messages[-1].text[:30]:
            return Answer("Done.")
        return Answer(calls=[("create_agent", {"goal": "Pay.", "tool_names": ["pay"]})])

    server.respond = respond
    arms = '[arms.once]\ngraph = "planner"\n[arms.twice]\ngraph = "planner"\nfixes = ["note_tools"]\n'
    result, _ = start(arms, count=1, repeats=200, share_replies=True)
    passed = {
        arm: {r.repeat for r in acted(result.folder) if r.arm == arm and r.success}
        for arm in ("once", "twice")
    }
    assert passed["once"] <= passed["twice"]  # They had the same first worker.
    assert len(passed["once"]) / 200 == pytest.approx(0.4, abs=0.09)  # That is 2.6 standard errors.
    assert len(passed["twice"]) / 200 == pytest.approx(1 - 0.6**2, abs=0.09)


@pytest.mark.full
def test_an_ablation_of_starter_5_pays_for_at_most_two_calls_in_five(tmp_path):
    shared = run("starter_5", ablate=True, out=tmp_path / "shared").folder
    alone = run("starter_5", ablate=True, share_replies=False, out=tmp_path / "alone").folder
    assert outcomes(shared) == outcomes(alone)
    calls, reused = (
        sum(getattr(r, name) for r in acted(shared)) for name in ("iterations", "reused_replies")
    )
    print(f"paid for {calls - reused} of {calls}")
    assert calls - reused <= 0.4 * calls
    assert not any(record.reused_replies for record in acted(alone))


def test_replies_that_were_paid_for_before_the_credit_ran_out_are_not_paid_for_again(start, server):
    broke = Fault(429, '{"error": {"type": "insufficient_quota"}}')
    server.respond = lambda request: broke if request.turns else pays(request)
    with pytest.raises(InputError, match="no credit"):
        start(SIMPLE)
    server.respond = pays
    result, calls = start(SIMPLE)
    paid = sum(map(sum, server.bills))
    assert (calls, len(server.bills)) == (5, 10)
    assert sum(record.paid_tokens for record in acted(result.folder)) == paid
    assert json.loads((result.folder / "spending.json").read_text())["tokens"] == paid


@pytest.mark.full
def test_replies_that_were_paid_for_before_ctrl_c_are_not_paid_for_again(tmp_path, server, monkeypatch):
    (hold := tmp_path / "hold").mkdir()
    cohort = cohort_file(tmp_path, top='tasks = ["t2"]\nmodel = "openai:gpt-4.1"', hold=hold)
    monkeypatch.setenv("PYTHONPATH", IMPORTABLE["PYTHONPATH"])
    with ExitStack() as stack:
        command = [COMMAND, "run", cohort, "--out", tmp_path / "run"]
        child = stack.enter_context(subprocess.Popen(command, preexec_fn=heed_ctrl_c))
        stack.callback(child.send_signal, signal.SIGINT)
        while child.poll() is None and not any(hold.iterdir()):
            time.sleep(0.05)
    shutil.rmtree(hold)
    [record] = acted(run(cohort, out=tmp_path / "run").folder)
    assert (child.returncode, record.success, len(server.requests)) == (130, True, 2)


@pytest.mark.full
def test_replies_are_stored_and_shared_on_a_cluster(start, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", IMPORTABLE["PYTHONPATH"])
    result, calls = start(count=2, share_replies=True, scheduler="local", jobs=1)
    assert (calls, [record.success for record in acted(result.folder)]) == (4, [True] * 4)
