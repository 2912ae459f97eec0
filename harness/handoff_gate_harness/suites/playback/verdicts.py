"""Whether an app did each write of a recording once, and ran no job twice."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from handoff_gate_evals.analysis import ToolRoles, analyse
from handoff_gate_evals.analysis.endings import write_status
from handoff_gate_evals.analysis.messages import main_text
from handoff_gate_evals.display.formats import without_secrets
from handoff_gate_evals.records.recording import RecordedAgent, RecordedCall, Recording
from handoff_gate_evals.traces.json_text import as_text
from handoff_gate_evals.traces.model import Trace
from handoff_gate_harness.secrets import excerpt
from handoff_gate_harness.suites.playback.script import Script
from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.tools import kind_of_tool
from handoff_gate_rules.writes import draft_of


def faults_in_playback(recording: Recording, script: Script) -> Iterator[str]:
    sent = Counter(call.write for call in script.made)
    made = Counter(call.write for call in script.made if _status(call) == "done")
    for write, calls in _distinct_writes(recording).items():
        # A write that raised or timed out may have been sent, and the gate rightly stops its repeat.
        is_in_doubt = any(call.write == write and _status(call) == "unknown" for call in script.made)
        if made[write] > 1 or not (made[write] or is_in_doubt):
            yield _times(calls[0].name, calls[0].args, made[write])
    for name in script.unrecorded_tools:
        if kind_of_tool(name, reads=recording.read_tools, writes=recording.write_tools) == "write":
            yield f"{name} was called in a way that the trace does not have"

    launches: dict[int | None, list[RecordedAgent]] = defaultdict(list)
    for worker in script.launched:
        launches[worker.job].append(worker)
    jobs = {worker.job: worker for worker in reversed(list(recording.agent.team())) if worker.job is not None}
    for job, first in jobs.items():
        if not launches[job]:
            yield f'no worker ran for "{first.goal}"'
        for worker in launches[job][1:]:
            writes = [call.write for call in worker.all_calls() if call.write is not None]
            if not writes or any(sent[write] > 1 for write in writes):
                yield f'a duplicate worker ran for "{worker.goal}"'


def jobs_left_out(recording: Recording, script: Script) -> list[str]:
    """The goals of other jobs that ran in the trace and not now. A real planner might have asked again."""
    launched = set(map(id, script.launched))
    workers = list(recording.agent.team())[1:]
    # What a repeated job's worker would have launched is no loss.
    accounted = launched | {
        id(each) for worker in workers if worker.job is not None for each in worker.team()
    }
    return [worker.goal for worker in workers if worker.replies and id(worker) not in accounted]


def faults_in_live_run(recording: Recording, trace: Trace) -> Iterator[str]:
    """A real model words its writes anew, so they are matched as the gate matches them: outside free text."""
    spawns, reads, writes = map(
        frozenset, (recording.spawn_tools, recording.read_tools, recording.write_tools)
    )
    analysis = analyse(trace, ToolRoles(spawns=spawns, reads=reads, writes=writes))
    done = [call for call in analysis.calls if call.kind == "write" and call.fate == "done"]
    left = Counter(_outside_text(call.name, call.args) for call in done if not call.repeats)
    for calls in _distinct_writes(recording).values():
        wordings = (_outside_text(call.name, call.args) for call in calls)
        if wording := next((each for each in wordings if left[each]), None):
            left[wording] -= 1
        else:
            yield _times(calls[0].name, calls[0].args, 0)
    for first, count in Counter(call.repeats for call in done).items():
        if first:
            yield _times(first.name, first.args, count + 1)
    for spawn in analysis.spawns:
        if spawn.is_duplicate and not (spawn.writes and all(c.fate == "stopped" for c in spawn.writes)):
            yield f'a duplicate worker ran for "{excerpt(main_text(spawn.goal), 80) or spawn.worker}"'
    if not analysis.generations:
        yield "no model was called"


def _distinct_writes(recording: Recording) -> dict[int, list[RecordedCall]]:
    """The writes that went through in the trace, each with its repeats."""
    writes = defaultdict(list)
    for call in recording.agent.all_calls():
        if call.write is not None and call.answer and _status(call) == "done":
            writes[call.write].append(call)
    return writes


def _status(call: RecordedCall) -> str:
    """A write that a gate stopped in the trace has no answer. Unless it is stopped again, it is sent."""
    if not (answer := call.answer):
        return "done"
    return "unknown" if answer.has_raised else write_status(answer.content, is_error=answer.is_error)


def _outside_text(name: str, args: object) -> str:
    arguments = args if isinstance(args, dict) else {"input": args}
    return draft_of(name, without_secrets(arguments), Attempt(key="", tool=name)).write.outside_text


def _times(name: str, args: object, count: int) -> str:
    shown = as_text(without_secrets(args) if isinstance(args, dict) else args)
    return f"{excerpt(f'{name}({shown})', 120)} was {f'made {count} times' if count else 'never made'}"
