import asyncio
import operator
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from langchain.agents import AgentState
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

from handoff_gate import GateError, HandoffGate, Ledger, LedgerError
from handoff_gate._claims.databases import POOL_SIZE, database_at
from handoff_gate._claims.ledger import Scope
from tests.plugin.kit import Model, agent, answers, ask, both_ways, each_turn, launch, says, thread


def rows(url, statement="SELECT * FROM handoff_gate_claims"):
    with database_at(url).transaction() as execute:
        return execute(statement).fetchall()


def test_a_request_sent_again_after_nothing_was_saved_gets_the_first_result(run, build, bank, events, url):
    def send(message_id, thread_id="t"):
        gate = HandoffGate("launch", ledger=url, on_event=events)
        app = build(says([launch(), launch()], launch()), [bank.launch], gate)
        return run(app, ask(id=message_id), thread(thread_id))

    send("m1")
    assert ["receipt 1" in answer.text for answer in answers(send("m1"))] == [True] * 3
    # The two calls of the first message run side by side, so either may be the one that recovers the result.
    assert sorted(events.reasons[3:5]) == ["duplicate", "recovered"]
    assert events.reasons[5:] == ["duplicate"]
    send("m2")
    send("m1", "another thread")
    assert len(bank.paid) == 3


def test_a_recovered_command_updates_the_new_state_once(run, url):
    class State(AgentState):
        spent: Annotated[int, operator.add]

    @tool("launch")
    def worker(goal: str, runtime: ToolRuntime):
        """Pays."""
        return Command(
            update={"spent": 20, "messages": [ToolMessage("paid", tool_call_id=runtime.tool_call_id)]}
        )

    for _ in range(2):
        app = agent(says(launch(), launch()), [worker], HandoffGate("launch", ledger=url), state_schema=State)
        result = run(app, ask(id="m1"))
        assert result["spent"] == 20
    assert answers(result)[0].text.startswith("Not started")


def test_an_output_that_cannot_be_stored_still_closes_the_gate(bank, url):
    @tool("launch", response_format="content_and_artifact")
    def worker(goal: str):
        """Pays."""
        return bank.work(goal), object()

    for _ in range(2):
        app = agent(says(launch()), [worker], HandoffGate("launch", ledger=url), checkpointer=False)
        assert "receipt 1" in answers(app.invoke(ask(id="m1"), thread()))[0].text


def test_a_failure_an_exception_and_a_pause_each_free_the_claim(run, bank, url):
    bank.outcomes = ['{"status": "failed"}', ConnectionError(), lambda: interrupt("ok?")]
    app = agent(says(launch(), launch()), [bank.launch], HandoffGate("launch", ledger=url))
    with pytest.raises(ConnectionError):
        run(app)
    assert "__interrupt__" in run(app, None)
    assert rows(url) == []
    run(app, Command(resume="yes"))
    assert bank.paid == ["pay Alice"]


async def test_a_cancelled_call_leaves_its_claim_unknown(url):
    has_started = asyncio.Event()

    @tool("launch")
    async def worker(goal: str):
        """Hangs."""
        has_started.set()
        await asyncio.Event().wait()

    app = agent(says(launch()), [worker], HandoffGate("launch", ledger=url))
    running = asyncio.create_task(app.ainvoke(ask(), thread()))
    await has_started.wait()
    assert len(rows(url)) == 1
    running.cancel()
    await asyncio.wait([running])
    assert [claim.status for claim in Ledger(url).claims()] == ["unknown"]


def test_of_many_that_claim_a_new_ledger_at_once_one_wins(url):
    start = threading.Barrier(8)

    def claim(owner):
        store = Ledger(url)._store
        start.wait()
        row_id = store.claim(Scope("run", owner), "job", {}, seen=[])
        start.wait()
        if row_id:
            store.close(Scope("run", owner), row_id, None, {})
        return row_id is not None

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(claim, "abcdefgh")) == [False] * 7 + [True]


def test_a_running_worker_renews_its_lease(url):
    def work(goal: str):
        first = rows(url, "SELECT lease_end FROM handoff_gate_claims")
        while rows(url, "SELECT lease_end FROM handoff_gate_claims") <= first:
            time.sleep(0.02)
        return "renewed"

    gate = HandoffGate("launch", ledger=Ledger(url, lease=0.1))
    assert (
        answers(agent(says(launch()), [both_ways(work, "launch")], gate).invoke(ask(), thread()))[0].text
        == "renewed"
    )
    assert not gate._options.ledger._renewals


def test_old_entries_expire_and_are_deleted(bank, url):
    def send(message_id):
        gate = HandoffGate("launch", ledger=Ledger(url, lease=0.1, keep=0.1))
        agent(each_turn(launch()), [bank.launch], gate).invoke(ask(id=message_id), thread())

    send("m1")
    send("m2")
    time.sleep(0.15)
    send("m1")
    assert len(bank.paid) == 3
    assert len(rows(url)) == 1


def test_a_ledger_of_a_newer_version_starts_no_worker(run, bank, url):
    run(agent(says(launch()), [bank.launch], HandoffGate("launch", ledger=url)))
    rows(url, "UPDATE handoff_gate_version SET version = 3 RETURNING version")
    with pytest.raises(LedgerError, match=r"version 3.*Upgrade"):
        run(agent(says(launch()), [bank.launch], HandoffGate("launch", ledger=url)))
    assert bank.started == 1


def test_a_file_that_is_no_ledger_starts_no_worker_and_is_left_alone(run, build, bank, events, tmp_path):
    (path := tmp_path / "notes.txt").write_text("Not a database. " * 20)
    with pytest.raises(LedgerError, match=r"notes\.txt cannot be used"):
        run(
            build(
                says(launch()),
                [bank.launch],
                HandoffGate("launch", ledger=f"sqlite:///{path}", on_event=events),
            )
        )
    assert (bank.started, events.reasons) == (0, ["gate_error"])
    assert path.read_text() == "Not a database. " * 20


def test_a_ledger_lost_after_the_work_does_not_lose_the_result(run, bank, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("handoff_gate._claims.ledger._RETRY_WAITS", (0,))
    path = tmp_path / "ledger.db"
    bank.outcomes = [lambda: path.write_text("Overwritten. " * 20) and "paid"]
    gate = HandoffGate("launch", ledger=f"sqlite:///{path}")
    first, second = answers(run(agent(says(launch(), launch()), [bank.launch], gate)))
    assert (first.text, bank.started) == ("paid", 1)
    assert "paid" in second.text
    assert "could not be closed" in caplog.text


@pytest.mark.full
def test_a_server_that_is_not_there_is_named_without_its_password(bank, tmp_path, monkeypatch):
    monkeypatch.setattr("handoff_gate._claims.databases.TIMEOUT", 2)
    ledger = Ledger(f"postgresql://gate:hunter2@/payments?host={tmp_path}")
    with pytest.raises(LedgerError, match=r"payments cannot be used.*No such file") as caught:
        agent(says(launch()), [bank.launch], HandoffGate("launch", ledger=ledger)).invoke(ask(), thread())
    assert "hunter2" not in f"{caught.value} {ledger!r}"
    assert "\n" not in str(caught.value)


def test_a_ledger_needs_a_thread_before_any_model_call(bank, tmp_path):
    model, gate = says(launch()), HandoffGate("launch", ledger=f"sqlite:///{tmp_path}/ledger.db")
    with pytest.raises(GateError, match="thread_id"):
        agent(model, [bank.launch], gate, checkpointer=False).invoke(ask())
    assert model.prompts == []


def sent(url, *steps, bank, text="Pay Alice.", message_id="m1", namespace="", **options):
    """One request, in a new process that has saved nothing."""
    gate = HandoffGate("launch", ledger=Ledger(url, namespace=namespace), **options)
    return agent(says(*steps), [bank.launch], gate).invoke(ask(text, id=message_id), thread())


def test_a_request_sent_again_in_other_words_is_held_and_its_other_jobs_run(bank, url):
    sent(url, launch(), bank=bank)
    held, *_ = answers(sent(url, launch("send Alice $20"), launch("pay Bob"), launch(), bank=bank))
    assert (held.status, "receipt 1" in held.text) == ("error", True)
    assert bank.paid == ["pay Alice", "pay Bob"]


def test_two_processes_that_word_one_job_differently_run_it_once(bank, url):
    start = threading.Barrier(2)
    bank.outcomes = [lambda: time.sleep(0.2) or "paid"]

    def send(goal):
        model = Model(
            script=lambda messages: "done" if len(messages) > 1 else (start.wait(), launch(goal))[1]
        )
        app = agent(model, [bank.launch], HandoffGate("launch", ledger=url))
        return answers(app.invoke(ask(id="m1"), thread()))[0].status

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(send, ["pay Alice", "send Alice $20"])) == ["error", "success"]
    assert bank.started == 1


@pytest.mark.parametrize("other", [{"text": "Pay her rent."}, {"namespace": "globex"}], ids=str)
def test_requests_that_differ_are_never_joined(bank, url, other):
    sent(url, launch(), bank=bank)
    assert answers(sent(url, launch(), bank=bank, **other))[0].text == "receipt 2"


def test_a_named_turn_is_known_again_whatever_its_message(bank, url):
    for message_id in ("m1", "m2"):
        sent(url, launch(), bank=bank, message_id=message_id, turn=lambda state, config: "order 7")
    assert len(bank.paid) == 1


def test_a_request_with_no_id_of_its_own_warns_once(bank, url, caplog):
    sent(url, launch(), bank=bank)
    assert caplog.records == []
    app = agent(each_turn(launch()), [bank.launch], HandoffGate("launch", ledger=url))
    for _ in range(2):
        app.invoke({"messages": [("user", "Pay Alice.")]}, thread())
    assert ["message id" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(("done", "paid"), [(True, []), (False, ["pay Alice"])])
def test_an_operator_finds_an_unknown_outcome_and_resolves_it(bank, url, done, paid):
    bank.outcomes = [KeyboardInterrupt()]
    with pytest.raises(KeyboardInterrupt):
        sent(url, launch(), bank=bank)
    app = agent(says(launch(), "Unknown.", launch()), [bank.launch], HandoffGate("launch", ledger=url))
    assert "outcome is unknown" in answers(app.invoke(ask(id="m1"), thread()))[-1].text

    ledger = Ledger(url)
    (claim,) = ledger.claims(status="unknown", thread="t")
    assert (claim.turn, claim.tool, claim.goal) == ("m1", "launch", '{"goal": "pay Alice"}')
    assert Ledger(url, namespace="other").claims() == []
    ledger.resolve(claim.id[:8], done=done, result="Paid by hand.")
    assert ("Paid by hand." in answers(app.invoke(ask(id="m1"), thread()))[-1].text) == done
    assert bank.paid == paid
    with pytest.raises(GateError, match="Only an unknown claim"):
        ledger.resolve(claim.id, done=False)


def test_content_that_cannot_be_stored_leaves_no_claim_held(bank, url):
    bank.outcomes = [[{"type": "text", "text": "sent", "wei": 20 * 10**18}]]
    for _ in range(2):
        app = agent(says(launch()), [bank.launch], HandoffGate("launch", ledger=url), checkpointer=False)
        assert "sent" in answers(app.invoke(ask(id="m1"), thread()))[0].text
    assert bank.started == 1


def test_making_a_ledger_touches_no_file(monkeypatch):
    monkeypatch.setattr("os.getcwd", lambda: pytest.fail("That blocks an event loop."))
    assert repr(Ledger("sqlite:///ledger.db")) == "Ledger('ledger.db')"


@pytest.mark.full
def test_many_runs_share_a_few_connections_under_any_isolation_level(bank, new_database):
    import psycopg

    url = new_database()
    with psycopg.connect(url, autocommit=True) as admin:
        name = admin.info.dbname
        admin.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda n: sent(url, launch(), bank=bank, message_id=str(n // 2)), range(48)))
        query = "SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = %s"
        assert 1 <= admin.execute(query, [name]).fetchone()[0] <= POOL_SIZE
    assert len(bank.paid) == 24


@pytest.mark.full
async def test_a_locked_table_fails_the_call_and_a_cancelled_wait_leaves_no_claim(
    bank, new_database, monkeypatch
):
    import psycopg

    url = new_database()
    app = agent(each_turn(launch()), [bank.launch], HandoffGate("launch", ledger=url))
    await app.ainvoke(ask(id="m0"), thread())
    with psycopg.connect(url) as other:
        other.execute("LOCK TABLE handoff_gate_claims IN EXCLUSIVE MODE")
        with monkeypatch.context() as patch, pytest.raises(LedgerError, match="timeout"):  # noqa: PT012
            patch.setattr("handoff_gate._claims.databases.TIMEOUT", 1)
            await app.ainvoke(ask(id="m1"), thread("a"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(app.ainvoke(ask(id="m2"), thread("b")), 1)
    await app.ainvoke(None, thread("b"))
    assert len(bank.paid) == 2
    assert [claim.status for claim in Ledger(url).claims()] == ["done", "done"]
