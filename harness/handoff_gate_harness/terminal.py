"""The command's own output, kept apart from whatever else its process prints.

A user's code prints, logs and starts processes. The only thing that all of these share is the process's two
output descriptors, so those are led into a pipe, and what comes out of it is cleaned.
"""

import atexit
import codecs
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Semaphore, Thread
from traceback import format_exception
from typing import TextIO

from rich.console import Console

from handoff_gate_evals.display.formats import plain
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.errors import InfrastructureError

_MARK = "\0handoff-gate: caught up\n"
_CHUNK_BYTES = 2**16
_CATCH_UP_SECONDS = 5


class _OutputFilter:
    def __init__(self, scrub: Callable[[str], str]) -> None:
        self.stdout, self.stderr = (_console(_copy(stream)) for stream in (sys.stdout, sys.stderr))
        self._scrub, self._marks = scrub, Semaphore(0)
        self._reading, self._writing = os.pipe()
        sys.stdout, sys.stderr = (_led_into(self._writing, stream) for stream in (sys.stdout, sys.stderr))
        Thread(target=self._pass_on, daemon=True).start()

    def catch_up(self) -> None:
        for stream in (sys.stdout, sys.stderr, self.stdout.file):
            with suppress(OSError, ValueError):
                stream.flush()
        os.write(self._writing, _MARK.encode())
        self._marks.acquire(timeout=_CATCH_UP_SECONDS)

    def _pass_on(self) -> None:
        """Half a line may hold half a secret, so it waits, unless it ends in a space as a prompt does."""
        decoder, rest = codecs.getincrementaldecoder("utf-8")("replace"), ""
        while chunk := os.read(self._reading, _CHUNK_BYTES):
            text = rest + decoder.decode(chunk)
            is_prompt = text.endswith(" ") and len(chunk) < _CHUNK_BYTES // 16
            end = len(text) if is_prompt else max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
            whole, rest = text[:end], text[end:]
            with suppress(OSError, SystemExit):  # With nobody listening, writers must still not be blocked.
                said = self._scrub(whole.replace(_MARK, "")).replace("\r\n", "\n").replace("\r", "\n")
                self.stderr.out(plain(said), end="")
            for _ in range(whole.count(_MARK)):
                self._marks.release()


_guard: _OutputFilter | None = None


def guard_output() -> None:
    """From now on, all that is not written through `console` goes to standard error, without secrets.

    It lasts as long as the process, since a user's threads and exit handlers can print after the result.
    """
    global _guard
    from handoff_gate_harness.secrets import scrub_any

    if not _guard and sys.stdout and sys.stderr and sys.stdout is sys.__stdout__:  # or a caller captures it
        _guard = _OutputFilter(scrub_any)
        atexit.register(catch_up)


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Keeps secrets out of prints, logs and our errors within the block, for callers from Python.

    The descriptors belong to the calling program, so what a child process writes to them is not seen.
    """
    from handoff_gate_harness import compat
    from handoff_gate_harness.secrets import scrub_any

    with compat.patching():
        compat.filter_output(scrub_any)
        try:
            yield
        except (InputError, InfrastructureError) as error:
            if scrub_any(with_causes := "".join(format_exception(error))) == with_causes:
                raise
            raise type(error)(scrub_any(str(error))) from None


def catch_up() -> None:
    """Waits until all that has been printed has been passed on."""
    if _guard:
        _guard.catch_up()


def console(*, stderr: bool = False) -> Console:
    """The real standard output or error. Markup is off, so that text from files and models stays text."""
    catch_up()
    if _guard:
        return _guard.stderr if stderr else _guard.stdout
    return _console(None, stderr=stderr)


def _led_into(pipe: int, stream: TextIO) -> TextIO:
    """The old stream will not do, since it may believe that it is a file and can seek."""
    descriptor = os.dup2(pipe, stream.fileno())
    return os.fdopen(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)


def _copy(stream: TextIO) -> TextIO:
    stream.flush()
    return os.fdopen(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="replace")


def _console(file: TextIO | None, *, stderr: bool = False) -> Console:
    """Rich asks the standard descriptors for the terminal's width, and they are a pipe by now."""
    is_measured = file and file.isatty() and "COLUMNS" not in os.environ
    width = os.get_terminal_size(file.fileno()).columns if file and is_measured else None
    return Console(file=file, stderr=stderr, width=width or None, markup=False, highlight=False, emoji=False)
