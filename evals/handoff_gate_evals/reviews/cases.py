"""Makes a case of a trace with a duplicate worker or a repeated write, for the harness to play back."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

from handoff_gate_evals.analysis import Analysis, Generation, Node, Spawn, ToolCall, ToolRoles, messages
from handoff_gate_evals.analysis.calls import span_arguments
from handoff_gate_evals.analysis.gate_play import is_outside_langchain
from handoff_gate_evals.analysis.parts import is_masked
from handoff_gate_evals.analysis.spawns import is_spawn_tool
from handoff_gate_evals.analysis.tree import graph_task, node_names
from handoff_gate_evals.analysis.turns import Turns
from handoff_gate_evals.records.recording import (
    COLUMN,
    RecordedAgent,
    RecordedAnswer,
    RecordedCall,
    RecordedReply,
    Recording,
)
from handoff_gate_evals.traces.json_text import decoded
from handoff_gate_rules.tools import kind_of_tool

MOST_NESTED_WORKERS = 12
"""A case is JSON, in which each worker nests several levels deeper than its caller."""


class NoCase(Exception):
    """The trace lacks what a case needs. The message says what, as the end of a sentence about the trace."""


def case_of(analysis: Analysis) -> dict[str, Any]:
    """The columns `input` and `recording`. They may hold secrets, so no text is cut. Raises `NoCase`."""
    inside = _inside_tools(analysis)
    if lack := next(chain(_lacks(analysis), _out_of_reach(analysis, inside)), None):
        raise NoCase(lack)
    recorder = _RecordingBuilder(analysis, inside)
    if not recorder.has_repeat:
        raise NoCase("its duplicate also made a new write, so no fix could pass")
    recording = Recording(
        agent=recorder.agent(None),
        spawn_tools=sorted({spawn.call.name for spawn in analysis.spawns}),
        read_tools=sorted(analysis.tools.reads),
        write_tools=sorted(analysis.tools.writes),
        rewritten_arguments=_rewritten_arguments(analysis.calls),
    )
    return {"input": _input(analysis), COLUMN: recording.stored()}


def _lacks(analysis: Analysis) -> Iterator[str]:
    """What the trace lacks. Only the first is read, so each check may rely on those before it."""
    generations, calls = analysis.generations, analysis.calls
    is_blind = analysis.summed or not analysis.sees_requests or any(each.is_blind for each in generations)
    if is_blind or not generations:
        yield "the models' replies are left out or masked"
    if analysis.lost or analysis.tree.orphans:
        yield "some of its spans are missing"
    start = generations[0].node.index
    if analysis.resumed or any(call.span and call.id and call.position < start for call in calls):
        yield "it goes on from a pause, and its start is in another trace"
    if any(call.generation and (call.args is None or is_masked(call.args)) for call in calls):
        yield "the arguments of its tool calls are left out or masked"
    traced = {call.name for call in calls if call.span}
    for call in (each for each in calls if each.kind != "delegation"):
        was_answered = call.kind in ("write", "change") and call.result is not None and not call.failed
        if call.name not in traced and (was_answered or (call.kind == "unknown" and call.fate != "unsent")):
            yield f"{call.name} left no span, so it may be no LangChain tool, which playback would really run"
        if call.fate != "unsent" and call.generation and call.result is None and not call.is_error:
            yield "the results of its tool calls are left out"
    for spawn in analysis.spawns:
        is_outside_tools = spawn.call.is_handoff or not spawn.call.span
        if spawn.outcome == "worker" and is_outside_tools and not spawn.generations:
            yield "a worker that runs outside any tool left no model call"
        if len(list(_callers(spawn))) > MOST_NESTED_WORKERS:
            yield f"its workers nest deeper than the limit of {MOST_NESTED_WORKERS}"


def _inside_tools(analysis: Analysis) -> dict[Node, ToolCall]:
    """Maps each span under a tool that launches no worker to the outermost such call.

    That call is answered from the recording, so nothing under it happens in playback.
    """
    launches = {spawn.call for spawn in analysis.spawns}
    inside: dict[Node, ToolCall] = {}
    for call in analysis.calls:
        if call.span and call not in launches and call.span not in inside:
            inside.update(dict.fromkeys(analysis.tree.under(call.span)[1:], call))
    return inside


def _out_of_reach(analysis: Analysis, inside: dict[Node, ToolCall]) -> Iterator[str]:
    """The calls that playback could not answer for, or could not show to a gate."""
    names_tasks = any(graph_task(each.observation) for each in analysis.generations)
    for call in analysis.calls:
        if outer := inside.get(call.node):
            if call.repeats and not outer.repeats:
                yield (
                    f"{call.name} is repeated inside {outer.name}, which playback does not run; "
                    f"if {outer.name} is the write, name it in --write-tool"
                )
        elif names_tasks and call.span and call.kind not in ("read", "delegation"):
            # LangGraph marks the span of each LangChain tool with its task, and no span of a plain function.
            is_reached = all(_runs(spawn, analysis.tools) for spawn in _callers(call.worker))
            if is_reached and not graph_task(call.span.observation):
                yield f"{call.name} is traced but is no LangChain tool, so playback would really run it"


def _runs(spawn: Spawn, tools: ToolRoles) -> bool:
    """Whether playback runs the code that launches this worker. Otherwise the recording answers for it."""
    if not spawn.generations or is_outside_langchain(spawn):
        return False
    name = spawn.call.name
    if not spawn.call.span or spawn.call.is_handoff or is_spawn_tool(name, tools.spawns):
        return True
    # A `send_email` whose agent made no write does the sending in its own code.
    is_write = kind_of_tool(name, reads=tools.reads, writes=tools.writes) == "write"
    return not is_write or (bool(spawn.writes) and name not in tools.writes)


def _rewritten_arguments(calls: list[ToolCall]) -> dict[str, list[str]]:
    """Middleware may stamp or convert an argument, so playback cannot expect the model's value for it."""
    names: dict[str, set[str]] = defaultdict(set)
    for call in calls:
        if call.kind == "write" and call.span and isinstance(call.args, dict):
            sent = span_arguments(call.span.observation)
            sent = sent if isinstance(sent, dict) else {}
            names[call.name].update(name for name in call.args if sent.get(name, ...) != call.args[name])
    return {tool: sorted(changed) for tool, changed in names.items() if changed}


def _callers(spawn: Spawn | None) -> Iterator[Spawn]:
    while spawn:
        yield spawn
        spawn = spawn.caller


def _input(analysis: Analysis) -> Any:
    """What the graph was given: the user's turn or turns, with any earlier talk and other fields."""
    turns = Turns(analysis.nodes, analysis.generations, analysis.calls)
    firsts: dict[object, Generation] = {}
    for generation in (each for each in analysis.generations if not each.worker):
        firsts.setdefault(turns.of(ToolCall("", None, None, generation.node, generation)), generation)
    first = next(iter(firsts.values()), analysis.generations[0])
    given = _graph_input(first.node)
    fields = (
        {key: value for key, value in given.items() if key != "messages"} if isinstance(given, dict) else {}
    )
    if fields and "messages" not in given:
        return fields

    talk = _talk(given) or ([("user", given)] if isinstance(given, str) and given.strip() else [])
    prompt = _talk(first.observation.input)
    # A checkpointer keeps the earlier turns, so only the prompt shows them.
    talk = prompt if not talk or (talk[-1] in prompt and len(prompt) > len(talk)) else talk
    later = [messages.latest_request(each.observation.input) for each in list(firsts.values())[1:]]
    if not talk:
        raise NoCase("the user's request is left out")
    said: Any = [{"role": role, "content": text} for role, text in talk]
    if any(later) or len(talk) == 1:
        said = [talk[-1][1], *filter(None, later)]
    return fields | {"messages": said} if fields else said[0] if len(said) == 1 else said


def _graph_input(node: Node) -> Any:
    """An app may wrap its graph in spans of its own, whose input is not the graph's."""
    above = list(node.ancestors())
    roots = [each for each in above if each.observation.metadata.get("is_langchain_root") in (True, "true")]
    given = decoded((roots or above)[-1].observation.input) if above else None
    return None if isinstance(given, dict) and {"args", "kwargs"} & given.keys() else given


def _talk(prompt: Any) -> list[tuple[str, str]]:
    """What the user and the assistant said in words, up to the user's last message."""
    talk = []
    for each in messages.listed(prompt):
        message = {"role": each[0], "content": each[1]} if isinstance(each, list) and len(each) == 2 else each
        if isinstance(message, dict) and not messages.requests(message):
            talk.append((messages.role(message), messages.said(message)))
    talk = [(role, text) for role, text in talk if role in ("user", "assistant") and text]
    while talk and talk[-1][0] != "user":
        talk.pop()
    return talk


class _RecordingBuilder:
    """Sorts a trace's model calls and tool calls under the launches that they belong to."""

    def __init__(self, analysis: Analysis, inside: dict[Node, ToolCall]) -> None:
        self._tools = analysis.tools
        self._spawns = {spawn.call: spawn for spawn in analysis.spawns}
        self._ids = Counter[str]()
        self._steps: dict[Spawn | None, list[Generation | ToolCall]] = defaultdict(list)
        for generation in analysis.generations:
            if generation.observation.level != "ERROR" and generation.node not in inside:
                self._steps[generation.worker].append(generation)
        for call in dict.fromkeys([*analysis.calls, *self._spawns]):
            if not call.generation and call.node not in inside:
                self._steps[self._spawns[call].caller if call in self._spawns else call.worker].append(call)

        firsts: dict[ToolCall, int] = {}
        self._writes = {
            call: firsts.setdefault(_first_write(call), len(firsts))
            for call in analysis.calls
            if call.kind == "write" and call.fate != "unsent" and call.node not in inside
        }
        self._jobs: dict[Spawn, int] = {}
        for spawn in analysis.spawns:
            if spawn.repeats and not any(call.fate == "done" and not call.original for call in spawn.writes):
                self._jobs[spawn] = self._jobs.setdefault(spawn.repeats, len(self._jobs))
        self.has_repeat = bool(self._jobs) or any(call.repeats for call in analysis.calls)

    def agent(self, spawn: Spawn | None) -> RecordedAgent:
        agent = RecordedAgent()
        if spawn:
            agent.goal = messages.main_text(spawn.goal).strip() or spawn.worker
            agent.job = self._jobs.get(spawn)
            if spawn.generations and not (spawn.call.span and _runs_in_its_tool(spawn)):
                agent.brief = messages.opening(spawn.generations[0].observation.input)
                agent.node = _node_of(spawn)
        for step in sorted(self._steps[spawn], key=lambda each: each.node.index):
            if isinstance(step, Generation):
                agent.replies.append(self._reply(step))
            elif step.span:
                agent.calls.append(self._call(step, step.name, step.args))
            elif self._spawns[step].generations:
                (agent.replies[-1] if agent.replies else agent).starts.append(self.agent(self._spawns[step]))
        return agent

    def _reply(self, generation: Generation) -> RecordedReply:
        seen, tokens = generation.observation, generation.tokens
        asked = zip(generation.calls, messages.requests(seen.output), strict=True)
        return RecordedReply(
            text=messages.said(seen.output),
            calls=[self._call(call, *(request.sent_as or (call.name, call.args))) for call, request in asked],
            nodes=node_names(graph_task(seen) or ""),
            input_tokens=tokens.total - (tokens.output or 0) if tokens else None,
            output_tokens=(tokens.output or 0) if tokens else None,
        )

    def _call(self, call: ToolCall, name: str, args: Any) -> RecordedCall:
        identity = call.id or "call"
        self._ids[identity] += 1  # Some models use one id again and again.
        recorded = RecordedCall(
            id=identity + (f"_{self._ids[identity]}" if self._ids[identity] > 1 else ""),
            name=name,
            args={} if args is None else args,
            write=self._writes.get(call),
        )
        output = decoded(call.span.observation.output) if call.span else None
        command = output if isinstance(output, dict) and {"goto", "update"} <= output.keys() else None
        if spawn := self._spawns.get(call):
            recorded.worker = self.agent(spawn)
            recorded.runs = _runs(spawn, self._tools)
        else:  # Only a jump in the graph shows that a `transfer_to_` tool moves no money.
            recorded.runs = call.kind == "delegation" and bool(command and command["goto"])
        has_answered = call.fate != "stopped" and (call.span or call.fate != "unsent")
        if has_answered and not recorded.runs:
            recorded.answer = RecordedAnswer(
                content=call.result,
                is_error=call.is_error,
                has_raised=call.has_raised,
                command=command and _without_messages(command),
            )
        return recorded


def _first_write(call: ToolCall) -> ToolCall:
    while call.original and not call.doubt:
        call = call.original
    return call


def _runs_in_its_tool(spawn: Spawn) -> bool:
    """A worker that a tool runs in another thread lands beside the tool's span, in the same task."""
    root, span = spawn.roots[0], spawn.call.span
    return not spawn.call.is_handoff and bool(span and (span in spawn.roots or root.parent is span.parent))


def _node_of(spawn: Spawn) -> str | None:
    """The graph node that is this worker. It is None if the node also does other work."""
    seen = spawn.roots[0].observation
    if spawn.call.generation and not spawn.call.span and not spawn.call.is_handoff:
        return None
    return (node_names(graph_task(seen) or "") or [seen.name])[-1]


def _without_messages(command: dict[str, Any]) -> dict[str, Any]:
    update = command["update"] if isinstance(command["update"], dict) else {}
    state = {key: value for key, value in update.items() if not key.endswith("messages")}
    return {"goto": command["goto"], "graph": command.get("graph"), "update": state}
