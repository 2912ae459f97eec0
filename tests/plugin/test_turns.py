"""A new turn is new input from outside the graph, and nothing else."""

import operator
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import after_model
from langchain_core.messages import HumanMessage, SystemMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from handoff_gate import HandoffGate, WorkerCap
from tests.plugin.kit import (
    Model,
    agent,
    answers,
    ask,
    both_ways,
    call,
    each_turn,
    forever,
    graph,
    launch,
    says,
    thread,
)


def on_each_input():
    return Model(script=lambda messages: "done" if messages[-1].type == "tool" else launch())


@pytest.fixture
def gated(build, bank):
    return lambda **options: build(on_each_input(), [bank.launch], HandoffGate("launch", **options))


def test_an_edited_message_under_its_old_id_is_a_new_turn(run, build, bank, tmp_path):
    gate = HandoffGate("launch", ledger=f"sqlite:///{tmp_path}/ledger.db")
    app = build(says(launch(), "done", launch()), [bank.launch], gate)
    run(app, ask("Pay Alice.", id="m1"))
    run(app, ask("Pay Alice again.", id="m1"))
    assert len(bank.paid) == 2


def test_a_wake_up_that_is_no_human_message_is_a_new_turn(run, gated, bank):
    app = gated()
    for _ in range(3):
        run(app, {"messages": [SystemMessage("The rent is due.")]})
    assert len(bank.paid) == 3


@pytest.mark.parametrize("mark", ["deepagents_notification", "lc_source"])
def test_a_marked_input_is_none(run, gated, bank, mark):
    app = gated()
    run(app)
    run(app, ask("The worker has finished.", additional_kwargs={mark: {"status": "success"}}))
    assert len(bank.paid) == 1


def test_the_app_can_name_the_turn(run, gated, bank):
    app = gated(turn=lambda state, config: config["configurable"]["order"])
    for order in (1, 1, 2):
        run(app, config={"configurable": {"thread_id": "t", "order": order}})
    assert len(bank.paid) == 2


def test_a_companion_before_the_gate_keeps_a_named_turn(run, bank):
    gate = HandoffGate("launch", turn=lambda *_: "order 7")
    app = agent(on_each_input(), [bank.launch], WorkerCap("launch", limit=9), gate)
    run(app)
    run(app)
    assert len(bank.paid) == 1


def loop(planner, between, saver, **options):
    """Enters the planner three times for each input, with `between` before the second and the third."""

    class State(MessagesState):
        entries: Annotated[int, operator.add]

    builder = StateGraph(State).add_node("planner", planner).add_node("count", lambda _: {"entries": 1})
    builder.add_node("between", between).add_edge(START, "planner").add_edge("planner", "count")
    builder.add_conditional_edges("count", lambda state: "between" if state["entries"] % 3 else END)
    return builder.add_edge("between", "planner").compile(saver, **options)


def critic(_):
    return {"messages": [HumanMessage("Check that it was done.")]}


@pytest.mark.parametrize("saver", [lambda: None, InMemorySaver], ids=["no checkpointer", "checkpointer"])
def test_a_critic_in_a_reflection_loop_does_not_open_the_gate(run, bank, saver):
    planner = create_agent(on_each_input(), [bank.launch], middleware=[HandoffGate("launch")])
    app = loop(planner, critic, saver())
    result = run(app)
    assert ["receipt 1" in answer.text for answer in answers(result)] == [True] * 3
    run(app, {"messages": [*result["messages"], HumanMessage("Again.")]})
    assert len(bank.paid) == 2


def test_nor_does_it_across_pauses_and_restarts(run, bank):
    saver = InMemorySaver()

    def restarted():
        planner = create_agent(on_each_input(), [bank.launch], middleware=[HandoffGate("launch")])
        return loop(planner, critic, saver, interrupt_after=["between"])

    for given in (ask(), None, None):
        result = run(restarted(), given)
    assert (len(answers(result)), len(bank.paid)) == (3, 1)
    run(restarted())
    assert len(bank.paid) == 2


def test_nor_when_the_graph_keeps_only_the_planners_last_message(run, bank):
    planner = create_agent(on_each_input(), [bank.launch], middleware=[HandoffGate("launch")])
    run(loop(lambda state: {"messages": planner.invoke(state)["messages"][-1:]}, critic, None))
    assert len(bank.paid) == 1


@pytest.mark.parametrize(("is_passed_on", "payments"), [(True, 3), (False, 1)])
def test_a_persons_answer_to_an_interrupt_is_a_new_turn_only_as_a_human_message(
    run, bank, any_saver, is_passed_on, payments
):
    def between(state):
        answer = interrupt("Anything else?")
        return {"messages": [HumanMessage(answer["text"])]} if is_passed_on else critic(state)

    planner = create_agent(on_each_input(), [bank.launch], middleware=[HandoffGate("launch")])
    app = loop(planner, between, any_saver)
    for given in (ask(), *[Command(resume={"text": "Pay Alice."})] * 2):
        run(app, given)
    assert len(bank.paid) == payments


@pytest.mark.parametrize(
    ("answer", "message", "payments"),
    [
        ({"to": "Alice"}, "Now pay Alice her monthly rent.", 3),
        ("Al", "Check that Alice was paid.", 1),
        ("yes", "Was it paid? Answer yes or no.", 1),
    ],
)
def test_an_answer_that_is_filled_into_a_template_is_a_new_turn(
    run, bank, any_saver, answer, message, payments
):
    def between(_):
        interrupt("Anything else?")
        return ask(message)

    planner = create_agent(on_each_input(), [bank.launch], middleware=[HandoffGate("launch")])
    app = loop(planner, between, any_saver)
    for given in (ask(), *[Command(resume=answer)] * 2):
        run(app, given)
    assert len(bank.paid) == payments


def test_a_note_that_a_graph_writes_before_a_pause_is_no_new_turn(run, bank):
    wait = both_ways(lambda: interrupt("ok?"), "wait")
    model = says(launch(), call("wait"), launch())
    app = graph(model, [bank.launch, wait], HandoffGate("launch"), before=critic)
    run(app)
    run(app, Command(resume="yes"))
    assert len(bank.paid) == 1


def test_nor_is_a_critique_from_middleware_before_a_pause(run, bank):
    @after_model(can_jump_to=["model"])
    def criticise(state, _):
        return {**critic(state), "jump_to": "model"} if state["messages"][-1].text == "draft" else None

    tools = [bank.launch, both_ways(lambda: interrupt("ok?"), "wait")]
    app = agent(says(launch(), "draft", call("wait"), launch()), tools, HandoffGate("launch"), criticise)
    run(app)
    run(app, Command(resume="yes"))
    assert len(bank.paid) == 1


@pytest.mark.parametrize("brief", ["You handle {}.", "You handle a customer."])
def test_planners_under_send_each_have_their_own_run_in_a_ledger(run, bank, url, brief):
    def send():
        gate = HandoffGate("launch", ledger=url)
        planner = create_agent(each_turn(launch(), launch()), [bank.launch], middleware=[gate])

        def each(payload):
            planner.invoke({"messages": [SystemMessage(brief.format(payload["name"])), payload["request"]]})

        def fan_out(state):
            return [Send("each", {"name": name, "request": state["messages"][0]}) for name in "ABC"]

        run(
            StateGraph(MessagesState).add_node(each).add_conditional_edges(START, fan_out).compile(),
            ask(id="m1"),
        )

    send()
    assert len(bank.paid) == 3
    send()
    assert len(bank.paid) == 3


def test_a_run_that_was_stopped_can_go_on_after_a_notice(run, bank):
    app = agent(says(*[launch()] * 4, launch("pay Bob")), [bank.launch], HandoffGate("launch"))
    run(app)
    run(app, ask("Done.", additional_kwargs={"deepagents_notification": {}}), thread())
    assert bank.paid == ["pay Alice", "pay Bob"]


def test_an_edited_message_is_a_new_turn_after_a_run_that_ended_on_its_worker(run, bank):
    worker = bank.launch
    worker.return_direct = True
    app = agent(forever(launch()), [worker], HandoffGate("launch"))
    for text in ("Pay Alice.", "Pay Alice.", "Pay her again."):
        run(app, ask(text, id="m1"))
    assert len(bank.paid) == 2


@pytest.mark.parametrize("names_the_interrupt", [False, True])
def test_a_chat_loop_in_an_entrypoint_has_a_turn_for_each_answer(bank, any_saver, names_the_interrupt):
    planner = create_agent(on_each_input(), [bank.launch], middleware=[HandoffGate("launch")])

    @entrypoint(any_saver)
    def chat(state):
        while True:
            state = planner.invoke(state)
            state["messages"].append(HumanMessage(interrupt("Anything else?")))

    result = chat.invoke(ask(), thread())
    for answer in ("Pay Alice.", "Once more, please.", "Once more, please."):
        [question] = result["__interrupt__"]
        result = chat.invoke(
            Command(resume={question.id: answer} if names_the_interrupt else answer), thread()
        )
    assert len(bank.paid) == 4


def test_a_message_that_comes_with_an_approval_is_a_new_turn(run, bank, any_saver):
    planner = create_agent(on_each_input(), [bank.launch], middleware=[HandoffGate("launch")])
    app = loop(planner, lambda _: interrupt("Go on?") and None, any_saver)
    run(app)
    run(app, Command(resume=True, update=ask("Pay Alice again.")))
    assert len(bank.paid) == 2


def test_a_turn_that_raised_in_a_node_that_joins_two_branches_hands_its_jobs_to_the_next(run, bank):
    def notify(_):
        raise ConnectionError

    planner = create_agent(on_each_input(), [bank.launch], middleware=[HandoffGate("launch")])
    builder = (
        StateGraph(MessagesState).add_node("planner", planner).add_node(notify).add_edge(START, "planner")
    )
    for branch in ("log", "audit"):
        builder.add_node(branch, lambda _: None).add_edge("planner", branch)
    app = builder.add_edge(["log", "audit"], "notify").compile(InMemorySaver())
    for given in ("Pay Alice.", "Continue."):
        with pytest.raises(ConnectionError):
            run(app, given)
    assert len(bank.paid) == 1
