"""`handoff-gate run`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from handoff_gate_evals.display.formats import plain
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.cli.common import (
    DetailsFlag,
    HtmlOption,
    JsonFlag,
    console,
    note,
    print_json,
)
from handoff_gate_harness.cli.report import FailOnOption, show
from handoff_gate_harness.terminal import guard_output

PAGE = "report.html"


def run(
    cohort: Annotated[str, typer.Argument(help="A built-in name or a TOML file.")] = "starter_5",
    model: Annotated[
        str | None, typer.Option(metavar="SPEC", help="provider:model, or scripted. Default: the cohort's.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. It resumes and grows. Default: in runs/."),
    ] = None,
    arms: Annotated[str, typer.Option(metavar="A,B", help="Only these arms.", show_default=False)] = "",
    repeats: Annotated[int | None, typer.Option(metavar="K", help="Episodes of an arm on a task.")] = None,
    tasks: Annotated[str, typer.Option(metavar="A,B", help="Only these tasks.", show_default=False)] = "",
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only the first N tasks.")] = None,
    max_cost: Annotated[
        float | None,
        typer.Option(metavar="DOLLARS", help="Stop once the run has paid this much. A resume keeps the cap."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything, call no model, and say what it could cost.")
    ] = False,
    replay: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Reuse that run's replies while the requests are the same."),
    ] = None,
    share_replies: Annotated[
        bool | None,
        typer.Option(
            help="Give the arms of a task one reply to one request. Default: with --ablate.",
            show_default=False,
        ),
    ] = None,
    ablate: Annotated[
        bool, typer.Option("--ablate", help="Add arms with each fix alone and left out.")
    ] = False,
    live: Annotated[
        bool, typer.Option("--live", help="Run cases from a review with the real models and tools.")
    ] = False,
    play_again: Annotated[
        bool, typer.Option("--play-again", help="Also play episodes that were cut off after a write.")
    ] = False,
    against: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Report and check against this earlier run.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Episodes at once. Default: what the server takes.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Play on this Dask cluster, or on a 'local' one.")
    ] = None,
    fail_on: FailOnOption = None,
    html: HtmlOption = None,
    details: DetailsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a cohort's arms on its tasks, and report on them."""
    guard_output()
    from handoff_gate_harness import api

    result = api.run(
        cohort,
        model=model,
        out=out,
        arms=_names(arms),
        tasks=_names(tasks),
        limit=limit,
        max_cost=max_cost,
        dry_run=dry_run,
        replay=replay,
        share_replies=share_replies,
        repeats=repeats,
        ablate=ablate,
        live=live,
        play_again=play_again,
        against=against,
        jobs=jobs,
        scheduler=scheduler,
        progress=True,
        fail_on=fail_on or (),
    )
    if result.preview:
        if as_json:
            print_json({"dry_run": True, **asdict(result.preview)})
        else:
            console().print(plain(str(result.preview)))
        return
    if result.unfinished:
        # With no episode yet, or a full disk, there may be no report or page to give.
        with suppress(InputError, typer.Exit):
            show(result.report, as_json=as_json, details=details, fail_on=fail_on)
            result.report.write_html(html or result.folder / PAGE)
        note(f"error: {result.unfinished} To resume, run the same command with --out {result.folder}")
        raise typer.Exit(1)
    try:
        checks = fail_on or list(result.own_checks)
        show(
            result.report, as_json=as_json, details=details, html=html or result.folder / PAGE, fail_on=checks
        )
    finally:
        for line in result.failures() if result.own_checks else ():
            note(line)
    [crashes] = result.report.check("always_crashed")  # Any other check has brought this one along.
    if crashes.passed is False:
        note(f"error: {crashes.message}")
        raise typer.Exit(1)


def _names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]
