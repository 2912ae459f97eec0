"""`handoff-gate review`."""

from concurrent.futures import BrokenExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.reviews.kinds import known_kinds
from handoff_gate_harness.cli.common import (
    DetailsFlag,
    HtmlOption,
    JsonFlag,
    console,
    exit_if_any_failed,
    note,
    print_json,
    rare_garbage_collection,
)
from handoff_gate_harness.errors import InfrastructureError

_WHEN = "2026-08-02, 2026-08-02T14:30Z, or an age such as 6h or 7d."


@rare_garbage_collection(2_000_000)  # Otherwise it takes two fifths of the CPU on one huge trace.
def review(
    sources: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE_OR_RUN]...",
            help="Langfuse, OpenTelemetry or LangSmith files, folders or zips of them, or run folders. "
            "With none, the server in LANGFUSE_*.",
        ),
    ] = None,
    spawn_tool: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another tool that launches a worker.")
    ] = None,
    read_tool: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A tool that changes nothing, whatever its name.")
    ] = None,
    write_tool: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A tool that changes something, whatever its name."),
    ] = None,
    trace: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this trace.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Only this session.")] = None,
    tag: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only traces with this tag.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=f"From this time: {_WHEN}")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Before this time.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="The most traces to read from a server.")] = 1000,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="Wait for a server to take in new traces.")
    ] = 0,
    push_scores: Annotated[
        bool, typer.Option("--push-scores", help="Write counts and findings to the server as scores.")
    ] = False,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="Exit 1 on this kind of finding, such as duplicate_worker."),
    ] = None,
    cases: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add a case for `run` to this file for each trace with a repeat."),
    ] = None,
    jobs: Annotated[
        int,
        typer.Option(metavar="N", min=1, help="Processes for large files. More finish sooner, at more CPU."),
    ] = 1,
    details: DetailsFlag = False,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find duplicate workers, repeated writes and telemetry holes in traces."""
    from handoff_gate_evals.reviews import api
    from handoff_gate_evals.traces.langfuse.client import LangfuseError, keys_from_env
    from handoff_gate_evals.traces.langfuse.scores import SHOWN_WITHIN_SECONDS
    from handoff_gate_harness.cli.processes import Processes

    if cases:
        from handoff_gate_harness.suites.playback.writing import cases_in, write_cases

        cases_in(cases)  # A wrong file is refused before a long read.
    if html and cases and html.resolve() == cases.resolve():
        raise InputError(f"--html and --cases both name {html}; name another file.")
    if html and html.exists() and any(path.exists() and html.samefile(path) for path in sources or ()):
        raise InputError(f"--html would overwrite {html}, which is being reviewed; name another file.")
    kinds = known_kinds(fail_on or ())
    if push_scores:
        keys_from_env()  # before a long read
    try:
        with Processes(jobs - 1) as helpers:
            result = api.review(
                *sources or (),
                spawn_tools=spawn_tool or (),
                read_tools=read_tool or (),
                write_tools=write_tool or (),
                traces=trace or (),
                session=session,
                tags=tag or (),
                since=since,
                until=until,
                limit=limit,
                wait=wait,
                keep_cases=bool(cases),
                progress=note,
                executor=helpers if jobs > 1 else None,
            )
        checks = result.check(kinds)
        written = write_cases(result, cases) if cases else None
        try:
            if as_json:
                more = {"fail_on": [each._asdict() for each in checks], "cases": written and asdict(written)}
                print_json(result.streamed_summary() | more)
            else:
                result.print(console(), details=details)
        finally:  # also when `head` has closed the pipe
            if html:
                result.write_html(html)
                note(f"Wrote {html}")
        for line in written.lines() if written else ():
            note(line)
        if push_scores:
            pushed = result.push_scores(wait=max(wait, SHOWN_WITHIN_SECONDS), progress=note)
            note(f"Scores: {pushed.written:,} written and read back, {pushed.unchanged:,} already there.")
    except LangfuseError as error:
        raise (InputError if error.status in (401, 403, 404) else InfrastructureError)(str(error)) from None
    except BrokenExecutor:
        raise InfrastructureError("A process that was reading the files died; is memory short?") from None
    exit_if_any_failed(checks)
