"""One trace as a timeline of its planner, workers and gate returns, with the transcript below."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, TypeVar

from markupsafe import Markup

from handoff_gate_evals.analysis import Analysis, Generation, Node, Spawn, ToolCall, messages
from handoff_gate_evals.analysis.actions import call_key
from handoff_gate_evals.display.formats import clip, counted, one_line, without_secrets
from handoff_gate_evals.display.outcomes import outcome_of
from handoff_gate_evals.display.page import render
from handoff_gate_evals.secrets.hiding import hider_for
from handoff_gate_evals.traces.json_text import as_text

MAX_STEPS = 300
"""Model calls and tool calls shown for one trace. With more, those that show a fault come first."""
MAX_LANES = 24
MAX_TEXT = 1200
_SEARCHED_CHARS = 4 * MAX_TEXT
"""Secrets are hidden in more text than is shown, since part of one would not be recognised."""
_STOPPED, _NO_DIFFERENCE = "It stopped here.", "Both made the same writes, and gave the same answer."
_Act = tuple[int, bytes | str | None]
"""The place of a write or an answer in its transcript, and what it was."""
Item = TypeVar("Item")
Marks = Mapping[str, Sequence[str]]
"""For each observation, the findings that it is evidence of. A link to a finding highlights those steps."""


@dataclass(frozen=True)
class TimelineBar:
    """One bar of the timeline. `left` and `width` are percentages of the trace's length."""

    kind: str
    left: float
    width: float
    title: str


@dataclass(frozen=True)
class TimelineLane:
    """One agent's row of the timeline, with a mark for each thing that it did."""

    name: str
    summary: str
    tone: str = ""
    marks: list[TimelineBar] = field(default_factory=list)


@dataclass(frozen=True)
class TranscriptLine:
    """A line of the transcript. `details` are shown, by name, when it is unfolded."""

    who: str
    text: str
    depth: int = 0
    badge: str = ""
    tone: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    preview: str = ""
    action: bytes | None = None
    """For a tool call, its tool and its whole arguments."""
    is_write: bool = False
    first_against: tuple[int, ...] = ()
    """The other transcripts from which this one first differs here."""
    is_remark: bool = False
    """Whether it is shown only beside one of those."""
    observations: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    gravity: int = 0
    """When a transcript is trimmed, the steps with the highest are kept."""

    @property
    def said(self) -> bytes | str:
        return self.action or self.text


def timeline(analysis: Analysis, marks: Marks | None = None) -> Markup:
    """A fragment for a page whose style includes `timeline.css`."""
    return _drawn(analysis, [_marked(step, marks or {}) for step in _steps(analysis)])


def side_by_side(analyses: Mapping[int, Analysis], marks: Mapping[int, Marks]) -> dict[int, Markup]:
    """The timelines of one task under several arms, by each arm's number.

    Each says, for every other, where the two first differ. Only writes and the last answer count, since
    agents search and read in their own ways without changing the result.
    """
    steps = {side: [_marked(step, marks[side]) for step in _steps(each)] for side, each in analyses.items()}
    acts = {
        side: [(place, step.said) for place, step in enumerate(own) if step.is_write or place == len(own) - 1]
        for side, own in steps.items()
    }
    for side, own in steps.items():
        own += [
            TranscriptLine("", remark, tone="muted", is_remark=True) for remark in (_STOPPED, _NO_DIFFERENCE)
        ]
        for other in sorted(steps.keys() - {side}):
            place = _first_difference(acts[side], acts[other])
            own[place] = replace(own[place], first_against=(*own[place].first_against, other), gravity=9)
    return {
        side: _drawn(analyses[side], [step for step in own if step.first_against or not step.is_remark])
        for side, own in steps.items()
    }


def _first_difference(ours: Sequence[_Act], theirs: Sequence[_Act]) -> int:
    """The place of our step. The last two places of a transcript hold the remarks for when there is none."""
    for (place, said), (_, other) in zip_longest(ours, theirs, fillvalue=(-2, None)):
        if said != other:
            return place
    return -1


def _steps(analysis: Analysis) -> list[TranscriptLine]:
    return list(_Transcript(analysis, _worker_names(analysis.spawns)).steps())


def _marked(step: TranscriptLine, marks: Marks) -> TranscriptLine:
    names = tuple(dict.fromkeys(name for each in step.observations for name in marks.get(each, ())))
    return replace(step, marks=names, gravity=step.gravity + 1) if names else step


def _drawn(analysis: Analysis, steps: list[TranscriptLine]) -> Markup:
    if not analysis.generations and not analysis.calls:
        return Markup('<p class="note">No model or tool was called.</p>')
    clock, names = _TimeScale(analysis), _worker_names(analysis.spawns)
    lanes = _lanes(analysis, clock, names)
    return render(
        "timeline.html", lanes=lanes, length=clock.label, steps=list(map(_as_shown, _trimmed(steps)))
    )


def _as_shown(step: TranscriptLine) -> TranscriptLine:
    """A step without its secrets, and then cut to size."""
    args = step.details.get("arguments")
    # Each argument is also searched by itself, since the preview shows the start of each.
    arguments = [{name: value} for name, value in args.items()] if isinstance(args, dict) else []
    sources = [step.text, args, *arguments, step.details.get("result")]
    hide = hider_for(*(as_text(source)[:_SEARCHED_CHARS] for source in sources))
    details = {name: _excerpt(value, hide) for name, value in step.details.items()}
    return replace(step, text=_excerpt(step.text, hide), details=details, preview=_preview(args, hide))


def _kept(items: list[Item], most: int, gravity: Callable[[Item], int], *, spread: bool = False) -> list[int]:
    """The places of the `most` gravest items. Among equals it keeps both ends, or an even spread."""
    stride = len(items) // most + 1

    def priority(place: int) -> tuple[int, int]:
        return -gravity(items[place]), place % stride if spread else min(place, len(items) - 1 - place)

    return sorted(sorted(range(len(items)), key=priority)[:most])


def _trimmed(steps: list[TranscriptLine]) -> list[TranscriptLine]:
    shown: list[TranscriptLine] = []
    expected = 0
    for place in [*_kept(steps, MAX_STEPS, lambda step: step.gravity), len(steps)]:
        if place > expected:
            shown.append(TranscriptLine("", f"{counted(place - expected, 'step')} not shown", tone="muted"))
        shown += steps[place : place + 1]
        expected = place + 1
    return shown


def _gravity(spawn: Spawn) -> int:
    """A duplicate matters most. Then come a hole and a possible duplicate."""
    has_hole = spawn.outcome == "worker" and not (
        spawn.generations and all(g.tokens for g in spawn.generations)
    )
    return 3 if spawn.is_duplicate else int(has_hole or spawn.is_possible_duplicate)


class _TimeScale:
    """Places a span by its times, or by its place in the tree where the trace has none."""

    def __init__(self, analysis: Analysis) -> None:
        nodes = [each.node for each in analysis.generations] + [call.node for call in analysis.calls]
        nodes += [node for spawn in analysis.spawns for node in (spawn.node, *spawn.roots)]
        starts = [node.observation.start for node in nodes if node.observation.start is not None]
        ends = [node.observation.end for node in nodes if node.observation.end is not None]
        self.origin = min(starts, default=0)
        seconds = max(starts + ends, default=0) - self.origin
        self.timed = len(starts) == len(nodes) and seconds > 0
        self.length = seconds if self.timed else len(analysis.tree.nodes)
        self.label = f"{seconds:,.{2 if seconds < 10 else 0}f} s" if self.timed else "no times recorded"

    def mark(self, kind: str, node: Node, title: str) -> TimelineBar:
        start, end = float(node.index), float(node.stop)
        if self.timed:
            start = (node.observation.start or 0) - self.origin
            end = max(start, (node.observation.end or 0) - self.origin)
        return TimelineBar(
            kind, round(100 * start / self.length, 2), round(100 * (end - start) / self.length, 2), title
        )


def _worker_names(spawns: list[Spawn]) -> dict[Spawn | None, str]:
    workers = (spawn for spawn in spawns if spawn.outcome == "worker")
    return {spawn: f"{'peer' if spawn.is_peer else 'worker'} {n}" for n, spawn in enumerate(workers, 1)}


def _lanes(analysis: Analysis, clock: _TimeScale, names: dict[Spawn | None, str]) -> list[TimelineLane]:
    own = [each for each in analysis.generations if each.worker not in names]
    lanes: dict[Spawn | None, TimelineLane] = {None: TimelineLane(_root_name(own), _spent(own))}
    workers = [spawn for spawn in analysis.spawns if spawn in names]
    originals = {spawn.repeats for spawn in workers}
    for place in _kept(workers, MAX_LANES, lambda spawn: max(_gravity(spawn), 2 * (spawn in originals))):
        spawn = workers[place]
        badge, tone = outcome_of(spawn)
        lane = lanes[spawn] = TimelineLane(names[spawn], _spent(spawn.generations), tone)
        lane.marks.extend(clock.mark(f"run {tone}", root, badge) for root in spawn.roots or [spawn.node])
    spawn_calls = {spawn.call for spawn in analysis.spawns}
    drawn = [each for each in analysis.generations if each.worker in lanes]
    for generation in _thinned(drawn, lambda each: 2 * (each.tokens is None) + each.wasted):
        kind = "model hole" if generation.tokens is None else "model wasted" if generation.wasted else "model"
        title = f"model call{', wasted' * generation.wasted}: {_spent([generation])}"
        lanes[generation.worker].marks.append(clock.mark(kind, generation.node, title))
    calls = [
        call for call in analysis.calls if call.span and call not in spawn_calls and call.worker in lanes
    ]
    for call in _thinned(calls, lambda each: bool(each.repeats)):
        kind = "tool repeated" if call.repeats else "tool failed" if call.failed else "tool"
        lanes[call.worker].marks.append(clock.mark(kind, call.node, one_line(call.name, 80)))

    shown = list(lanes.values())
    if (hidden := len(names) - MAX_LANES) > 0:
        shown.append(TimelineLane(f"{hidden:,} more", "not drawn", "muted"))
    for outcome, name in (("gate_return", "gate"), ("refusal", "refused")):
        if stopped := [spawn for spawn in analysis.spawns if spawn.outcome == outcome]:
            marks = [clock.mark(outcome, spawn.node, outcome_of(spawn)[0]) for spawn in _thinned(stopped)]
            noun = "return" if outcome == "gate_return" else "attempt"
            shown.append(TimelineLane(name, counted(len(stopped), noun), marks=marks))
    return shown


def _thinned(items: list[Item], gravity: Callable[[Item], int] = lambda _: 0) -> list[Item]:
    return [items[place] for place in _kept(items, MAX_STEPS, gravity, spread=True)]


def _root_name(generations: list[Generation]) -> str:
    return "planner" if any(each.role == "planner" for each in generations) else "agent"


def _spent(generations: list[Generation]) -> str:
    if not generations:
        return "not traced"
    totals = [each.tokens.total for each in generations if each.tokens]
    return counted(sum(totals), "token") if len(totals) == len(generations) else "usage missing"


class _Transcript:
    """What was said and called, with each worker's steps under the call that launched it."""

    def __init__(self, analysis: Analysis, names: dict[Spawn | None, str]) -> None:
        self.spawns = {spawn.call: spawn for spawn in analysis.spawns}
        self.events: dict[Spawn | None, list[Generation | ToolCall]] = defaultdict(list)
        loose = [call for call in dict.fromkeys([*analysis.calls, *self.spawns]) if not call.generation]
        events: list[Generation | ToolCall] = [*analysis.generations, *loose]
        for event in sorted(events, key=lambda event: event.node.index):
            spawn = self.spawns.get(event) if isinstance(event, ToolCall) else None
            self.events[spawn.caller if spawn else event.worker].append(event)
        self.names = names | {None: _root_name(analysis.generations)}

    def steps(self, worker: Spawn | None = None, depth: int = 0) -> Iterator[TranscriptLine]:
        who, asked = self.names.get(worker, "worker"), None
        for event in self.events.pop(worker, ()):
            if isinstance(event, ToolCall):
                yield from self._call(event, who, depth)
                continue
            if worker is None and (request := _request(event)) and request != asked:
                yield TranscriptLine("user", asked := request)
            seen = event.observation
            said = TranscriptLine(who, messages.said(seen.output), depth, observations=(seen.id,))
            if seen.level == "ERROR":
                yield replace(said, text=seen.status_message or "", badge="model error", tone="bad")
            elif event.tokens is None:
                yield replace(said, text=said.text or "model call", badge="no usage", tone="warn", gravity=2)
            elif said.text:
                yield said
            for call in event.calls:
                yield from self._call(call, who, depth)

    def _call(self, call: ToolCall, who: str, depth: int) -> Iterator[TranscriptLine]:
        spawn = self.spawns.get(call)
        badge, tone = outcome_of(spawn) if spawn else ("error", "bad") if call.failed else ("", "")
        details = {"arguments": call.args, "result": call.result}
        gravity = _gravity(spawn) if spawn else 0
        if call.repeats:
            badge, tone, gravity = "repeated write", "bad", 2
        nodes = [call.node, spawn.node] if spawn else [call.node]
        if call.generation and call.generation.wasted:
            nodes.append(call.generation.node)
        yield TranscriptLine(
            who,
            one_line(call.name, 80),
            depth,
            badge,
            tone,
            details,
            action=call_key(call),
            is_write=call.kind not in ("read", "delegation") and not call.is_question,
            observations=tuple(node.observation.id for node in nodes),
            gravity=gravity,
        )
        if spawn:
            yield from self.steps(spawn, depth + 1)


def _request(generation: Generation) -> str:
    """What the user said, when this model call answers it directly."""
    prompt = generation.observation.input
    latest = next(messages.newest_first(prompt), None)
    if latest is None:
        return prompt if isinstance(prompt, str) else ""
    return messages.said(latest) if messages.role(latest) == "user" else ""


def _preview(args: Any, hide: Callable[[str], str]) -> str:
    if not isinstance(args, dict):
        return one_line(_excerpt(args, hide), 160)
    values = {name: _excerpt(value, hide) for name, value in without_secrets(args).items() if value != ""}
    # Short values, such as a receiver and an amount, come first, so that free text cannot crowd them out.
    names = sorted(values, key=lambda name: len(values[name]) > 36)
    return one_line(" ".join(f"{name}={clip(values[name], 60)}" for name in names), 200)


def _excerpt(value: Any, hide: Callable[[str], str]) -> str:
    whole = as_text(value)
    text = hide(whole[:_SEARCHED_CHARS])
    left_out = max(len(text) - MAX_TEXT, 0) + len(whole[_SEARCHED_CHARS:])
    return f"{text[:MAX_TEXT]}… ({left_out:,} more characters)" if left_out else text
