import asyncio

from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

from handoff_gate import GateEvent, HandoffGate, WorkerCap
from tests.plugin.kit import agent, ask, delegating_to, forever, launch, says, thread

CALLS = [{**launch(), "id": "first"}, {**launch(), "id": "twin"}]


def descendants(span):
    for child in span.child_runs:
        yield child
        yield from descendants(child)


def test_events_reach_the_custom_stream(build, bank):
    async def stream(app):
        return [event async for event in app.astream(ask(), thread(), stream_mode="custom")]

    def app():
        return build(says(CALLS), [bank.launch], HandoffGate("launch"))

    expected = [
        GateEvent(kind="launch", reason="succeeded", tool="launch", tool_call_id="first"),
        GateEvent(kind="return", reason="duplicate", tool="launch", tool_call_id="twin"),
    ]
    assert list(app().stream(ask(), thread(), stream_mode="custom")) == expected
    assert asyncio.run(stream(app())) == expected


def test_each_attempt_is_one_span_and_a_return_holds_no_work(run, build):
    collector = RunCollectorCallbackHandler()
    worker = delegating_to(agent(forever("Paid."), [], checkpointer=False))
    app = build(says(CALLS), [worker], WorkerCap("launch"), HandoffGate("launch"))
    run(app, config=thread(callbacks=[collector]))

    spans = list(descendants(collector.traced_runs[0]))
    launched, returned = (span for span in spans if span.name.startswith("handoff_gate."))
    assert (launched.name, returned.name) == ("handoff_gate.launch", "handoff_gate.return")
    fields = {"kind": "return", "reason": "duplicate", "tool": "launch", "tool_call_id": "twin"}
    assert returned.outputs == {**fields, "job": None, "dropped": []}
    assert returned.metadata.items() >= returned.outputs.items()
    assert (returned.run_type, returned.child_runs) == ("chain", [])
    assert sum(span.run_type == "tool" for span in spans) == 1
