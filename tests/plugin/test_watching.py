"""What the gate saw a worker do decides how it treats the planner's next call."""

from functools import partial

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from handoff_gate import GateState, HandoffGate, WorkerCap, not_run
from handoff_gate_rules.results import ending_of
from handoff_gate_rules.tools import kind_of_tool
from tests.plugin.kit import (
    Office,
    agent,
    answers,
    ask,
    both_ways,
    call,
    delegating_to,
    errors_as_messages,
    forever,
    launch,
    one_node,
    pay,
    run_sync,
    says,
    task,
)

JOB = "Look into the rent of Ann"
WORKERS = {
    "read": [call("search")],
    "wrote": [pay()],
    "changed": [call("update_file")],
    "unseen": [call("bash")],
}
LAUNCH, RETURN, HOLD = "succeeded", "duplicate", "possible_duplicate"


def last_reason(events, scripts, *steps, tools=(), **options):
    office = Office(scripts)
    tools = [office.task, *map(office.tool, tools)]
    run_sync(agent(says(*steps), tools, HandoffGate("task", on_event=events, **options)))
    return [event.reason for event in events if event.kind != "stop"][-1]


@pytest.mark.parametrize(
    ("goal", "reasons"),
    [
        (JOB, {"read": RETURN, "wrote": RETURN, "unseen": RETURN}),
        ("Please look into the rent that Ann has", {"read": HOLD, "wrote": HOLD, "unseen": HOLD}),
        ("Write a short summary", {"read": LAUNCH, "wrote": LAUNCH, "unseen": HOLD}),
        ("Look into the rent of Bob", {"read": LAUNCH, "wrote": LAUNCH, "unseen": LAUNCH}),
        ("Look into the rent", {"read": HOLD, "wrote": LAUNCH, "unseen": HOLD}),
    ],
    ids=["the same", "a likely rewording", "unclear", "another job", "without what was written"],
)
@pytest.mark.parametrize("first", ["read", "wrote", "unseen"])
def test_the_table(events, goal, reasons, first):
    assert last_reason(events, {goal: [], JOB: WORKERS[first]}, task(JOB), task(goal)) == reasons[first]


@pytest.mark.parametrize("other", ["read", "changed", "unseen", "planner reads", "planner changes"])
@pytest.mark.parametrize(("first", "reason"), [("read", LAUNCH), ("wrote", RETURN), ("unseen", HOLD)])
def test_the_same_goal_after_other_work(events, first, reason, other):
    between = {"planner reads": call("get_file"), "planner changes": call("edit_file")}.get(
        other, task("Fix", "coder")
    )
    scripts = {JOB: WORKERS[first], "Fix": WORKERS.get(other)}
    got = last_reason(events, scripts, task(JOB), between, task(JOB), tools=["get_file", "edit_file"])
    assert got == (RETURN if "read" in other else reason)


@pytest.mark.parametrize(("worker", "goes_on"), [("read", True), ("wrote", False), ("unseen", False)])
def test_a_planner_that_loops_on_a_job_that_only_read_gets_longer_to_move_on(events, worker, goes_on):
    office = Office({JOB: WORKERS[worker], "Pay Bob": [pay("bob")]})
    run_sync(agent(says(*[task(JOB)] * 8, task("Pay Bob", "payer")), [office.task], HandoffGate("task")))
    assert ("bob" in office.paid) == goes_on

    run_sync(agent(forever(task(JOB)), [office.task], HandoffGate("task", on_event=events)))
    assert events.reasons == [LAUNCH, *[RETURN] * (9 if goes_on else 3), "too_many_replays"]


@pytest.mark.parametrize(("tester", "launches"), [("read", 2), ("wrote", 1), ("unseen", 1)])
def test_one_node_that_tests_fixes_and_tests(events, tester, launches):
    office = Office({"Run the tests": WORKERS[tester], "Fix bug 7": WORKERS["changed"]})
    gate = HandoffGate("work", on_event=events)
    work = gate.function(lambda goal: office.task.func("clerk", goal), on_block=str)

    def body():
        for goal in ("Run the tests", "Run the tests", "Fix bug 7", "Run the tests", "Run the tests"):
            work(goal)

    run_sync(one_node(body))
    again = {"read": [LAUNCH, RETURN], "wrote": [RETURN, RETURN], "unseen": [HOLD, HOLD]}[tester]
    assert events.reasons == [LAUNCH, RETURN, LAUNCH, *again]
    assert office.launched.count("Run the tests") == launches


def test_a_node_that_resumes_gets_each_result_that_it_had(bank):
    work, seen = HandoffGate("work").function(bank.work, on_block=lambda _: "held"), []

    def body():
        test = partial(work, "Run test 1")
        seen.append([test(), work("Fix test 7"), test(), test(follow_up="It is fixed."), work("Fix test 8")])
        interrupt("Ship it?")

    app = one_node(body)
    run_sync(app)
    run_sync(app, Command(resume="yes"))
    assert seen[0] == ["receipt 1", "receipt 2", "held", "receipt 3", "receipt 4"]
    assert seen[1] == seen[0]
    assert bank.started == 4


def test_a_released_call_that_is_tried_again_after_its_success_runs_once(run, bank):
    @wrap_tool_call
    def twice(request, handler):
        handler(request)
        return handler(request)

    async def atwice(request, handler):
        await handler(request)
        return await handler(request)

    twice.awrap_tool_call = atwice
    planner = says(launch(), launch(), launch(follow_up="She is owed it twice."))
    run(agent(planner, [bank.launch], twice, HandoffGate("launch")))
    assert bank.started == 2


def test_a_function_of_another_gate_is_other_work(bank):
    test, fix = (HandoffGate(name).function(bank.work, on_block=lambda _: "held") for name in ("test", "fix"))
    seen = []
    run_sync(one_node(lambda: seen.extend([test("Run the tests"), fix("Fix it"), test("Run the tests")])))
    assert seen == ["receipt 1", "receipt 2", "held"]


def test_objects_with_no_repr_are_told_apart_although_python_uses_addresses_again():
    class Order:
        def __init__(self, number):
            self.number = number

    gate, shipped = HandoffGate("ship"), []
    ship = gate.function(lambda order: shipped.append(order.number) or order.number)
    run_sync(one_node(lambda: [ship(first := Order(0)), ship(first), *(ship(Order(n)) for n in (1, 2, 3))]))
    assert shipped == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"status": "failed", "messages": [AIMessage("I tried the card.")]}, "failed"),
        ({"ok": True, "messages": ["Error: disk full"]}, LAUNCH),
    ],
)
def test_a_value_with_messages_is_judged_by_its_other_fields(events, value, reason):
    gate = HandoffGate("work", on_event=events)
    with gate.run():
        gate.function(lambda goal: value)(JOB)
    assert events.reasons == [reason]


def test_a_hold_quotes_only_the_last_message_of_a_workers_state():
    office, gate = Office({JOB: [pay(card="4242 4242"), "Paid her."]}), HandoffGate("work")
    work = gate.function(lambda goal: office._worker(goal).invoke(ask(goal)), on_block=str)
    with gate.run():
        work(JOB)
        hold = work(f"Please {JOB}")
    assert "Paid her." in hold
    assert "4242" not in hold


@pytest.mark.parametrize(("between", "runs"), [("changed", 4), ("read", 3)])
def test_a_test_that_keeps_failing_runs_again_after_each_fix(between, runs):
    fixes = [f"Fix bug {number}" for number in range(3)]
    office = Office({JOB: [call("check"), '{"status": "failed"}'], **dict.fromkeys(fixes, WORKERS[between])})
    steps = [step for fix in fixes for step in (task(JOB), task(fix, "coder"))]
    run_sync(agent(says(*steps, task(JOB), task(JOB)), [office.task], HandoffGate("task")))
    assert office.launched.count(JOB) == runs


@pytest.mark.parametrize(("own_tool", "reason"), [("edit_file", HOLD), ("read_file", RETURN)])
def test_a_gated_node_knows_of_the_planners_calls_in_another_node(run, events, own_tool, reason):
    def tester(state):
        return {"messages": [ToolMessage("Red.", tool_call_id=state["messages"][-1].tool_calls[0]["id"])]}

    model = says(launch("Run the tests"), call(own_tool), launch("Run the tests"))
    builder = StateGraph(GateState).add_node(HandoffGate("launch", on_event=events).node(tester))
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node(own_tool, ToolNode([Office({}).tool(own_tool)]))
    builder.add_edge(START, "model").add_edge("launch", "model").add_edge(own_tool, "model")
    builder.add_conditional_edges("model", lambda s: [c["name"] for c in s["messages"][-1].tool_calls])
    run(builder.compile())
    assert events.reasons == [LAUNCH, reason]


def test_a_node_on_a_plain_edge_makes_the_writes_of_each_job_that_a_named_planner_gives_it(run):
    orders = [f"Tell {name} about lunch" for name in ("Ann", "Bob")]
    office = Office({order: [call("post", channel="ops", text=f"{order}.")] for order in orders})
    worker = HandoffGate("teller").node(
        lambda state: {"messages": [AIMessage(office.task.func("clerk", state["messages"][-1].text))]}
    )
    steps = []
    for number, order in enumerate(
        [*orders, "Please tell Bob about lunch", "Round #4, at 10:32: ask Finance"]
    ):
        steps += [(f"boss{number}", lambda _, order=order: {"messages": [AIMessage(order, name="boss")]})]
        steps += [(f"teller{number}", worker)]
    run(StateGraph(GateState).add_sequence(steps).add_edge(START, "boss0").compile())
    assert [args["text"] for _, args in office.made] == [f"{order}." for order in orders]


def test_a_stopped_write_that_makes_another_in_its_own_code_can_be_released():
    bank = Office({})
    wrapper = both_ways(lambda to: bank.tool("pay").invoke({"to": to}), "send_invoice")
    office = Office({JOB: [call("send_invoice", to="ann")]}, [wrapper])
    steps = task(JOB), task(JOB, "other"), task(JOB, "other", follow_up="A second one is due.")
    result = run_sync(agent(says(*steps), [office.task], HandoffGate("task")))
    assert (bank.paid, not_run(result)) == (["ann", "ann"], [])


def test_the_planner_is_told_that_a_stop_has_ended_a_worker_that_runs_its_tools_by_hand(run):
    office = Office({})
    spawn = both_ways(lambda goal: office.tool("pay").invoke({"to": "ann"}), "launch")
    steps = [launch("Pay Ann"), launch("Settle up with Ann")]
    told = sorted(each.text for each in answers(run(agent(says(steps), [spawn], HandoffGate("launch")))))
    assert told[0].startswith("The worker was ended")
    assert "Go on with the rest of your job" not in told[0]
    assert office.paid == ["ann"]


def test_a_test_that_ran_beside_its_fix_runs_again(events):
    scripts = {JOB: WORKERS["read"], "Fix": WORKERS["changed"]}
    assert last_reason(events, scripts, [task("Fix", "coder"), task(JOB)], task(JOB)) == LAUNCH


@pytest.mark.parametrize(("options", "reason"), [({"reads": ["bash"]}, LAUNCH), ({"writes": False}, HOLD)])
def test_reads_and_writes_correct_what_is_watched(events, options, reason):
    scripts = {JOB: [call("bash" if "reads" in options else "search")], "Sum up": []}
    assert last_reason(events, scripts, task(JOB), task("Sum up"), **options) == reason


def test_a_function_that_calls_a_tool_itself_is_unseen(events, bank):
    search = Office({}).tool("search")
    bank.outcomes = [lambda: search.invoke({})]
    run_sync(
        agent(says(launch(JOB), launch("Sum up")), [bank.launch], HandoffGate("launch", on_event=events))
    )
    assert events.reasons == [LAUNCH, HOLD]


@pytest.mark.parametrize(("first", "reason"), [("read", LAUNCH), ("wrote", HOLD), ("unseen", HOLD)])
@pytest.mark.parametrize("options", [{}, {"follow_ups": 0}], ids=str)
def test_a_pending_result_is_never_handed_back(events, first, reason, options):
    scripts = {JOB: [*WORKERS[first], '{"status": "pending"}']}
    assert last_reason(events, scripts, task(JOB), task(JOB), **options) == reason


@pytest.mark.parametrize(
    ("first", "reason"),
    [("read", "failed"), ("wrote", "failed"), ("changed", "may_have_acted"), ("unseen", "may_have_acted")],
)
def test_a_failed_worker_runs_again_unasked_only_if_that_is_safe(events, first, reason):
    assert last_reason(events, {JOB: [*WORKERS[first], "Error: stuck"]}, task(JOB), task(JOB)) == reason


@pytest.mark.parametrize(
    "ending", ['{"status": "partial"}', "Task timed out.", "Error: read timeout", TimeoutError()]
)
def test_an_unseen_worker_that_was_cut_short_may_have_acted(bank, ending):
    bank.outcomes = [ending]
    result = run_sync(
        agent(says(launch(), launch()), [bank.launch], HandoffGate("launch"), errors_as_messages())
    )
    assert (bank.started, "may have acted" in answers(result)[-1].text) == (1, True)


@pytest.mark.parametrize(("first", "reason"), [("read", LAUNCH), ("wrote", HOLD)])
def test_a_follow_up_counts_unasked_only_after_a_hold_and_where_the_jobs_only_read(events, first, reason):
    goals = JOB, f"{JOB} again", f"{JOB} slowly"
    steps = (
        task(JOB),
        task(goals[1], follow_up="a"),
        task(goals[1], follow_up="b"),
        task(goals[2], follow_up="c"),
    )
    assert last_reason(events, dict.fromkeys(goals, WORKERS[first]), *steps) == reason
    assert events.reasons[1] == HOLD


@pytest.mark.parametrize(
    "labelled",
    [
        lambda n: {"label": f"digest-{n}"},
        lambda n: {"title": f"Part {n}"},
        lambda n: {"goal": f"Mail it (attempt {n})"},
    ],
)
@pytest.mark.parametrize("together", [False, True])
def test_a_label_or_a_counter_makes_no_other_job(labelled, together):
    office = Office({})
    calls = [call("spawn", **{"goal": "Mail the weekly digest", **labelled(n)}) for n in (1, 2)]
    result = run_sync(
        agent(says(*[calls] if together else calls), [office.tool("spawn")], HandoffGate("spawn"))
    )
    assert (len(office.made), len(not_run(result))) == (1, 1)


@pytest.mark.parametrize(
    "goals",
    [
        ("git branch -d old", "git branch -D old"),
        ("use if (ok)", "use if (!ok)"),
        ("ls --All", "ls --all"),
        ("(1 + 2) * 3", "1 + (2 * 3)"),
        ("(a or b) and c", "a or (b and c)"),
        ("[[1, 2], [3]]", "[[1], [2, 3]]"),
    ],
)
def test_a_flags_case_and_an_operator_are_part_of_the_goal(events, goals):
    assert last_reason(events, {goal: [] for goal in goals}, *map(task, goals)) == HOLD


def test_a_rewording_is_found_among_hundreds_of_jobs(bank):
    orders = [launch(f"Refund order {number} and tell the customer") for number in range(1000, 1300)]
    result = run_sync(
        agent(
            says(orders, launch("Give the money for order 1007 back")), [bank.launch], HandoffGate("launch")
        )
    )
    assert (len(bank.paid), "Refund order 1007" in answers(result)[-1].text) == (300, True)


@pytest.mark.parametrize("guard", [HandoffGate("launch"), WorkerCap("launch")])
def test_a_guard_does_nothing_in_a_worker_that_lacks_its_tool(run, guard):
    office = Office({})
    worker = create_agent(says(pay(), "Paid."), [office.tool("pay")], middleware=[guard])
    result = run(agent(says(launch()), [delegating_to(worker)], guard))
    assert (answers(result)[0].text, office.paid) == ("Paid.", ["ann"])


KINDS = {
    "read": "get_refund_status a__list searchEmails log_in refund_status email_search write_todos ls",
    "change": "update_customer write_file deleteEvent set_alarm find_and_replace mark_read cancel_order",
    "write": "send_email pay get_or_create_user forward_email book_flight transfer_funds post_status",
    "unknown": "bash execute run_tests git_add sql_query browser_click weather add send_keys user_email",
}


@pytest.mark.parametrize(("kind", "names"), KINDS.items())
def test_a_tools_kind_comes_from_its_name(kind, names):
    assert [name for name in names.split() if kind_of_tool(name) != kind] == []


def test_the_app_decides_before_hints_and_true_hints_before_the_name():
    assert kind_of_tool("pay", {"readOnlyHint": True}) == "read"
    assert kind_of_tool("pay", {"idempotentHint": True}) == "change"
    assert kind_of_tool("get", {"readOnlyHint": False, "idempotentHint": False}) == "read"
    assert kind_of_tool("get", {"readOnlyHint": True}, writes=["get"]) == "write"


ENDINGS = {
    "failed": [
        *[
            "Task failed. Error: dropped",
            "Task failed (capped: turns).",
            "API Error: 401",
            '{"isError": true}',
        ],
        *["Error", "Error 503", "Error code: 429", "Error reading the file: not found", "Error in step 2"],
    ],
    "cut_short": [
        "Task polling timed out after 15 minutes.",
        '{"status": "Timed out"}',
        "Error: ReadTimeout",
    ],
    "pending": [
        *['{"status": "running"}', 'Task Succeeded. Result: {"status": "in progress"}'],
        *["The export is still running.", "It isn't ready yet.", "The build has not yet finished."],
        *["Still running", "Task Succeeded. Result: It's still queued.", "Not done yet."],
        *["The export of report.csv is still running.", "Job v1.2 is not ready yet."],
    ],
    "succeeded": [
        *["Error rate is back to normal.", "Error handling added.", "Error in the parser is fixed."],
        *["Task Succeeded. Result: no error", '{"isError": false}', "The timeout is now 30 s."],
        *[
            "The export is no longer running.",
            "All 40 hosts were patched. " * 10 + "Two are still running 2.1.",
            "3 orders are still pending: 17, 18, 19.",
            "No job is still running.",
            "Nothing is still pending.",
            "Paid Ann. Bob's invoice is still pending.",
            '{"note": "One is still pending", "status": "paid"}',
        ],
    ],
}


@pytest.mark.parametrize(("ending", "texts"), ENDINGS.items())
def test_how_an_answer_ended(ending, texts):
    assert [text for text in texts if ending_of(text) != ending] == []
