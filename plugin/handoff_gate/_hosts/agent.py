"""The host for `create_agent`, and so for deepagents and swarms.

A gated tool's answer stays a plain `ToolMessage`, which other middleware can redact or offload. So the
gate takes each result from the history at the next model call, as the planner is shown it.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Final
from uuid import uuid4

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langgraph.types import Command

from handoff_gate._base.events import emit
from handoff_gate._base.formats import KEY, step_key
from handoff_gate._base.judging import judge
from handoff_gate._base.messages import Messages, exchanges, is_final
from handoff_gate._base.outputs import Output, handoff_in, with_answer, with_update
from handoff_gate._hosts.handoffs import settle_handoffs
from handoff_gate._log import TurnLog, take_result
from handoff_gate._options import Options
from handoff_gate._pipeline.answers import Outcome
from handoff_gate._pipeline.calls import GatedCall, event_of
from handoff_gate._pipeline.last_words import last_message, note_stop, reason_to_stop, with_leftovers
from handoff_gate._pipeline.twins import answer_twins, answers_beside, first_of, settle_twin, wait_as_twin
from handoff_gate._state import as_update, read_record, stamped, stamps
from handoff_gate._turns.finding import current_log
from handoff_gate._turns.invocation import own_graph
from handoff_gate_rules.attempts import Attempt, StopReason

ModelHandler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
ModelOutput = ModelResponse[Any] | ExtendedModelResponse[Any]


class AgentHost:
    name: Final = "agent"

    def gated(self, state: Any) -> Collection[str]:
        return tuple(state.get(KEY, {}).get("gated", ()))

    async def log(self, options: Options, state: Any) -> TurnLog | None:
        return await current_log(options, state, "agent goes on") if KEY in state else None

    async def deliver(self, call: GatedCall, outcome: Outcome, request: ToolCallRequest) -> Output:
        log, attempt, output = call.log, outcome.attempt, outcome.output
        if handoff_in(output):
            answers = answers_beside(call, output, await answer_twins(call, outcome))
            return stamp_handoff(log, with_update(output, {}, answers), call.tool_call)
        is_direct = getattr(request.tool, "return_direct", False)
        if is_last := is_direct and all(each["name"] == attempt.tool for each in call.step.calls):
            log.is_planning = False
        if outcome.reported_as == "twin":  # The next model call, if there is one, replaces it by its id.
            answer = await wait_as_twin(call, attempt) if is_last else None
            output = (answer or output).model_copy(update={"id": str(uuid4())})
        attempt.content = None  # `_read_last_step` takes it from the history, after any redaction.
        return output if call.options.observes else self.deliver_own(log, attempt, output, call.tool_call)

    def deliver_own(self, log: TurnLog, attempt: Attempt, output: Output, call: ToolCall) -> Output:
        """A stamp makes every later checkpoint larger, so an answer gets one only where it is needed."""
        if not (log.needs_records or own_graph()):
            return output
        return with_answer(output, call, lambda answer: stamped(answer, log.record([attempt])))


AGENT = AgentHost()


def stamp_handoff(log: TurnLog, output: Output, call: ToolCall) -> Output:
    """A handoff leaves the agent and its state behind, so the record goes along in the history."""
    log.is_planning = False
    return with_answer(output, call, lambda answer: stamped(answer, log.record(log.attempts())))


async def around_model(options: Options, request: ModelRequest[Any], handler: ModelHandler) -> ModelOutput:
    """The hook on the model. It brings the log up to date, and then calls the model or ends the run."""
    state: Any = request.state
    messages = state["messages"]
    log = await current_log(options, state, "agent goes on")
    log.note_request(messages)
    last_step = await _read_last_step(log, options, messages)
    await settle_handoffs(log, options, messages)
    twins, request = await _answer_waiting_twins(log, options, last_step, request)

    log.is_planning = True
    try:
        if reason := reason_to_stop(log, options):
            response = _stop(log, options, reason, request)
            await note_stop(log, options, reason)
        else:
            response = await handler(request)
    except BaseException:
        log.is_planning = False
        raise
    if response.structured_response is not None or (response.result and is_final(response.result[-1])):
        log.is_planning = False
        result = [_as_last_message(each, log, options) for each in response.result]
        response = replace(response, result=result)
    if twins:
        response = replace(response, result=[*twins, *response.result])
    if read_record(state)[1]:
        return response
    turn = log.turn._replace(gated=options.tools if options.rules else ())
    return ExtendedModelResponse(response, Command(update=as_update(turn.record())))


async def _read_last_step(log: TurnLog, options: Options, messages: Messages) -> list[Attempt]:
    """Gives the last step's attempts, with their results as the history has them after any redaction."""
    place = next((n for n in reversed(range(len(messages))) if messages[n].type == "ai"), None)
    if place is None or step_key(messages[place].id) == log.turn.starts_after:
        return []
    step, attempts, read = messages[place:], [], []
    await log.adopt(stamps(step), step)
    for key, call, answer in exchanges(step):
        if answer is None or call["name"] not in options.tools:
            continue
        attempt = log.last_try(key)
        if attempt is None:  # Other middleware has answered, as when a person declines.
            try:
                attempt = Attempt.of_call(key, call["name"], call["args"], options.job_of(call))
            except Exception:  # `job=` has raised.
                continue
            judge(attempt, answer, call)
            log.add(attempt)
            read.append(attempt)
        elif attempt.content is None:  # Otherwise it is saved already, or has never passed any redaction.
            take_result(attempt, answer)
            read.append(attempt)
        attempts.append(attempt)
    await log.save(*read, also=["content"])
    return attempts


async def _answer_waiting_twins(
    log: TurnLog, options: Options, last_step: Sequence[Attempt], request: ModelRequest[Any]
) -> tuple[list[BaseMessage], ModelRequest[Any]]:
    """Gives the twins' answers for the state, and the request with them in place of their placeholders."""
    state: Any = request.state
    unreported = [twin for twin in log.unsettled("twin") if twin.tool in options.tools]
    # A model call that failed has saved no answers, so the last step's twins are answered again.
    twins = dict.fromkeys([*unreported, *(attempt for attempt in last_step if attempt.is_twin)])
    if not (waiting := [(twin, first_of(twin, log, options)) for twin in twins]):
        return [], request

    def answers_in(messages: Messages) -> dict[str | None, BaseMessage]:
        shown = {key: (call, answer) for key, call, answer in exchanges(messages) if answer}
        answers: dict[str | None, BaseMessage] = {}
        for twin, first in waiting:
            call, placeholder = shown.get(twin.call_key, (ToolCall(name=twin.tool, args={}, id=""), None))
            said = shown[first.call_key][1].content if first and first.call_key in shown else ""
            answer = settle_twin(twin, call, first or twin, said, options)
            if placeholder and isinstance(answer, ToolMessage):
                answer = AGENT.deliver_own(log, twin, answer, call)
                answers[placeholder.id] = answer.model_copy(update={"id": placeholder.id})
        return answers

    # Middleware further out may have redacted the prompt and not the state.
    in_state, in_prompt = answers_in(state["messages"]), answers_in(request.messages)
    call_ids = {key: call["id"] for key, call, _ in exchanges(state["messages"])}
    await log.save(*unreported)
    for twin in unreported:
        await emit(event_of(log, options, twin, twin.reason, call_ids.get(twin.call_key)), options.listeners)
    prompt: Any = [
        in_prompt.get(message.id, message) if message.id else message for message in request.messages
    ]
    return list(in_state.values()), request.override(messages=prompt)


def _stop(
    log: TurnLog, options: Options, reason: StopReason, request: ModelRequest[Any]
) -> ModelResponse[Any]:
    """The last message quotes results as the planner's prompt has them, which may be redacted further."""
    for key, _, answer in exchanges(request.messages):
        if answer and (attempt := log.last_try(key)):
            take_result(attempt, answer)
    planners = (message.name for message in reversed(request.messages) if message.type == "ai")
    return ModelResponse([last_message(log, options, reason, next(planners, None))])


def _as_last_message(message: BaseMessage, log: TurnLog, options: Options) -> BaseMessage:
    if options.observes or not isinstance(message, AIMessage):
        return message
    message = with_leftovers(message, log)
    # The graph around the agent may keep only this message.
    return stamped(message, log.turn.record()) if own_graph() and log.history.attempts else message
