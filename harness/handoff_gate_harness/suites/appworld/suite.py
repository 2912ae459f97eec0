"""The suite: it selects tasks, sets up what they need, and opens them on pooled servers."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from difflib import get_close_matches
from pathlib import Path
from types import MappingProxyType

from langchain_core.language_models import BaseChatModel

from handoff_gate_cohorts import starter
from handoff_gate_cohorts.starter.playbooks import VARIANTS, playbook
from handoff_gate_evals.errors import InputError
from handoff_gate_graphs.scripted import ScriptedModel
from handoff_gate_harness.suites.appworld import install
from handoff_gate_harness.suites.appworld.apis import read_apis
from handoff_gate_harness.suites.appworld.environment import ApiTool, AppWorldEnvironment
from handoff_gate_harness.suites.appworld.official import SPLITS, OfficialData, could_be_official
from handoff_gate_harness.suites.appworld.pool import Pool
from handoff_gate_harness.suites.protocol import Environment, Suite, Task

STARTER = "starter"
STARTER_NOTE = "The starter tasks are ours, on AppWorld's engine and judge; they give no AppWorld score."
TEST_SPLIT_NOTE = (
    "Some tasks are from AppWorld's test splits, where its rules forbid tuning and error analysis."
)


class DataRoot:
    """An AppWorld root, with its servers and its tools."""

    def __init__(self, python: Path, root: Path) -> None:
        self.root, self.pool = root, Pool(python, root)
        self.tools = [ApiTool.of(api) for api in read_apis(root)]
        self.pool.launcher()  # AppWorld loads while the runner does


class AppWorldSuite(Suite):
    """Tasks are named by id, by official split, or all of ours by `starter`, which is also the default."""

    isolated = True
    # A task can take a hundred calls. Searches, a planner's turns and a second worker come on top.
    usual_budget = MappingProxyType({"model_calls": 400, "seconds": 5400})
    # The mean of the single agent and the planner in StackGen's study. afc0fce_2 has only the first.
    published_tokens = MappingProxyType(
        {
            "29caf6f_1": 117_309,
            "3aa1a22_3": 234_286,
            "b0a8eae_3": 225_174,
            "afc0fce_2": 105_322,
            "32616b5_1": 202_475,
        }
    )
    episode_megabytes = 140

    def __init__(self) -> None:
        self._starter_world: DataRoot | None = None
        self._official_world: DataRoot | None = None

    def check(self, selection: Sequence[str], *, scripted: bool) -> None:
        names = _official(selection)
        data = OfficialData.find() if names else None
        for name in names:
            if not (data.select(name) if data else could_be_official(name)):
                raise _unknown(name, data)
        if names and scripted:
            raise _no_script(names[0])

    def check_script(self, variant: str | None) -> None:
        if variant is not None and variant not in VARIANTS:
            known = ", ".join(f"scripted:{name}" for name in VARIANTS)
            raise InputError(f"There is no model scripted:{variant} for AppWorld; use scripted, {known}.")

    def prepare(self, selection: Sequence[str], progress: Callable[[str], None]) -> None:
        python = install.side_python(progress)
        names = _official(selection)
        if names and not self._official_world:
            data = OfficialData.find()
            self._official_world = DataRoot(python, data.root if data else install.download(python, progress))
            # Each server copies the base databases into memory, and ours are tiny beside the official ones.
            databases = (self._official_world.root / "data/base_dbs").glob("*.db")
            self.episode_megabytes += sum(file.stat().st_size for file in databases) // 2**20
        if (not names or len(names) < len(selection)) and not self._starter_world:
            self._starter_world = DataRoot(python, install.starter_root(python, progress))

    def tasks(self, selection: Sequence[str]) -> list[Task]:
        data = OfficialData.find() if _official(selection) else None
        version = install.starter_version()
        ours = {
            id: Task(id, version, id.partition("_")[0], STARTER, stratum)
            for id, stratum in starter.strata().items()
        }
        found: dict[str, Task] = {}
        for name in selection or [STARTER]:
            if name == STARTER:
                found |= ours
            elif name in ours:
                found[name] = ours[name]
            elif data and (ids := data.select(name)):
                found |= {id: data.task(id) for id in ids}
            else:
                raise _unknown(name, data)
        splits = {task.split for task in found.values()}
        self.notes = [STARTER_NOTE] if STARTER in splits else []
        if splits & {"test_normal", "test_challenge"}:
            self.notes = [*self.notes, TEST_SPLIT_NOTE]
        return list(found.values())

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Environment]:
        world = self._starter_world if task.id in starter.strata() else self._official_world
        if world is None:
            raise RuntimeError(f"Call prepare([{task.id!r}], ...) before opening that task.")
        async with world.pool.open(task.id) as server:
            environment = AppWorldEnvironment(server, world.tools)
            try:
                yield environment
            finally:
                environment.close()

    def scripted_model(self, task: Task, variant: str | None) -> BaseChatModel:
        if task.id not in starter.strata():
            raise _no_script(task.id)
        self.check_script(variant)
        return ScriptedModel(script=playbook(task.id, variant))

    async def close(self) -> None:
        for world in (self._starter_world, self._official_world):
            if world:
                world.pool.close()


def _official(selection: Sequence[str]) -> list[str]:
    return [name for name in selection if name != STARTER and name not in starter.strata()]


def _unknown(name: str, data: OfficialData | None) -> InputError:
    known = [STARTER, *starter.strata(), *([*data.datasets, *data.ids] if data else SPLITS)]
    nearest = get_close_matches(name, [other for other in known if other != name], n=1)
    guess = f"did you mean {nearest[0]}? Otherwise " if nearest else ""
    return InputError(
        f"AppWorld has no task {name!r}{f' in {data.root}' if data else ''}; {guess}name a starter task "
        f"({', '.join(starter.strata())}), an official task id, or a split ({', '.join(SPLITS)})."
    )


def _no_script(name: str) -> InputError:
    return InputError(
        f"The scripted model has no script for {name}, only for the starter tasks; "
        "name a real model with --model, such as --model openai:gpt-4.1."
    )
