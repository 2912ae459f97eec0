"""Finds the recorded reply for each model call of one episode, and the recorded call for each tool call.

Prompts are not compared, since the app has changed. A call is placed by who makes it: the tool call that it
runs under, or the graph node that a handoff or an edge has sent the run to.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from threading import RLock
from typing import Any

from handoff_gate_evals.analysis.tree import node_names
from handoff_gate_evals.records.recording import RecordedAgent, RecordedCall, RecordedReply, Recording

_RENAMED = {"agent": "model"}
"""An app that moves from `create_react_agent` to `create_agent`, as for the gate, gets this node renamed."""


@dataclass(eq=False)
class Actor:
    """A recorded agent, and how far it has come."""

    recorded: RecordedAgent
    replies: list[RecordedReply]
    """Those not yet given."""
    open_calls: list[RecordedCall]
    """Those that it has asked for, or that its code made, and that no tool has taken up."""
    has_ended: bool = False

    @classmethod
    def of(cls, recorded: RecordedAgent) -> "Actor":
        return cls(recorded, list(recorded.replies), list(recorded.calls))


@dataclass(eq=False)
class PlaybackScene:
    """The agent that the graph or one tool call runs, with the workers that run beside it as nodes."""

    lead: Actor
    due: list[Actor] = field(default_factory=list)
    """The workers that have been sent for, and have not begun."""
    by_task: dict[str, Actor] = field(default_factory=dict)
    briefed: list[Actor] = field(default_factory=list)
    """The workers that have begun, and that only their briefs tell apart."""

    @classmethod
    def of(cls, agent: RecordedAgent) -> "PlaybackScene":
        return cls(Actor.of(agent), due=list(map(Actor.of, agent.starts)))


class Script:
    """One playing of a recording. It is safe to use from several threads.

    Attributes:
        launched: The workers that began.
        made: The recorded calls that a tool took up, once for each time.
        unrecorded: What the app asked for that the recording lacks, in words.
        unrecorded_tools: The names of the tools among that.
    """

    def __init__(self, recording: Recording) -> None:
        self.launched: list[RecordedAgent] = []
        self.made: list[RecordedCall] = []
        self.unrecorded: list[str] = []
        self.unrecorded_tools: list[str] = []
        self._calls = {call.id: call for call in recording.agent.all_calls()}
        self._worker_nodes = {agent.node for agent in recording.agent.team() if agent.node}
        self._rewritten = recording.rewritten_arguments
        self._askers: dict[str, Actor] = {}
        self._paused: dict[str, PlaybackScene] = {}
        """The workers that wait for a person, by the id of the call that launched them."""
        self._lock = RLock()
        self.first_scene = PlaybackScene.of(recording.agent)

    def reply(
        self, scene: PlaybackScene, task: str, opening: str, offered: Collection[str]
    ) -> RecordedReply | None:
        """The next reply of whichever agent is asking. None ends that agent.

        Args:
            scene: Where the call is made.
            task: LangGraph's namespace for the node that makes it.
            opening: The first user message of its prompt.
            offered: The tools that it offers to the model.
        """
        with self._lock:
            actor, nodes = self._actor(scene, task, opening), _spelt(node_names(task))
            place = None if actor.has_ended else _next_reply(actor, nodes, offered)
            if place is None:
                if not actor.has_ended:
                    where = f" in the node {nodes[-1]}" if nodes else ""
                    self.unrecorded.append(f"{_name(actor)} made a model call{where}")
                return None
            reply = actor.replies.pop(place)
            actor.open_calls += reply.calls
            self._askers.update((call.id, actor) for call in reply.calls)
            by_hand = [c.worker for c in reply.calls if c.runs and c.worker and c.worker.is_known_by_brief]
            # An earlier worker of a node that is sent for again, and that has not begun, was skipped.
            workers = [*reply.starts, *(call.worker for call in reply.calls if call.worker)]
            again = {worker.node for worker in workers}
            scene.due = [each for each in scene.due if each.recorded.node not in again]
            scene.due += map(Actor.of, [*reply.starts, *by_hand])
            return reply

    def call_for(
        self, scene: PlaybackScene, task: str, name: str, args: Any, call_id: str | None
    ) -> RecordedCall | None:
        """The recorded call that a tool is invoked for. Hand-written code may leave the call's id out."""
        with self._lock:
            known = self._calls.get(call_id or "")
            known = known if known and known.name == name else None
            if known and known.write is not None and not self._is_as_recorded(known, args):
                return None  # Middleware has made another write of it.
            asker = known and self._askers.get(known.id)
            for actor in [asker] if asker else [*reversed(scene.briefed), self._actor(scene, task, None)]:
                fitting = [c for c in actor.open_calls if c is known] or [
                    c for c in actor.open_calls if c.name == name and self._is_as_recorded(c, args)
                ]
                if fitting:
                    actor.open_calls = [call for call in actor.open_calls if call is not fitting[0]]
                    return fitting[0]
            return known  # Middleware may send one call a second time.

    def enter(self, scene: PlaybackScene, call: RecordedCall) -> PlaybackScene:
        """The scene for a real tool that is about to launch a worker or to hand off."""
        with self._lock:
            if call.id in self._paused:
                return self._paused.pop(call.id)
            if not call.worker:
                return scene
            if call.worker.node:
                scene.due.append(Actor.of(call.worker))
                return scene
            scene.due = [actor for actor in scene.due if actor.recorded is not call.worker]
            self.launched.append(call.worker)
            return PlaybackScene.of(call.worker)

    def note_paused(self, call: RecordedCall, scene: PlaybackScene) -> None:
        """A resume runs the tool again from its start, while its worker goes on from where it paused."""
        with self._lock:
            self._paused[call.id] = scene

    def note_made(self, call: RecordedCall) -> None:
        """A worker that is answered for, and not run, counts as having done all that it did in the trace."""
        with self._lock:
            self.made += [call, *(call.worker.all_calls() if call.worker else ())]
            self.launched += call.worker.team() if call.worker else ()

    def end_caller(self, scene: PlaybackScene, task: str, name: str, call: RecordedCall | None) -> None:
        """An agent whose tool call has no recorded answer would not have gone on as it did."""
        with self._lock:
            actor = (call and self._askers.get(call.id)) or self._actor(scene, task, None)
            actor.has_ended = True
            self.unrecorded.append(f"{_name(actor)} made a call of {name}")
            self.unrecorded_tools += [] if call else [name]

    def _is_as_recorded(self, call: RecordedCall, args: Any) -> bool:
        """Code may add arguments, such as the graph's state, and change those that it changed before."""
        if not isinstance(call.args, Mapping):
            return bool(args == call.args)
        if not isinstance(args, Mapping):
            return [args] == list(call.args.values())
        kept = call.args.keys() - self._rewritten.get(call.name, ())
        return all(name in args and args[name] == call.args[name] for name in kept)

    def _actor(self, scene: PlaybackScene, task: str, opening: str | None) -> Actor:
        for actor in (*scene.due, *reversed(scene.briefed)):
            if actor.recorded.is_known_by_brief and actor.recorded.brief == opening:
                if actor in scene.due:
                    scene.briefed.append(self._begin(scene, actor))
                return actor
        for part in reversed(task.split("|")):
            node = part.partition(":")[0]
            if node in self._worker_nodes and (found := self._in_node(scene, part, node, opening)):
                return found
        return scene.lead

    def _in_node(self, scene: PlaybackScene, task: str, node: str, opening: str | None) -> Actor | None:
        """The worker that runs in one task of a node. None if the scene's own agent does."""
        if task in scene.by_task:
            return scene.by_task[task]
        due = [actor for actor in scene.due if actor.recorded.node == node]
        handed_back = [each for each in scene.by_task.values() if each.recorded.node == node and each.replies]
        if due:
            briefed = [actor for actor in due if actor.recorded.brief == opening]
            scene.by_task[task] = self._begin(scene, (briefed or due)[0])
        elif handed_back:
            scene.by_task[task] = handed_back[-1]
        elif not any(node in reply.nodes or not reply.nodes for reply in scene.lead.recorded.replies):
            scene.by_task[task] = Actor.of(RecordedAgent(goal=node))  # Nothing was recorded of this launch.
        return scene.by_task.get(task)

    def _begin(self, scene: PlaybackScene, actor: Actor) -> Actor:
        scene.due.remove(actor)
        self.launched.append(actor.recorded)
        scene.due += map(Actor.of, actor.recorded.starts)
        return actor


def _next_reply(actor: Actor, nodes: list[str], offered: Collection[str]) -> int | None:
    """The place of the agent's next reply for these nodes. A model call that is new takes none."""
    recorded = actor.recorded.replies
    for depth in (len(nodes), 1):  # The graphs around the node may have changed.
        if any(_spelt(reply.nodes)[-depth:] == nodes[-depth:] for reply in recorded):
            fits = (_spelt(reply.nodes)[-depth:] == nodes[-depth:] for reply in actor.replies)
            return next((place for place, fit in enumerate(fits) if fit), None)
    # The trace names no nodes, or the node has been renamed. Then it still offers the agent's tools.
    used = {call.name for reply in recorded for call in reply.calls}
    is_renamed = bool(used) and used.issubset(offered)
    return 0 if actor.replies and (is_renamed or not actor.replies[0].nodes) else None


def _spelt(nodes: list[str]) -> list[str]:
    return [_RENAMED.get(node, node) for node in nodes]


def _name(actor: Actor) -> str:
    return f'the worker for "{actor.recorded.goal}"' if actor.recorded.goal else "the planner"
