"""What the subcommands share: options, and where output goes."""

import atexit
import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer

from handoff_gate_evals.display.formats import one_line, plain
from handoff_gate_evals.records.checks import CheckResult
from handoff_gate_harness.terminal import console as console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
DetailsFlag = Annotated[bool, typer.Option("--details", help="Print every table and finding.")]
HtmlOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")]


def note(message: str) -> None:
    """Progress and warnings go to standard error, which leaves standard output to the result."""
    console(stderr=True).print(plain(message), soft_wrap=True)


def exit_if_any_failed(checks: Sequence[CheckResult]) -> None:
    """Names each check that did not pass. One that could not be made does not fail the command."""
    for check, passed, message in checks:
        if not passed:
            outcome = "could not be checked" if passed is None else "failed"
            note(one_line(f"{check} {outcome}: {message}", 1000))
    if any(check.passed is False for check in checks):
        raise typer.Exit(1)


@contextmanager
def rare_garbage_collection(objects: int = 200_000) -> Iterator[None]:
    """A large input makes millions of objects and few cycles, so looking for cycles is mostly wasted."""
    atexit.register(gc.freeze)
    usual = gc.get_threshold()
    gc.set_threshold(objects)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def print_json(result: Mapping[str, Any]) -> None:
    """A value that is an iterator is written as a list, a part at a time, so it is never whole in memory."""
    output: Any = console().file
    output.flush()
    write = output.buffer.write  # UTF-8, whatever the terminal's encoding
    write(b"{")
    for place, (key, value) in enumerate(result.items()):
        write(b"%s\n  %s: " % (b"," if place else b"", _json(key)))
        if not isinstance(value, Iterator):
            write(_json(value))
            continue
        write(b"[")
        separator = b""
        while items := list(islice(value, 500)):
            write(separator + _json(items)[1:].removesuffix(b"\n  ]"))
            separator = b","
        write(b"\n  ]" if separator else b"]")
    write(b"\n}\n")
    output.flush()


def _json(value: Any) -> bytes:
    """Indented as a value of the outermost object."""
    style = orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    return orjson.dumps([value], option=style)[len(b"[\n  ") : -len(b"\n]")]
