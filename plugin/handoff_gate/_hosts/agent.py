"""The host for `create_agent`, and so for deepagents and swarms.

A gated tool's answer stays a plain `ToolMessage`, which other middleware can redact or offload. Its entry
is saved as a stamp on it. The next model call (planner_turn.py) moves the entry into the record.
"""

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig

from handoff_gate._attempt import Attempt, Options, Outcome, memory_key
from handoff_gate._hosts.compat import saver_of
from handoff_gate._hosts.history import stamped, with_texts
from handoff_gate._hosts.outputs import Output, answer_in, handoff_in, messages_in, with_answer, with_update
from handoff_gate._hosts.state import part_of
from handoff_gate._hosts.turns import agent_run, is_nested
from handoff_gate._mode import Mode
from handoff_gate._record import KEY, Record
from handoff_gate._spawn import Plan, answer_twins, awaited_twin


class AgentHost:
    def gated(self, state: Any) -> Sequence[str]:
        return tuple(state.get(KEY, {}).get("gated", ()))

    async def record(self, options: Options, state: Any, config: RunnableConfig, mode: Mode) -> Record | None:
        return agent_record(options, state, config) if KEY in state else None

    async def save(self, attempt: Attempt, plan: Plan, outcome: Outcome) -> Output:
        if outcome.entry.reason == "twin" and attempt.ends_the_run:  # No model call will answer it.
            outcome = await awaited_twin(attempt, plan) or outcome
        record, output = attempt.record, outcome.output
        entries = [*outcome.learned, outcome.entry]
        with attempt.options.memory.using(memory_key(record.id)) as memory:
            memory.unsaved.update({entry.key: entry._replace(content=None) for entry in entries})
        if handoff_in(output):
            return await _leaving(attempt, plan, outcome)
        if attempt.options.observes or _needs_no_stamp(attempt, outcome):
            return output
        if outcome.entry.reason == "twin":  # The next model call replaces this answer, by its id.
            output = output.model_copy(update={"id": str(uuid4())})
        learned = [entry.without_arguments() for entry in outcome.learned]
        stamp = part_of(record, [*learned, outcome.entry.without_texts()], outcome.writes)
        return with_answer(output, attempt.call, lambda answer: stamped(answer, stamp))


AGENT = AgentHost()


def agent_record(options: Options, state: Any, config: RunnableConfig) -> Record:
    """Goals and results come from memory where it has them, which is quicker than reading the history."""
    record = agent_run(state, config, options.turn)
    with options.memory.using(memory_key(record.id)) as memory:
        attempts = {
            key: entry if entry.goal else memory.shown.get(key, entry)
            for key, entry in record.attempts.items()
        }
    record = record._replace(attempts=attempts)
    is_whole = all(e.goal and (e.content is not None or not e.succeeded) for e in attempts.values())
    return record if is_whole else with_texts(record, state["messages"])


def keeps_its_state(config: RunnableConfig) -> bool:
    """Whether the record outlives this `invoke`. If it does not, only stamps carry it on."""
    return saver_of(config) is not None and not is_nested()


def _needs_no_stamp(attempt: Attempt, outcome: Outcome) -> bool:
    """A stamp makes every later checkpoint larger, and a plain success can be read from the history."""
    entry = outcome.entry
    has_more_to_tell = entry.is_follow_up or entry.habit or entry.origin or outcome.writes
    is_plain = entry.reason == "succeeded" and not has_more_to_tell
    # An answer with no text would be read as a failure, though the result is in the state.
    is_plain = is_plain and bool(answer_in(outcome.output, attempt.call).content)
    return is_plain and keeps_its_state(attempt.config)


async def _leaving(attempt: Attempt, plan: Plan, outcome: Outcome) -> Output:
    """A handoff leaves the agent and its state behind, so the whole record goes along in the history."""
    twins = await answer_twins(attempt, plan, outcome)
    entries = [*attempt.record.attempts.values(), outcome.entry, *(entry for entry, _ in twins)]
    stamp = attempt.record._replace(attempts={entry.key: entry.without_texts() for entry in entries})
    output = with_answer(outcome.output, attempt.call, lambda answer: stamped(answer, stamp))
    takes_the_calls = any(message.id == attempt.step for message in messages_in(output))
    return with_update(output, {}, [answer for _, answer in twins] if takes_the_calls else [])


def leaving_ungated(output: Output, call: ToolCall, state: Any, config: RunnableConfig) -> Output:
    """Stamps a handoff that no guard watches, for the same reason."""
    record = agent_run(state, config, None)
    return with_answer(output, call, lambda m: m if KEY in m.response_metadata else stamped(m, record))
