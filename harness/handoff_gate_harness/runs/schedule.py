"""How many episodes run at once, and which of them must not run side by side."""

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.episodes.agents import Episode
from handoff_gate_harness.runs.options import RunOptions
from handoff_gate_harness.suites.cases import CaseSuite
from handoff_gate_harness.suites.loading import SUITES
from handoff_gate_harness.suites.protocol import Suite

MOST_AT_ONCE = 128
MCP_SERVER_MEGABYTES = 100
PROCESSES_PER_CORE = 8
_CONTAINER_LIMITS = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.current"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.usage_in_bytes"),
)


class Schedule:
    """Hands out episodes in their given order, but only one of each group at a time.

    `group_of` gives None for an episode that may run beside any other.
    """

    def __init__(self, episodes: Iterable[Episode], group_of: Callable[[Episode], Hashable | None]) -> None:
        self._unseen, self._group_of = iter(episodes), group_of
        self._ready: deque[Episode] = deque()
        self._held_back: dict[Hashable, deque[Episode]] = {}
        """A group is a key here while one of its episodes is ready or under way."""

    def take(self) -> Episode | None:
        """The next episode that may start now, or None."""
        if self._ready:
            return self._ready.popleft()
        for episode in self._unseen:
            group = self._group_of(episode)
            if group in self._held_back:
                self._held_back[group].append(episode)
                continue
            if group is not None:
                self._held_back[group] = deque()
            return episode
        return None

    def finish(self, episode: Episode) -> None:
        """The next episode of its group goes before any new task, so that pairs are completed first."""
        if (group := self._group_of(episode)) is None:
            return
        if self._held_back[group]:
            self._ready.append(self._held_back[group].popleft())
        else:
            del self._held_back[group]


def shares_users_code(cohort: Cohort) -> bool:
    """Whether episodes may meet in a user's own tools, graph or MCP server, where one can disturb another."""
    own_arms = any(arm.middleware or not arm.is_built_in for arm in cohort.arms.values())
    return own_arms or bool(cohort.mcp) or cohort.suite not in (*SUITES, "routingbench")


def plays_one_at_a_time(cohort: Cohort, suite: Suite, options: RunOptions) -> bool:
    """Whether episodes share a world that each resets. Raises `InputError` if a reset is to overlap them."""
    # Our own suites know nothing of the data that a reset restores, so they cannot vouch for it.
    is_ours = cohort.suite in SUITES or isinstance(suite, CaseSuite)
    says_the_suite = suite.isolated and not (cohort.reset and is_ours)
    is_isolated = says_the_suite if cohort.isolated is None else cohort.isolated
    if cohort.reset and not is_isolated and (options.jobs or 1) > 1:
        raise InputError(
            f"With --jobs {options.jobs}, the reset would wipe the data of episodes that are under way. "
            "Leave it out, or set isolated = true if each case has data of its own."
        )
    return not (is_isolated or options.jobs)


def machine_room(cohort: Cohort, suite: Suite) -> int:
    """The most episodes at once whose own processes fit in half of the free memory."""
    servers = sum("command" in server for server in cohort.mcp.values())
    megabytes = suite.episode_megabytes + servers * MCP_SERVER_MEGABYTES
    if not megabytes:
        return MOST_AT_ONCE
    by_cores = PROCESSES_PER_CORE * (os.cpu_count() or 1)
    return max(1, min(_free_bytes() // 2 // (megabytes * 2**20), by_cores, MOST_AT_ONCE))


def _free_bytes() -> int:
    """A container's limit can be far below the memory of the machine that psutil reports."""
    free = psutil.virtual_memory().available
    for limit_file, used_file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is no container, or its limit is "max".
            limit, used = int(Path(limit_file).read_text()), int(Path(used_file).read_text())
            free = min(free, max(limit - used, limit // 4))  # `used` counts file caches, which can be freed.
    return free
