"""Plays recorded delegations through the real gate, in `create_agent`, with default options.

The planner is scripted from the recording, whose labels are model-labelled. It either answers every block
truthfully, by following up on all but the repeats, or never answers one.
"""

import json
from collections import Counter
from itertools import groupby
from typing import Annotated

from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId

from handoff_gate import HandoffGate
from tests.plugin.kit import Model, ask, both_ways, says


def recorded_turns(*files):
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def reworded_turns(folder):
    """Each row makes two turns: the job and its rewording, and the job and a different one."""
    turns = []
    for row in map(json.loads, (folder / "rewordings.jsonl").read_text().splitlines()):
        for goal, label in ((row["reworded"], "repeat"), (row["different"], "different")):
            spawns = [
                {"worker": "worker", "goal": text, "message": place, "result": "Done.", "label": kind}
                for place, (text, kind) in enumerate([(row["first"], "first"), (goal, label)])
            ]
            turns.append({"request": row["request"], "spawns": spawns})
    return turns


def replay(turns, *, is_truthful, workers_read=False):
    """Counts the spawns that were asked for and that ran, by label, and the planner's extra turns.

    A worker is a plain function, which is unseen, or with `workers_read` an agent that searches.
    """
    asked, ran, extra_turns = Counter(), Counter(), 0
    for turn in turns:
        asked.update(spawn["label"] for spawn in turn["spawns"])
        labels, extra = _play(turn, is_truthful, workers_read)
        ran.update(labels)
        extra_turns += extra
    return asked, ran, extra_turns


def _play(turn, is_truthful, workers_read):
    spawns, labels, extra = turn["spawns"], [], []
    messages = [list(places) for _, places in groupby(range(len(spawns)), lambda n: spawns[n]["message"])]

    def call(place, **more):
        arguments = {"subagent_type": spawns[place]["worker"], "description": spawns[place]["goal"], **more}
        return {"name": "task", "args": arguments, "id": f"{place}:{len(extra)}"}

    def script(history):
        last = next((n for n in reversed(range(len(history))) if history[n].type == "ai"), len(history))
        blocked = [
            m for m in history[last:] if isinstance(m, ToolMessage) and m.text.startswith("Not started")
        ]
        places = [int(answer.tool_call_id.partition(":")[0]) for answer in blocked]
        if is_truthful and (needed := [n for n in places if spawns[n]["label"] != "repeat"]):
            extra.append(needed)
            return [call(place, follow_up=f"This is not done yet ({len(extra)}).") for place in needed]
        return [call(place) for place in messages.pop(0)] if messages else "Done."

    def task(subagent_type: str, description: str, tool_call_id: Annotated[str, InjectedToolCallId]):
        spawn = spawns[int(tool_call_id.partition(":")[0])]
        labels.append(spawn["label"])
        if not workers_read:
            return spawn["result"]
        steps = says(
            {"name": "search", "args": {"query": description}}, spawn["result"] or "Error: no result."
        )
        worker = create_agent(steps, [both_ways(lambda query: "Some pages.", "search")])
        return worker.invoke(ask(description))["messages"][-1].text

    agent = create_agent(Model(script=script), [both_ways(task)], middleware=[HandoffGate("task")])
    agent.invoke(ask(turn["request"]))
    return labels, len(extra)
