"""An app in a process of its own, which pays by appending to a file and can be told where to hang."""

import asyncio
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command, interrupt

from handoff_gate import HandoffGate, Ledger, WriteOnce
from handoff_gate._pipeline import launching
from tests.plugin import kit


def _pay_everyone(messages):
    told = [answer.text for answer in kit.answers({"messages": messages})]
    return kit.call("pay", to=("Ann", "Bob", "Cy")[len(told)]) if len(told) < 3 else " | ".join(told)


@dataclass(frozen=True)
class App:
    folder: Path
    host: str = "agent"
    is_async: bool = False
    url: str | None = None
    hang_at: str | None = None
    resumes: bool = False
    asks: bool = False
    saves: bool = True
    writes_once: bool = False
    on_unknown: str = "refuse"
    lease: float = 600

    def reach(self, point):
        """Tells the test that this point is reached, and if asked waits here to be killed or let go."""
        (self.folder / point).touch()
        while point == self.hang_at and not (self.folder / "go on").exists():
            time.sleep(0.02)

    def pay(self, to: str):
        with (self.folder / "payments").open("a") as payments:
            payments.write(f"{to}\n")
        self.reach(f"paid {to}")
        return f"receipt for {to}"

    def work(self, goal: str):
        if self.asks:
            interrupt("May I?")
        return self.pay("Alice")

    def sibling(self):
        self.reach("sibling")
        return "ok"

    def build(self, checkpointer):
        worker = StructuredTool.from_function(self.work, name="launch", description="Pays.")
        if self.writes_once:
            steps = kit.Model(script=_pay_everyone)
            tools = [kit.both_ways(self.pay, "pay")]
            worker = kit.delegating_to(create_agent(steps, tools, middleware=[WriteOnce("pay")]))
        plan = kit.each_turn([kit.launch(), kit.call("sibling"), kit.launch()], kit.launch()).script

        def script(messages):
            if len(messages) > 1:
                self.reach("next model call")
            return plan(messages)

        ledger = self.url and Ledger(self.url, lease=self.lease)
        gate = HandoffGate("launch", ledger=ledger, on_unknown=self.on_unknown)
        tools = [worker, StructuredTool.from_function(self.sibling, description="Looks.")]
        return getattr(kit, self.host)(kit.Model(script=script), tools, gate, checkpointer=checkpointer)

    def main(self):
        given = kit.ask(id="m1") if not self.resumes else Command(resume="yes") if self.asks else None
        path = str(self.folder / "checkpoints.db") if self.saves else ":memory:"

        async def run_async():
            async with AsyncSqliteSaver.from_conn_string(path) as saver:
                return await self.build(saver).ainvoke(given, kit.thread(), durability="sync")

        sleep = launching.sleep

        async def announcing(seconds):
            self.reach("waiting for the claim")
            await sleep(seconds)

        launching.sleep = announcing
        if self.is_async:
            result = asyncio.run(run_async())
        else:
            with SqliteSaver.from_conn_string(path) as saver:
                result = self.build(saver).invoke(given, kit.thread(), durability="sync")
        said = [answer.text for answer in kit.answers(result) if answer.name != "sibling"]
        (self.folder / f"{os.getpid()}.json").write_text(json.dumps(said))
