"""What is wrong in one trace. Each kind, and each cause of a hole, is one finding with all of its places."""

from collections.abc import Iterator, Sequence
from shlex import quote
from sys import intern

from msgspec import Struct

from handoff_gate_evals.analysis import Analysis, Node, Spawn, ToolCall
from handoff_gate_evals.analysis.repeats import handed_down
from handoff_gate_evals.display.formats import clip, counted, listed, one_line
from handoff_gate_evals.reviews import advice
from handoff_gate_evals.reviews.counts import Counts
from handoff_gate_evals.reviews.kinds import KINDS
from handoff_gate_evals.reviews.quotes import goal_of, start_of, written
from handoff_gate_evals.traces.json_text import as_text


class Repeat(Struct, gc=False):
    """Two workers or two writes, and why the second is taken for the first again."""

    first_observation: str
    observation: str
    first: str
    again: str
    why: str


class Problem(Struct, gc=False):
    """A finding without its trace. A large review holds too many to keep each as a `Finding`."""

    kind: str
    cause: str
    """Empty but for a telemetry hole."""
    message: str
    fix: str
    observations: tuple[str, ...]
    evidence: tuple[Repeat, ...]


CONVENTIONS = "Langfuse, LangSmith, MLflow, OpenInference, OpenLLMetry or OpenTelemetry's GenAI attributes"
_WHOLE_EXPORT = (
    "Record and export whole traces, with input, output and metadata. From Langfuse, export the "
    "Observations table with every type, or read the server: handoff-gate review --trace ID."
)
_FLUSH = (
    "Export whole traces, once they have ended. If the spans never arrived, flush before the process exits "
    "and raise OTEL_BSP_MAX_QUEUE_SIZE."
)
_DOUBTS = {
    "answers": "the answers suggest that one of the two calls was turned down",
    "changed_since": "the agent may have changed or removed the same thing in between",
    "same_path": "both calls create the same path, so the second may only have replaced the first",
}
_TOLD = ("spawn_attempts", "workers", "gate_returns", "refusals", "duplicate_workers")


def problems(analysis: Analysis, counts: Counts) -> list[Problem]:
    found = [*_of_calls(analysis), *_of_telemetry(analysis, counts), *_of_repeated_calls(analysis)]
    if analysis.spawns:
        found += [*_of_repeated_jobs(analysis), *_of_spawns(analysis, counts)]
    return sorted(found, key=lambda problem: KINDS.index(problem.kind))


def _problem(
    kind: str,
    places: Sequence[Node],
    message: str,
    fix: str,
    *,
    cause: str = "",
    evidence: Sequence[Repeat] = (),
) -> Problem:
    ids = tuple([node.observation.id for node in places])
    return Problem(kind, cause, intern(message), intern(fix), ids, tuple(evidence))


def _of_repeated_jobs(analysis: Analysis) -> Iterator[Problem]:
    if found := [each for each in analysis.spawns if each.is_duplicate]:
        evidence = [_repeat(each.repeats, each) for each in found if each.repeats]
        yield _problem(
            "duplicate_worker",
            [each.node for each in found],
            f"{counted(len(found), 'worker')} ran for a job that had succeeded. {_told(evidence[0])}",
            advice.duplicate_fix(analysis, found),
            evidence=evidence,
        )
    if found := [each for each in analysis.spawns if each.is_possible_duplicate]:
        evidence = [_repeat(each.may_repeat, each) for each in found if each.may_repeat]
        yield _problem(
            "possible_duplicate",
            [each.node for each in found],
            f"{counted(len(found), 'worker')} may have repeated a job. {_told(evidence[0])}",
            "Read the two goals and results. If the workers have side effects, trace their tool calls.",
            evidence=evidence,
        )


def _of_repeated_calls(analysis: Analysis) -> Iterator[Problem]:
    again = [call for call in analysis.calls if call.original]
    if writes := [call for call in again if call.repeats]:
        evidence = [_repeated_call(call.repeats, call) for call in writes if call.repeats]
        shown = evidence[0]
        pair = dict.fromkeys(one_line(text, 100) for text in (shown.first, shown.again))
        yield _problem(
            "repeated_write",
            [call.node for call in writes],
            f"{counted(len(writes), 'write')} ran again: {', then '.join(pair)}.",
            advice.write_fix(analysis, writes),
            evidence=evidence,
        )
    if doubts := [call for call in again if call.may_repeat]:
        evidence = [_repeated_call(call.may_repeat, call) for call in doubts if call.may_repeat]
        yield _problem(
            "possible_repeated_write",
            [call.node for call in doubts],
            f"{counted(len(doubts), 'call')} may have repeated a write. "
            f"{one_line(evidence[0].again, 100)}: {evidence[0].why}.",
            advice.possible_write_fix(doubts),
            evidence=evidence,
        )


def _repeated_call(first: ToolCall, again: ToolCall) -> Repeat:
    if again.kind != "write":
        why = "two workers made this call, and its name does not say whether it acts"
    elif first.fate != "done":
        why = "another worker's call had not ended well, and may have gone through"
    elif again.doubt:
        why = _DOUBTS[again.doubt]
    else:
        why = "the same arguments" if first.key == again.key else "nothing shows that it is another write"
    text = written(again)
    first_text = text if first.key == again.key else written(first)
    return Repeat(first.node.observation.id, again.node.observation.id, first_text, text, why)


def _repeat(first: Spawn, again: Spawn) -> Repeat:
    shared = [call for call in again.writes if call.original]
    if again.evidence == "same_goal":
        why = "the same goal after a result"
    elif again.evidence == "nothing_new":
        why = "no other result or input came in between"
    elif shared:
        doubt = "" if again.evidence else ", which two different jobs might do"
        why = f"both called {one_line(written(shared[0].original or shared[0]), 100)}{doubt}"
    elif not first.succeeded:
        why = "the trace leaves out the first result"
    else:
        why = "no write shows whether it is one job"
    ids = first.node.observation.id, again.node.observation.id
    return Repeat(*ids, _job(first), _job(again), intern(why))


def _job(spawn: Spawn) -> str:
    return intern(goal_of(spawn) or one_line(spawn.worker, 80))


def _told(repeat: Repeat) -> str:
    return f'"{clip(repeat.first, 80)}", then "{clip(repeat.again, 80)}": {repeat.why}.'


def _of_spawns(analysis: Analysis, counts: Counts) -> Iterator[Problem]:
    spawns = analysis.spawns
    if turns := [each.node for each in analysis.generations if each.wasted]:
        yield _problem(
            "wasted_turn",
            turns,
            f"The planner spent {counted(len(turns), 'turn')} asking again for work that was done.",
            "Have workers say plainly what they finished, and tell the planner not to ask for it again.",
        )
    if found := handed_down(spawns):
        yield _problem(
            "brief_handed_down",
            [each.node for each in found],
            f'{counted(len(found), "worker")} got a brief handed down unchanged: "{goal_of(found[0], 80)}".',
            "Take the spawn tool away from the worker, or tell it to do its brief itself.",
        )
    if found := [each for each in spawns if each.lacked_tools]:
        said = start_of(as_text(found[0].call.result), 120) or "no answer was recorded."
        yield _problem(
            "create_agent_tools_unavailable",
            [each.node for each in found],
            f"{counted(len(found), 'spawn attempt')} failed over tool names: {said}",
            "Register the tools that the planner names, or let SoftDrop drop the optional ones.",
        )
    if counts.zero_tool_workers:
        found = [each for each in spawns if each.used_no_tool]
        yield _problem(
            "zero_tool_worker",
            [each.node for each in found],
            f"{counted(len(found), 'worker')} reported success without calling a tool.",
            "If the job needs tools, see that the worker gets them, and give HandoffGate accept=used_tools. "
            "A worker that only writes text needs none.",
        )


def _of_calls(analysis: Analysis) -> Iterator[Problem]:
    calls = analysis.calls
    launches = {each.call for each in (*analysis.spawns, *analysis.paused)}
    if found := [each for each in calls if each.span and each.span.model_calls and each not in launches]:
        name = one_line(found[0].name, 60)
        yield _problem(
            "possible_spawn_tool",
            [each.node for each in found],
            f"The tool {name} called a model, and was not counted as a worker.",
            f"If it is one, add --spawn-tool {quote(name)}.",
        )
    if found := [each for each in calls if each.is_question]:
        yield _problem(
            "clarifying_question",
            [each.node for each in found],
            f"{counted(len(found), 'call')} asked a human, through {one_line(found[0].name, 60)}.",
            f'Where nobody is there to answer, add Unattended("{found[0].name}").',
        )
    if found := [each for each in calls if each.placeholder]:
        yield _problem(
            "pii_poison",
            [each.node for each in found],
            f"{counted(len(found), 'call')} held a redaction placeholder, such as {found[0].placeholder}.",
            "Restore redacted values before tools run. If only the trace is masked, nothing is wrong.",
        )
    if found := [each for each in calls if each.is_unknown_tool]:
        names = listed(sorted({one_line(each.name, 60) for each in found}))
        yield _problem(
            "wrong_method_422",
            [each.node for each in found],
            f"{counted(len(found), 'call')} named a tool that does not exist: {names}.",
            "Show the model the exact names, or have it search for a tool before it calls one.",
        )


def _holes(analysis: Analysis) -> Iterator[Problem]:
    generations = analysis.generations
    if holes := [each.node for each in generations if each.tokens is None]:
        yield _problem(
            "telemetry_hole",
            holes,
            f"No usage for {len(holes):,} of {counted(len(generations), 'model call')}, "
            "so the tokens are too low.",
            "Set stream_usage=True on a model that streams, and keep the usage columns in the export.",
            cause="no_usage",
        )
    if not generations and (
        unread := [n for n in analysis.nodes if "unknown_attribute" in n.observation.metadata]
    ):
        attribute = one_line(str(unread[0].observation.metadata["unknown_attribute"]), 60)
        yield _problem(
            "telemetry_hole",
            unread,
            f"The spans follow a convention that the review does not know, with attributes like {attribute}.",
            f"Exporting them again will not help. Trace the app with {CONVENTIONS}.",
            cause="unknown_convention",
        )
    elif analysis.calls and not generations and not analysis.spawns:
        yield _problem(
            "telemetry_hole",
            [analysis.calls[0].node],
            "Tools ran, but the trace holds no model call, so its tokens are unknown.",
            "Export every type of observation, and record model calls as generations.",
            cause="no_model_calls",
        )
    if unseen := analysis.untraced_workers:
        yield _problem(
            "telemetry_hole",
            [each.node for each in unseen],
            f"{counted(len(unseen), 'worker')} left no model call in the trace, so tokens may be missing.",
            "Pass the tool's RunnableConfig, or its trace context, to the worker: a new thread or process "
            "does not inherit it.",
            cause="untraced_worker",
        )
    if analysis.lost:
        yield _problem(
            "telemetry_hole",
            list(dict.fromkeys(analysis.lost)),
            "Later spans show a model call that the trace does not hold, so spans were lost.",
            _FLUSH,
            cause="lost_spans",
        )
    if analysis.summed:
        yield _problem(
            "telemetry_hole",
            analysis.summed,
            "Only the agent's span has usage, so its model calls and their roles are unknown.",
            "Instrument the model's client as well as the agent.",
            cause="summed_usage",
        )


def _of_telemetry(analysis: Analysis, counts: Counts) -> Iterator[Problem]:
    yield from _holes(analysis)
    if analysis.copies:
        yield _problem(
            "double_counted",
            analysis.copies,
            f"A second instrumentation recorded {counted(counts.double_counted, 'model call')} again. "
            "A dashboard adds both recordings up; this review counts one.",
            "Instrument the framework or the model's client, and not both. Create no CallbackHandler "
            "inside a tool: the worker inherits the planner's.",
        )
    if guesses := [each.node for each in analysis.generations if each.observation.usage_estimated]:
        yield _problem(
            "estimated_usage",
            guesses,
            f"The model gave no usage, and the server guessed {counted(counts.estimated_tokens, 'token')}.",
            "Set stream_usage=True on a model that streams, or pass usage_details to the generation.",
        )
    if orphans := analysis.tree.orphans:
        message = f"The parent of {counted(len(orphans), 'span')} is missing, so any count may be too low."
        yield _problem("orphaned_span", orphans, message, _FLUSH)
    if not set(_TOLD).isdisjoint(counts.partial) and (lack := _lack(analysis)):
        unknown = [name.replace("_", " ") for name in _TOLD if name in counts.partial]
        yield _problem(
            "incomplete_export", [lack[0]], f"Cannot count {listed(unknown, 5)}: {lack[1]}.", _WHOLE_EXPORT
        )


def _lack(analysis: Analysis) -> tuple[Node, str] | None:
    """Says what the trace lacks for a full count, and where. It is None if a telemetry hole says so."""
    if spawn := next((each for each in analysis.spawns if each.outcome == "unknown"), None):
        return spawn.node, "a spawn attempt shows no worker, which does not prove that it was blocked"
    if not analysis.sees_requests:
        return analysis.generations[0].node, "the models' outputs are left out or masked"
    if not analysis.sees_repeats:
        return analysis.spawns[0].node, "the workers' goals or results are left out"
    return None
