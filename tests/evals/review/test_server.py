"""The client against the loopback server, in both generations."""

import re
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
import yaml
from jsonschema import Draft4Validator

from handoff_gate_evals import InputError, LangfuseError, review
from handoff_gate_evals.traces.langfuse.client import Client
from tests.support.delegations import Job, played
from tests.support.langfuse_rows import another
from tests.support.langfuse_server import PUBLIC_KEY, SECRET_KEY, Fault, LangfuseServer


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the client would have slept."""
    slept = []
    monkeypatch.setitem(Client.__init__.__kwdefaults__, "sleep", slept.append)
    return slept


@pytest.fixture(params=[3, 4])
def server(request, monkeypatch, thrice, pauses):
    with LangfuseServer(request.param, page_size=20) as running:
        running.rows = list(thrice)
        for name, value in running.env.items():
            monkeypatch.setenv(name, value)
        yield running


def ids(result):
    return {trace["id"] for trace in result.summary["traces"]}


def test_each_trace_links_to_itself_on_the_server(server):
    server.rows = [row | {"projectId": "project"} for row in server.rows]
    [trace] = review(traces=[server.rows[0]["traceId"]]).summary["traces"]

    assert trace["url"] == f"{server.env['LANGFUSE_BASE_URL']}/project/project/traces/{trace['id']}"
    assert trace["start_time"][:19] == min(row["startTime"] for row in server.rows)[:19]


def moved(rows, **offset):
    def shift(text):
        return (datetime.fromisoformat(text) + timedelta(**offset)).isoformat()

    return [row | {key: shift(row[key]) for key in ("startTime", "endTime")} for row in rows]


def fail(server, *faults):
    """Plants faults on the first requests that would have succeeded."""
    waiting = iter(faults)
    is_missing = {3: "v2/observations", 4: "/traces"}[server.version]
    server.fault = lambda exchange: None if is_missing in exchange.path else next(waiting, None)


def test_a_server_gives_the_same_review_as_a_file(server, thrice, reviewed):
    server.rows = rows = [row | {"projectId": "project"} for row in thrice]
    assert review(traces=thrice[0]["traceId"]).summary == reviewed(rows).summary
    if server.version == 4:
        assert any(not each.reply["data"] and each.reply["meta"] for each in server.exchanges)


@pytest.mark.parametrize("source", ["server", "file"])
def test_filters_choose_whole_traces(server, thrice, export, source):
    old = moved(another(thrice, sessionId="friday", tags=["prod"]), days=-3)
    server.rows += old
    sources = [export(server.rows)] * (source == "file")
    new_id, old_id = thrice[0]["traceId"], old[0]["traceId"]

    assert ids(review(*sources, session="friday")) == {old_id}
    assert ids(review(*sources, tags=["prod"])) == {old_id, new_id}
    assert ids(review(*sources, tags=["prod", "bills"])) == {new_id}
    assert ids(review(*sources, since="4d", until="1d")) == {old_id}
    assert ids(review(*sources, traces=[old_id, new_id])) == {old_id, new_id}
    middle = sorted(row["startTime"] for row in old)[len(old) // 2]
    assert review(*sources, until=middle).totals["observations"] == len(old)
    with pytest.raises(InputError, match=r"[Nn]o trace"):
        review(*sources, session="sunday")
    with pytest.raises(InputError, match=r"[Nn]o trace .*absent"):
        review(*sources, traces=[new_id, "absent"])


def test_the_default_is_a_day_and_the_limit_is_told(server, thrice):
    server.rows += moved(another(thrice), days=-3) + moved(another(thrice), hours=-1)

    recent = review().summary
    assert recent["totals"]["traces"] == 2
    assert "last 24 hours" in recent["notes"][0]
    newest = review(since="7d", limit=1)
    assert ids(newest) == {thrice[0]["traceId"]}
    assert "--limit 1" in newest.summary["notes"][0]


def test_a_server_that_refuses_a_list_of_ids_is_asked_for_each(server, thrice):
    server.rows += another(thrice)
    server.fault = lambda each: Fault(400) if "any of" in str(each.query) else None

    assert review().totals["workers"] == 6


def test_reads_carry_a_time_bound(server, thrice):
    server.rows += another(thrice)
    review(since="2d")
    review(since="2d", traces=thrice[0]["traceId"])

    lists = [str(each.query) for each in server.exchanges if "/traces/" not in each.path]
    assert [query for query in lists if not re.search("startTime|StartTime|fromTimestamp", query)] == []


@pytest.mark.parametrize("server", [3], indirect=True)
def test_a_v3_server_that_has_the_new_route_without_its_table(server):
    server.fault = lambda each: Fault(500) if "v2/observations" in each.path else None

    assert review().totals["workers"] == 3


def test_a_trace_that_is_too_large_for_the_server_is_named_and_skipped(server, thrice):
    large = another(thrice)
    server.rows += large
    large_id = large[0]["traceId"]
    server.fault = lambda each: Fault(422) if large_id in f"{each.path} {each.query}" else None
    summary = review().summary

    assert (summary["totals"]["workers"], summary["skipped"]) == (3, [large_id])
    assert large_id in summary["notes"][-1]
    with pytest.raises(LangfuseError, match="too large"):
        review(traces=large_id)


def test_scores_go_to_the_environment_of_their_trace(server, thrice, reviewed):
    reviewed([row | {"environment": "staging"} for row in thrice]).push_scores()

    assert {score["environment"] for score in server.scores.values()} == {"staging"}


def test_it_waits_for_a_trace_to_arrive_whole(server, thrice, monkeypatch):
    server.rows = []
    arrivals = iter([thrice[:10], [], thrice[10:], []])
    monkeypatch.setitem(Client.__init__.__kwdefaults__, "sleep", lambda _: server.rows.extend(next(arrivals)))
    result = review(session="monday", wait=60)

    assert (result.totals["observations"], result.summary["notes"]) == (len(thrice), [])


def test_it_says_when_the_wait_ran_out(server, thrice, pauses):
    server.rows = thrice[:10]

    assert "still arriving" in review(session="monday", wait=12).summary["notes"][0]
    assert pauses == [5, 5, 2]


def test_429_obeys_retry_after(server, pauses):
    later = format_datetime(datetime.now(UTC) + timedelta(seconds=100), usegmt=True)
    fail(server, Fault(429, {"Retry-After": 7}), Fault(429, {"Retry-After": later}))

    assert review().totals["workers"] == 3
    assert pauses[0] == 7
    assert 7 < pauses[1] <= 100


def test_500_and_a_dropped_page_are_tried_again(server, thrice, pauses):
    fail(server, Fault(500), None, Fault(drop=True))

    assert review().totals["observations"] == len(thrice)
    assert len(pauses) == 2


@pytest.mark.parametrize(
    ("fault", "said", "retries"),
    [
        (Fault(500), "answered 500", 4),
        (Fault(drop=True), "No answer from", 4),
        (Fault(429, {"Retry-After": 3600}), "answered 429", 0),
        (Fault(404), "check LANGFUSE_BASE_URL", 0),
    ],
)
def test_a_lasting_fault_is_named_without_the_keys(server, pauses, fault, said, retries):
    server.fault = lambda _: fault
    with pytest.raises(LangfuseError, match=said) as raised:
        review()

    assert len(pauses) == retries
    assert SECRET_KEY not in str(raised.value)
    assert PUBLIC_KEY not in str(raised.value)


def test_401_is_not_tried_again(server, monkeypatch):
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", "sk-lf-mistaken")
    with pytest.raises(LangfuseError, match="refused the keys") as raised:
        review()

    assert len(server.exchanges) == 1
    assert "mistaken" not in str(raised.value)


def test_scores_arrive_and_a_second_push_changes_nothing(server):
    first = review().push_scores()
    stored = dict(server.scores)
    values = {score["name"]: score["value"] for score in stored.values()}

    assert first == (len(stored), 0)
    assert (values["handoff_gate.workers"], values["handoff_gate.duplicate_worker_tokens"]) == (3, 4000)
    assert values["handoff_gate.finding"] == "duplicate_worker"
    assert review().push_scores() == (0, len(stored))
    assert server.scores == stored


def test_an_unknown_count_gets_no_score_until_it_is_known(server, thrice):
    server.rows = [row | {"input": None, "output": None} for row in thrice]
    review().push_scores()
    assert "handoff_gate.spawn_attempts" not in {score["name"] for score in server.scores.values()}

    server.rows = thrice
    review().push_scores()
    values = [(score["name"], score["value"]) for score in server.scores.values()]
    assert ("handoff_gate.spawn_attempts", 3) in values
    assert ("handoff_gate.finding", "incomplete_export") not in values


def test_scores_that_never_show_are_an_error(server, pauses):
    server.fault = lambda each: Fault(200) if each.method == "POST" else None
    with pytest.raises(LangfuseError, match="does not show 13 of them after 9 s"):
        review().push_scores(wait=9)

    assert sum(pauses) == 9


def as_json_schema(value):
    """OpenAPI 3.0 says `nullable`, where JSON Schema has a type."""
    if isinstance(value, list):
        return [as_json_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: as_json_schema(item) for key, item in value.items()}
    return {"anyOf": [schema, {"type": "null"}]} if value.get("nullable") is True else schema


@pytest.fixture(scope="module")
def openapi(shared_data):
    text = (shared_data / "langfuse" / "openapi.yml").read_text()
    return as_json_schema(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


@pytest.mark.full
def test_requests_and_replies_follow_the_openapi_file(server, thrice, openapi):
    def validate(instance, part):
        schema = part["content"]["application/json"]["schema"]
        Draft4Validator(schema | {"components": openapi["components"]}).validate(instance)

    server.rows += another(thrice)
    server.score_lists = False  # lists came after this version of the file
    review(session="monday", tags=["prod"], since="1d", until="2100-01-01").push_scores()
    review(traces=thrice[0]["traceId"])

    answered = [each for each in server.exchanges if each.status == 200]
    for each in answered:
        path = "/api/public/traces/{traceId}" if "/traces/" in each.path else each.path
        operation = openapi["paths"][path][each.method.lower()]
        assert set(each.query) <= {parameter["name"] for parameter in operation.get("parameters", ())}
        validate(each.reply, operation["responses"]["200"])
        if each.body:
            validate(each.body, operation["requestBody"])
    assert len({each.path.split("/")[-1] for each in answered}) >= 2
    assert {each.method for each in answered} == {"GET", "POST"}


def test_a_score_quotes_a_goal_without_its_secret(server, reviewed):
    reviewed(played(*[Job("Pay Alice. My password is Gx5Tn8Wq3Kd7.")] * 2)).push_scores()

    sent = str(server.scores)
    assert ("Gx5Tn" in sent, "Pay Alice. My password is (hidden)" in sent) == (False, True)
