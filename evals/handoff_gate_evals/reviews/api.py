"""The `review` function."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import replace
from datetime import datetime
from os import PathLike
from pathlib import Path

from handoff_gate_evals.analysis import ToolRoles
from handoff_gate_evals.display.formats import listed
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.reviews.files import FileSource, Found
from handoff_gate_evals.reviews.origin import Origin, web_address
from handoff_gate_evals.reviews.quotes import forget_quotes
from handoff_gate_evals.reviews.result import Review
from handoff_gate_evals.reviews.selection import Selection, moment
from handoff_gate_evals.reviews.server import ServerSource
from handoff_gate_evals.reviews.sharing import review_files
from handoff_gate_evals.reviews.traces import Reviewed, join_and_rank, review_traces
from handoff_gate_evals.traces.langfuse.client import Client
from handoff_gate_evals.traces.times import DAY


def review(
    *sources: str | PathLike[str],
    spawn_tools: Iterable[str] = (),
    read_tools: Iterable[str] = (),
    write_tools: Iterable[str] = (),
    traces: Iterable[str] = (),
    session: str | None = None,
    tags: Iterable[str] = (),
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    limit: int = 1000,
    wait: float = 0,
    keep_cases: bool = False,
    progress: Callable[[str], None] | None = None,
    executor: Executor | None = None,
) -> Review:
    """Counts the workers that really ran in traces, and what was wasted.

    Args:
        *sources: Export files, folders of them, and run folders. With none, the traces come from the
            Langfuse server that `LANGFUSE_*` names.
        spawn_tools: Tools that launch a worker, besides those that the traces show.
        read_tools: Tools that change nothing, whatever their names suggest.
        write_tools: Tools that change something, whatever their names suggest.
        traces: Only the traces with these ids.
        session: Only the traces of this session.
        tags: Only the traces that have all of these tags.
        since: Only traces with activity from then on: a time, ISO 8601 text, or an age such as `"7d"`.
        until: Only traces with activity before then.
        limit: The most traces to read from a server, the newest first.
        wait: Seconds to wait for a server to take in traces that were only just sent.
        keep_cases: Keep each trace with a repeat in memory, for `handoff_gate_harness.write_cases`.
        progress: Is given a line now and then, while a server is read.
        executor: A process pool to share the work on large files with.

    Raises:
        InputError: A file or an option cannot be used, or no trace matches.
        LangfuseError: The server cannot be reached, or refuses.

    Example:
        ```python
        result = review("exports/", write_tools=["wire"])
        result.print()
        ```
    """
    forget_quotes()
    if limit < 1 or not 0 <= wait < math.inf:
        raise InputError(f"--limit must be 1 or more and --wait 0 or more; they are {limit} and {wait:g}.")
    selection = Selection(
        trace_ids=frozenset(_names(traces)),
        session=session or None,
        tags=_names(tags),
        since=moment(since, "--since"),
        until=moment(until, "--until"),
    )
    spawns, reads, writes = (frozenset(_names(given)) for given in (spawn_tools, read_tools, write_tools))
    if reads & writes:
        raise InputError(
            f"--read-tool and --write-tool both name {listed(sorted(reads & writes))}; keep one."
        )
    tools = ToolRoles(spawns=spawns, reads=reads, writes=writes)
    if sources:
        files = FileSource([Path(source) for source in sources])
        done = review_files(files, selection, tools, keep_cases, executor)
        paths = [str(source) for source in sources]
        origin = Origin(
            paths=paths, tools=tools, langfuse=web_address(), notes=files.notes, skipped=files.skipped
        )
        return _review(done, selection, origin, keep_cases)

    with Client.from_env(progress=progress) as client:
        notes = []
        if selection == Selection():
            selection = replace(selection, since=time.time() - DAY)
            notes.append("These are the last 24 hours; --since, --trace, --session or --tag chooses others.")
        server = ServerSource(client, selection, limit, notes)
        # The server has applied every condition, unless it was asked for ids.
        unmet = selection if selection.trace_ids else Selection()
        done = review_traces(map(Found, server.traces(wait)), unmet, tools, keep_cases)
        address = web_address(client.address)
        origin = Origin(paths=(), tools=tools, langfuse=address, notes=notes, skipped=server.skipped)
        return _review(done, selection, origin, keep_cases)


def _review(done: Reviewed, selection: Selection, origin: Origin, keep_cases: bool) -> Review:
    traces, detailed = join_and_rank(done, origin.tools)
    missing = selection.trace_ids - {trace.id for trace in traces}
    if missing or not traces:
        which = f"with the id {listed(sorted(missing))} " if missing else ""
        raise InputError(f"No trace {which}matches; check --trace, --session, --tag, --since and --until.")
    return Review(traces, detailed, origin, done.incidents if keep_cases else None)


def _names(given: Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
