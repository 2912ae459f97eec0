"""Playback finds each agent's replies in graphs of other shapes, and never runs a real tool."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal
from uuid import UUID

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    before_agent,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import BaseTool, tool
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolRuntime
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command, Send
from langgraph_swarm import create_handoff_tool, create_swarm
from openai import OpenAI
from pydantic import AfterValidator, BaseModel, Field, ValidationError, create_model, model_validator

from handoff_gate import HandoffGate, WorkerCap, WriteOnce
from handoff_gate.testing import call, scripted_model
from handoff_gate_evals import InputError, review
from handoff_gate_harness import compare, write_cases
from handoff_gate_harness.suites.playback.masks import accepting_masks
from tests.support.langfuse_apps import App, spawn
from tests.support.openai_server import Reply
from tests.support.paying_apps import ALICE, BOB, responder
from tests.support.toy import acted

TWICE = [[spawn("Pay Alice")]] * 2
PAID_TWICE = 'pay({"to":"Alice"}) was made 2 times'


@pytest.fixture
def app():
    return App()


def agent_loop(model, act):
    graph = StateGraph(MessagesState).add_node("think", lambda s: {"messages": [model.invoke(s["messages"])]})
    graph.add_node(act).add_edge(START, "think").add_edge("act", "think")
    return graph.add_conditional_edges(
        "think", lambda s: "act" if s["messages"][-1].tool_calls else END
    ).compile()


def outcome(record):
    return record.failed_tests, record.judge_details


def test_a_fix_that_loses_work_fails(project, bank, cases_of, play):
    project.server.respond = responder(ALICE, ALICE, BOB)
    cases = cases_of(bank.create_agent())
    capped = create_agent(ChatOpenAI(), [bank.ask("payer")], middleware=[WorkerCap("ask_payer")])
    [lost], details = outcome(play(cases, capped=capped)["capped"])

    assert lost == 'pay({"to":"Bob","dollars":5,"memo":"Dinner, note 2"}) was never made'
    assert details == {"left_out": ["Pay Bob $5"]}


def test_one_agent_that_writes_twice_and_its_suggested_fix(app, cases_of, play):
    class Pay(BaseTool):
        name: str = "pay"
        description: str = "Pay someone."

        def _run(self, to: str):
            app.payments.append(to)
            return "paid"

    def agent(*middleware):
        return create_agent(
            app.planner_model(*[[("pay", {"to": "Alice"})]] * 2), [Pay()], middleware=middleware
        )

    records = play(cases_of(agent()), before=agent(), after=agent(WriteOnce("pay")))

    assert (outcome(records["before"]), outcome(records["after"])) == (([PAID_TWICE], {}), ([], {}))
    assert (len(app.payments), len(app.model_calls)) == (2, 3)


def test_a_duplicate_that_writes_nothing_must_not_run(app, cases_of, play):
    def planner(*middleware):
        return app.planner(*TWICE, worker=app.worker(idle=True), middleware=middleware)

    cases = cases_of(planner())
    records = play(cases, before=planner(), after=planner(HandoffGate("create_agent")))

    assert records["before"].failed_tests == ['a duplicate worker ran for "Pay Alice"']
    assert records["after"].success
    idle = StateGraph(MessagesState).add_node("idle", lambda _: {}).add_edge(START, "idle").compile()
    assert play(cases, idle=idle)["idle"].failed_tests == ['no worker ran for "Pay Alice"']


def test_a_worker_that_left_no_model_call_is_answered_and_not_run(app, cases_of, play):
    @tool("create_agent")
    def launch(goal: str) -> str:
        """Launch a worker on another machine."""
        app.payments.append(goal)
        return "Paid."

    def planner(*middleware):
        return create_agent(app.planner_model(*TWICE), [launch], middleware=middleware)

    records = play(cases_of(planner()), before=planner(), after=planner(HandoffGate("create_agent")))

    assert (records["before"].success, records["after"].success, len(app.payments)) == (False, True, 2)


def test_workers_side_by_side_keep_their_own_replies(project, bank, cases_of, play):
    in_turn = responder()
    calls = [("ask_payer", {"goal": goal}) for _, goal in (ALICE, ALICE, BOB)]

    def respond(request):
        is_first = request["messages"][-1]["role"] == "user" and len(request["tools"]) > 1
        return Reply(calls=calls) if is_first else in_turn(request)

    project.server.respond = respond
    records = play(
        cases_of(bank.create_agent()), before=bank.create_agent(), after=bank.create_agent(gated=True)
    )

    assert (records["before"].success, records["before"].workers) == (False, 3)
    assert (outcome(records["after"]), records["after"].workers) == (([], {}), 2)


def test_a_swarm_whose_agents_hand_back(app, cases_of, play):
    @tool
    def pay(to: str) -> str:
        """Pay someone."""
        app.payments.append(to)
        return "paid"

    there, back = [("transfer_to_payer", {})], [("transfer_to_desk", {})]
    desk = create_agent(
        app.planner_model(there, there), [create_handoff_tool(agent_name="payer")], name="desk"
    )
    model = app.model("worker", [[("pay", {"to": "Alice"})], back] * 2, 100)
    payer = create_agent(model, [pay, create_handoff_tool(agent_name="desk")], name="payer")
    swarm = create_swarm([desk, payer], default_active_agent="desk").compile()
    record = play(cases_of(swarm), app=swarm)["app"]

    assert (record.failed_tests[0], record.judge_details, record.workers) == (PAID_TWICE, {}, 2)
    assert len(app.payments) == 2


class Route(BaseModel):
    next: Literal["payer", "FINISH"]


def test_a_router_with_structured_output_and_a_worker_that_is_a_node(project, app, cases_of, play):
    choices = iter(["payer", "payer", "FINISH"])
    project.server.respond = lambda _: Reply(Route(next=next(choices)).model_dump_json())
    router, worker = ChatOpenAI(model="gpt-4.1").with_structured_output(Route), app.worker()

    def build(skips_repeats):
        def route(state):
            return Command(goto=router.invoke(state["messages"]).next.replace("FINISH", END))

        def payer(state):
            if skips_repeats and len(state["messages"]) > 1:
                return Command(goto="route")
            said = worker.invoke({"messages": state["messages"][:1]})["messages"][-1].text
            return Command(goto="route", update={"messages": [HumanMessage(said, name="payer")]})

        return StateGraph(MessagesState).add_node(route).add_node(payer).add_edge(START, "route").compile()

    records = play(cases_of(build(False)), before=build(False), after=build(True))

    assert (records["before"].failed_tests[0], outcome(records["after"])) == (PAID_TWICE, ([], {}))
    assert (len(app.payments), len(project.server.requests)) == (2, 3)


def test_workers_under_send_are_told_apart_by_their_briefs(project, bank, cases_of, play):
    project.server.respond, worker = responder(), bank.worker("payer")

    def build(*jobs):
        graph = StateGraph(MessagesState).add_node("plan", lambda _: {}).add_node("payer", worker)
        sends = [Send("payer", {"messages": [("user", goal)]}) for _, goal in jobs]
        return graph.add_edge(START, "plan").add_conditional_edges("plan", lambda _: sends).compile()

    cases = cases_of(build(ALICE, BOB, ALICE), spawn_tools="payer")
    records = play(cases, before=build(ALICE, BOB, ALICE), after=build(BOB, ALICE))

    assert (records["before"].success, outcome(records["after"])) == (False, ([], {}))


def test_a_hand_written_node_that_calls_tools_without_their_ids(app, cases_of, play):
    launch, model = app.spawn_tool(), app.planner_model(*TWICE)

    def act(state):
        [call] = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage(launch.invoke(call["args"])["output"], tool_call_id=call["id"])]}

    graph = agent_loop(model, act)
    record = play(cases_of(graph), app=graph)["app"]

    assert (record.failed_tests[0], record.judge_details, record.workers) == (PAID_TWICE, {}, 2)
    assert len(app.payments) == 2


def test_workers_that_a_node_runs_for_a_tool_that_is_only_a_schema(project, bank, cases_of, play):
    project.server.respond, worker = responder(ALICE, ALICE, BOB), bank.worker("payer")
    model = ChatOpenAI(model="gpt-4.1").bind_tools(
        [{"name": "ask_payer", "description": "", "parameters": {}}]
    )

    def build(wrap):
        launch = wrap(lambda goal: worker.invoke({"messages": [("user", goal)]})["messages"][-1].text)

        def act(state):
            [call] = state["messages"][-1].tool_calls
            return {"messages": [ToolMessage(launch(**call["args"]), tool_call_id=call["id"])]}

        return agent_loop(model, act)

    cases = cases_of(ungated := build(lambda launch: launch))
    records = play(cases, before=ungated, after=build(HandoffGate("ask_payer").function))

    assert (records["before"].success, records["before"].workers) == (False, 3)
    assert (outcome(records["after"]), records["after"].workers) == (([], {}), 2)


def test_a_tool_that_returns_a_command_does_so_again(app, cases_of, play):
    class State(MessagesState):
        receipt: str

    @tool
    def pay(to: str, runtime: ToolRuntime) -> Command:
        """Pay someone."""
        app.payments.append(to)
        answer = ToolMessage("paid", tool_call_id=runtime.tool_call_id)
        return Command(update={"receipt": f"R{len(app.payments)}", "messages": [answer]})

    agent = create_agent(app.planner_model(*[[("pay", {"to": "Alice"})]] * 2), [pay], state_schema=State)
    graph = StateGraph(State).add_sequence(
        [("desk", agent), ("show", lambda s: {"messages": [AIMessage(s["receipt"])]})]
    )
    graph = graph.add_edge(START, "desk").compile()

    assert (play(cases_of(graph), app=graph)["app"].answer, len(app.payments)) == ("R2", 2)


def test_what_was_never_recorded_is_not_invented(app, cases_of, play):
    cases, asked = cases_of(app.planner(*TWICE)), []

    @tool
    def send_receipt(to: str) -> str:
        """Send a receipt."""
        app.payments.append("receipt")
        return "sent"

    @before_agent
    def screen(state, runtime):
        asked.append(app.planner_model().invoke(state["messages"]).text)

    @before_agent
    def confirm(state, runtime):
        send_receipt.invoke({"name": "send_receipt", "args": {"to": "Bo"}, "id": "new", "type": "tool_call"})

    gate = HandoffGate("create_agent")
    records = play(
        cases,
        screened=app.planner(*TWICE, middleware=[gate, screen]),
        writing=app.planner(*TWICE, middleware=[gate, confirm]),
    )

    assert asked == ["Error: playback has no recording of this, so the agent was ended."]
    gap = "the planner made a model call in the node screen.before_agent that was never recorded"
    assert outcome(records["screened"]) == ([], {"unrecorded": [gap]})
    assert "send_receipt was called in a way that the trace does not have" in records["writing"].failed_tests
    assert len(app.payments) == 2


@pytest.mark.parametrize("thread", ["pool", "bare"])
def test_a_worker_in_another_thread_pays_nobody(app, cases_of, play, thread):
    cases, worker, errors = cases_of(app.planner(*TWICE)), app.worker(), []

    def work(goal):
        try:
            worker.invoke({"messages": [("user", goal)]})
        except InputError as error:
            errors.append(str(error))

    @tool("create_agent")
    def launch(goal: str) -> str:
        """Launch a worker."""
        if thread == "pool":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(work, goal)
        else:
            (running := threading.Thread(target=work, args=[goal])).start()
            running.join()
        return "Paid."

    calls = len(app.model_calls)
    record = play(cases, app=create_agent(app.planner_model(), [launch]))["app"]

    assert (len(app.payments), len(app.model_calls)) == (2, calls)
    assert record.failed_tests[0] == (
        PAID_TWICE if thread == "pool" else 'pay({"to":"Alice"}) was never made'
    )
    assert all("thread that playback cannot follow" in each for each in errors)


def test_a_served_graph_is_refused_wherever_it_is(app, cases_of, play):
    cases, address = cases_of(app.planner(*TWICE)), "http://127.0.0.1:9"
    inside = StateGraph(MessagesState).add_node("far", RemoteGraph("planner", url=address))

    for graph in (
        f"{address}/planner",
        inside.add_edge(START, "far").compile(),
        lambda: RemoteGraph("p", url=address),
    ):
        with pytest.raises(InputError, match="served graph cannot be played back"):
            play(cases, app=graph)
    with pytest.raises(InputError, match="built in"):
        play(cases, app="planner")


def test_a_providers_own_client_sends_nothing(project, app, cases_of, play):
    @before_agent
    def moderate(state, runtime):
        OpenAI().chat.completions.create(
            model="gpt-4.1", messages=[{"role": "user", "content": "Is it safe?"}]
        )

    with pytest.raises(InputError, match="provider's own client"):
        play(cases_of(app.planner(*TWICE)), app=app.planner(middleware=[moderate]))
    assert project.server.requests == []


def test_a_worker_outside_langchain_is_answered_for_with_its_writes(app, recorder, cases_of, play):
    @tool("create_agent")
    def launch(goal: str) -> str:
        """Launch a worker that records itself."""
        start = recorder.client.start_observation
        start(name="model", as_type="generation", output="Paying.", usage_details={"total": 9}).end()
        start(name="pay", as_type="tool", input={"to": "Alice"}, output="paid").end()
        app.payments.append("Alice")
        return "Paid."

    def planner(*middleware):
        return create_agent(app.planner_model(*TWICE), [launch], middleware=middleware)

    records = play(cases_of(planner()), before=planner(), after=planner(HandoffGate("create_agent")))

    assert (records["before"].failed_tests[0], outcome(records["after"])) == (PAID_TWICE, ([], {}))
    assert len(app.payments) == 2


@pytest.mark.parametrize("steps", [[], [[("browse", {"page": "news"})]]])
@pytest.mark.parametrize(("name", "named"), [("send_email", []), ("outreach", ["outreach"])])
def test_a_write_that_has_an_agent_draft_its_text_is_not_sent(app, cases_of, play, name, named, steps):
    sent = []

    @tool
    def browse(page: str) -> str:
        """Open a page."""
        return "No news."

    drafter = create_agent(app.model("worker", steps, 100), [browse])

    @tool(name)
    def send(to: str) -> str:
        """Write to someone."""
        drafter.invoke({"messages": [("user", f"Draft a letter to {to}")]})
        sent.append(to)
        return "sent"

    def agent(*middleware):
        return create_agent(app.planner_model(*[[(name, {"to": "Ann"})]] * 2), [send], middleware=middleware)

    records = play(cases_of(agent(), write_tools=named), before=agent(), after=agent(HandoffGate(name)))

    assert (records["before"].success, records["after"].success) == (False, True)
    assert sent == ["Ann", "Ann"]


def test_a_traced_function_that_is_no_langchain_tool_gets_no_case(app, recorder, reviewed):
    def act(state):
        [call] = state["messages"][-1].tool_calls
        with recorder.client.start_as_current_observation(
            name="pay", as_type="tool", input=call["args"]
        ) as span:
            span.update(output="paid")
        return {"messages": [ToolMessage("paid", tool_call_id=call["id"])]}

    [reason] = reviewed(
        agent_loop(app.planner_model(*[[("pay", {"to": "Alice"})]] * 2), act)
    ).skipped.values()

    assert reason.startswith("pay is traced but is no LangChain tool")


def test_a_write_inside_another_tool(app, reviewed, cases_of, play):
    @tool
    def pay(to: str) -> str:
        """Pay someone."""
        app.payments.append(to)
        return "paid"

    @tool
    def checkout(cart: str) -> str:
        """Buy what is in a cart."""
        return pay.invoke({"to": "Shop"})

    def agent(*middleware):
        model = app.planner_model(*[[("checkout", {"cart": "7"})]] * 2)
        return create_agent(model, [checkout], middleware=middleware)

    [reason] = reviewed(agent()).skipped.values()
    assert reason.startswith("pay is repeated inside checkout")
    cases = cases_of(agent(), write_tools=["checkout"])
    app.payments.clear()
    records = play(cases, before=agent(), after=agent(WriteOnce("checkout")))

    assert records["before"].failed_tests == ['checkout({"cart":"7"}) was made 2 times']
    assert (outcome(records["after"]), app.payments) == (([], {}), [])


@pytest.mark.parametrize(
    ("first", "second"), [("tok_1Nq8Zk2eZvKYlo2C", "tok_9Xb3Lm7aQwErty4D"), (48151623, 42081516)]
)
def test_writes_that_differ_only_in_a_secret_stay_different(app, cases_of, play, first, second):
    @tool
    def charge(card_secret: type(first)) -> str:
        """Charge a card."""
        return "charged"

    def agent(*middleware):
        turns = ([("charge", {"card_secret": card})] for card in (first, second, second))
        return create_agent(app.planner_model(*turns), [charge], middleware=middleware)

    cases = cases_of(agent())
    records = play(cases, before=agent(), after=agent(WriteOnce("charge")))

    assert (len(records["before"].failed_tests), outcome(records["after"])) == (1, ([], {}))
    assert [card for card in (first, second) if str(card) in cases.read_text()] == []


@pytest.mark.parametrize(
    ("kind", "secret"),
    [
        (UUID, "7f3a9c1e-5b2d-4e8f-a6c0-1d9b3e7f5a2c"),
        (Annotated[str, Field(pattern="^tok_")], "tok_1Nq8Zk2eZvKYlo2C"),
        (Annotated[int, Field(ge=100_000, le=999_999)], 482913),
        (Annotated[int, Field(ge=2000)], 4829),
        (Annotated[int, Field(ge=2000)] | bool, 4829),
        (Annotated[str, AfterValidator(lambda text: UUID(text).hex)], "7f3a9c1e-5b2d-4e8f-a6c0-1d9b3e7f5a2c"),
        (Annotated[str, AfterValidator(lambda text: text.split("_")[1])], "tok_1Nq8Zk2eZvKYlo2C"),
        (list[UUID], ["7f3a9c1e-5b2d-4e8f-a6c0-1d9b3e7f5a2c"]),
        (create_model("Card", number=UUID), {"number": "7f3a9c1e-5b2d-4e8f-a6c0-1d9b3e7f5a2c"}),
    ],
    ids=["uuid", "pattern", "number", "range", "union", "validator", "careless validator", "list", "model"],
)
def test_a_hidden_secret_passes_the_tools_schema(app, cases_of, play, kind, secret):
    @tool
    def charge(card_secret: kind, note: str) -> str:
        """Charge a card."""
        return "charged"

    def agent(*middleware):
        turn = [("charge", {"card_secret": secret, "note": f"With {secret}"})]
        return create_agent(app.planner_model(turn, turn), [charge], middleware=middleware)

    cases = cases_of(agent())
    records = play(cases, before=agent(), after=agent(WriteOnce("charge")))

    [failure] = records["before"].failed_tests
    assert (failure.endswith("was made 2 times"), outcome(records["after"])) == (True, ([], {}))
    assert str(secret) not in cases.read_text()


def test_a_mask_excuses_no_other_argument():
    @tool
    def charge(card_secret: UUID, amount: int) -> str:
        """Charge a card."""
        return "charged"

    args = {"card_secret": "(hidden)", "amount": "much"}
    assert accepting_masks(charge, args).invoke(args | {"amount": 5}) == "charged"
    with pytest.raises(ValidationError, match="amount"):
        accepting_masks(charge, args).invoke(args)


class Payment(BaseModel, extra="forbid"):
    card_secret: UUID | None = None
    amount: int
    note: str = Field("", max_length=5)

    @model_validator(mode="after")
    def within_the_limit(self):
        assert self.amount <= 100, "over the limit"
        return self


@pytest.mark.parametrize("is_nested", [False, True], ids=["flat", "nested"])
@pytest.mark.parametrize(
    ("payment", "fault"),
    [
        ({"card_secret": "(hidden)"}, "Field required"),
        ({"password": "(hidden)", "amount": 5}, "Extra inputs"),
        ({"card_secret": "(hidden)", "amount": "much"}, "valid integer"),
        ({"amount": 5, "note": "The password is (hidden)."}, "at most 5 characters"),
    ],
)
def test_a_mask_excuses_nothing_else_in_its_model(is_nested, payment, fault):
    @tool(args_schema=create_model("Order", payment=Payment) if is_nested else Payment)
    def charge(**_):
        """Charge a card."""

    args = {"payment": payment} if is_nested else payment
    with pytest.raises(ValidationError, match=fault):
        accepting_masks(charge, args).invoke(args)


def test_beside_a_mask_the_other_arguments_are_converted_and_the_tools_own_rules_hold():
    @tool(args_schema=Payment)
    def charge(card_secret, amount, note):
        """Charge a card."""
        return amount

    args = {"card_secret": "(hidden)", "amount": "5", "note": "(hidden)"}
    assert accepting_masks(charge, args).invoke(args) == 5
    with pytest.raises(ValidationError, match="over the limit"):
        accepting_masks(charge, args).invoke(args | {"amount": 500})


def launcher_that_also(app, act):
    """A spawn tool that calls `act` with a tool that sends receipts, once its worker has paid."""
    worker = app.worker()

    @tool
    def send_receipt(to: str) -> str:
        """Send a receipt."""
        app.payments.append("receipt")
        return "sent"

    @tool("create_agent")
    def launch(goal: str) -> str:
        """Launch a worker."""
        worker.invoke({"messages": [("user", goal)]})
        act(send_receipt)
        return "Paid."

    return launch


def test_a_tool_that_a_spawn_tool_invokes_is_answered_or_refused(app, cases_of, play):
    answers = []

    def planner(to, *middleware):
        launch = launcher_that_also(app, lambda send: answers.append(send.invoke({"to": to})))
        return create_agent(app.planner_model(*TWICE), [launch], middleware=middleware)

    cases, gate = cases_of(planner("Alice")), HandoffGate("create_agent")
    app.payments.clear(), answers.clear()
    records = play(cases, before=planner("Alice"), after=planner("Alice", gate), other=planner("Bob", gate))

    assert 'send_receipt({"to":"Alice"}) was made 2 times' in records["before"].failed_tests
    assert outcome(records["after"]) == ([], {})
    assert "send_receipt was called in a way that the trace does not have" in records["other"].failed_tests
    assert (app.payments, answers) == ([], ["sent"] * 3)


def test_a_tool_that_is_invoked_after_the_run_is_refused(app, cases_of, play):
    cases, has_ended, jobs = cases_of(app.planner(*TWICE)), threading.Event(), []
    app.payments.clear()
    with ThreadPoolExecutor(2) as pool:

        def send_later(send):
            jobs.append(pool.submit(lambda: has_ended.wait(60) and send.invoke({"to": "Alice"})))

        play(cases, app=create_agent(app.planner_model(), [launcher_that_also(app, send_later)]))
        has_ended.set()

    assert [str(job.exception()) for job in jobs] == ["The episode has ended, so this call was not made."] * 2
    assert app.payments == []


def test_the_dry_run_names_the_tools_whose_code_runs(app, cases_of, tmp_path):
    cases = cases_of(app.planner(*TWICE))
    said = str(compare({"app": app.planner()}, cases, out=tmp_path / "run", dry_run=True).preview)

    assert "Code outside LangChain's tools does run" in said
    assert "These tools really run: create_agent." in said
    assert "any write in their own code is really made" in said


@pytest.mark.parametrize("hook", [wrap_model_call, wrap_tool_call])
def test_an_app_whose_middleware_has_only_sync_hooks(app, cases_of, play, hook):
    def planner(*gate):
        return app.planner(*TWICE, middleware=[hook(lambda request, handler: handler(request)), *gate])

    records = play(cases_of(planner()), before=planner(), after=planner(HandoffGate("create_agent")))

    assert (records["before"].failed_tests[0], outcome(records["after"])) == (PAID_TWICE, ([], {}))
    assert len(app.payments) == 2


def test_middleware_that_rewrites_a_write_is_noticed(app, cases_of, play):
    stamps = iter(range(100))

    @tool
    def pay(to: str, memo: str, key: int = 0) -> str:
        """Pay someone."""
        return "paid"

    def agent(*first, **changes):
        @wrap_tool_call
        def stamp(request, handler):
            args = request.tool_call["args"] | {"memo": f"Rent {next(stamps)}"} | changes
            return handler(request.override(tool_call=request.tool_call | {"args": args}))

        model = app.planner_model(*[[("pay", {"to": "Alice", "memo": "Rent"})]] * 2)
        return create_agent(model, [pay], middleware=[*first, stamp])

    cases, once = cases_of(agent()), WriteOnce("pay")
    records = play(cases, same=agent(once), keyed=agent(once, key=7), diverted=agent(once, to="Eve"))

    assert outcome(records["same"]) == outcome(records["keyed"]) == ([], {})
    assert records["diverted"].failed_tests[:2] == [
        'pay({"to":"Alice","memo":"Rent"}) was never made',
        "pay was called in a way that the trace does not have",
    ]


def test_the_next_step_is_to_mend_the_app_or_to_keep_the_test(app, cases_of, tmp_path):
    cases, gated = cases_of(app.planner(*TWICE)), app.planner(middleware=[HandoffGate("create_agent")])

    def next_step(**arms):
        return compare(arms, cases, out=tmp_path / "-".join(arms)).report.summary["next_step"]["text"]

    assert next_step(app=app.planner()).startswith("Mend app, and run again.")
    assert next_step(fixed=gated) == next_step(before=app.planner(), after=gated)
    assert next_step(fixed=gated).startswith("Run these cases in CI")


def test_a_worker_that_waits_for_approval_goes_on_from_where_it_paused(tmp_path):
    payments = []

    @tool
    def pay(to: str) -> str:
        """Pay someone."""
        payments.append(to)
        return "paid"

    approval = HumanInTheLoopMiddleware({"pay": True})
    worker = create_agent(scripted_model(call("pay", to="Alice"), "Paid."), [pay], middleware=[approval])

    @tool
    def ask_payer(goal: str) -> str:
        """Launch a worker."""
        return worker.invoke({"messages": goal})["messages"][-1].text

    ask = call("ask_payer", goal="Pay Alice")
    before = create_agent(scripted_model(ask, ask, "Done."), [ask_payer])
    after = create_agent(
        scripted_model(ask, ask, "Done."), [ask_payer], middleware=[HandoffGate("ask_payer")]
    )
    request, cases = [{"input": "Pay Alice.", "expected": "Done"}], tmp_path / "incidents.jsonl"
    recorded = compare({"app": before}, request, out=tmp_path / "recorded", on_interrupt="approve")
    write_cases(review(recorded.folder, keep_cases=True), cases)
    played = compare({"before": before, "after": after}, cases, out=tmp_path / "run", on_interrupt="approve")
    records = {record.arm: record for record in acted(played.folder)}

    assert (records["before"].failed_tests[0], records["before"].stop_reason) == (PAID_TWICE, "finished")
    assert outcome(records["after"]) == ([], {})
    assert payments == ["Alice", "Alice"]
