"""Every patch that the harness makes to another package, and every private name that it uses of one.

Patches are made inside `patching()`, and undone when the last such block ends. Outside a run the
replacements only pass the call on. Only the output filter and the variables reach other threads.
"""

import asyncio
import http.client
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial, reduce, wraps
from importlib import import_module
from importlib.util import find_spec
from threading import RLock
from types import ModuleType
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.tools import BaseTool

from handoff_gate_evals.errors import InputError

_lock = RLock()
_open_blocks = 0
_undo: dict[tuple[object, str], Callable[[], object]] = {}
_unlisted_clients: dict[str, object] = {}


@contextmanager
def patching() -> Iterator[None]:
    """Blocks may nest and overlap, as a run's and its episodes' do."""
    global _open_blocks
    with _lock:
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            while _undo and not _open_blocks:
                _undo.popitem()[1]()


def private(owner: Any, name: str) -> Any:
    """An attribute that its package does not promise to keep."""
    try:
        return getattr(owner, name)
    except AttributeError:
        kind = owner if isinstance(owner, type | ModuleType) else type(owner)
        package = getattr(kind, "__module__", kind.__name__).partition(".")[0]
        raise InputError(
            f"handoff-gate needs {kind.__name__}.{name}, which this version of {package} does not have; "
            f"upgrade handoff-gate, or install an earlier {package}."
        ) from None


def _patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replaces a function of another package until the outermost `patching` block ends.

    `replacement` is called with the original, and then with the call's own arguments.
    """
    with _lock:
        assert _open_blocks, "Nothing would undo this patch."
        if (owner, name) in _undo:
            return
        original, was_inherited = private(owner, name), name not in vars(owner)

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        def undo() -> None:
            if vars(owner).get(name) is not patched:
                return  # Somebody else has patched it since, and their patch is not ours to remove.
            if was_inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        setattr(owner, name, patched)
        _undo[owner, name] = undo


def divert_models(stand_in: Callable[[BaseChatModel], Any]) -> None:
    """Gives each chat model's call to `stand_in(model)`, unless that is None.

    LangChain has no hook that can answer a call in the model's place and also retry it. A stream arrives as
    one piece, so that a broken one can be retried before the graph sees any of it.
    """

    def generate(original: Any, model: BaseChatModel, /, *args: Any, **kwargs: Any) -> Any:
        other = stand_in(model)
        return other._generate(*args, **kwargs) if other else original(model, *args, **kwargs)

    def agenerate(original: Any, model: BaseChatModel, /, *args: Any, **kwargs: Any) -> Any:
        other = stand_in(model)
        return other._agenerate(*args, **kwargs) if other else original(model, *args, **kwargs)

    def stream(original: Any, model: BaseChatModel, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if stand_in(model):
            yield _as_chunk(model.invoke(*args, **kwargs))
        else:
            yield from original(model, *args, **kwargs)

    async def astream(
        original: Any, model: BaseChatModel, /, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        if stand_in(model):
            yield _as_chunk(await model.ainvoke(*args, **kwargs))
        else:
            async for chunk in original(model, *args, **kwargs):
                yield chunk

    _patch(BaseChatModel, "_generate_with_cache", generate)
    _patch(BaseChatModel, "_agenerate_with_cache", agenerate)
    _patch(BaseChatModel, "stream", stream)
    _patch(BaseChatModel, "astream", astream)


def _as_chunk(reply: AIMessage) -> AIMessageChunk:
    return AIMessageChunk(**{**vars(reply), "type": "AIMessageChunk"}, chunk_position="last")


def check_model_calls(check: Callable[[], None]) -> None:
    """Calls `check`, which may raise, before each chat model's call."""
    for name in ("generate", "agenerate", "_should_stream"):  # A stream passes only the last.
        _patch(BaseChatModel, name, partial(_checked, check))


def check_remote_graphs(check: Callable[[], None]) -> None:
    """The same before each run of a graph on a server. `invoke` streams too."""
    for name in ("stream", "astream"):
        _patch(import_module("langgraph.pregel.remote").RemoteGraph, name, partial(_checked, check))


def _checked(check: Callable[[], None], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    check()
    return original(*args, **kwargs)


def divert_tools(
    choose: Callable[[BaseTool, Any, str | None, Any], AbstractContextManager[BaseTool]],
) -> None:
    """Runs the tool that `choose(tool, arguments, call id, config)` gives, inside its block."""

    def run(original: Any, tool: BaseTool, /, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        with choose(tool, tool_input, kwargs.get("tool_call_id"), kwargs.get("config")) as chosen:
            return original(chosen, tool_input, *args, **kwargs)

    async def arun(original: Any, tool: BaseTool, /, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        with choose(tool, tool_input, kwargs.get("tool_call_id"), kwargs.get("config")) as chosen:
            return await original(chosen, tool_input, *args, **kwargs)

    _patch(BaseTool, "run", run)
    _patch(BaseTool, "arun", arun)


def with_body(tool: BaseTool, body: Callable[[], Any]) -> BaseTool:
    """A copy of a tool that has its name, schema and callbacks, and runs `body` in place of its code."""

    def run(*_: Any, **__: Any) -> Any:
        return body()

    async def arun(*_: Any, **__: Any) -> Any:
        return body()

    copy = tool.model_copy(update={"response_format": "content"})
    for name, replacement in (("_run", run), ("_arun", arun)):
        private(tool, name)  # If LangChain no longer calls it, the real tool would run.
        vars(copy)[name] = replacement
    return copy


def keep_context_in_pools(is_wanted: Callable[[], object]) -> None:
    """A plain thread pool drops the context, and with it an episode's meter and trace."""

    def submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = partial(copy_context().run, function) if is_wanted() else function
        return original(pool, function, *args, **kwargs)

    _patch(ThreadPoolExecutor, "submit", submit)


def watch_requests(note: Callable[[str, str, Any], None]) -> None:
    """Tells `note` the method, address and body of each HTTP request, before it is sent."""

    def begin(original: Any, client: Any, method: Any, url: Any, *args: Any, **kwargs: Any) -> Any:
        bodies = (*args[:1], *map(kwargs.get, ("body", "content", "data", "json")))
        note(str(method).upper(), str(url), next((each for each in bodies if each is not None), None))
        return original(client, method, url, *args, **kwargs)

    for owner, name in _request_starts():
        _patch(owner, name, begin)


@cache
def _request_starts() -> list[tuple[type, str]]:
    """The methods that all of a library's requests pass. requests and botocore go through urllib3."""
    starts: list[tuple[type, str]] = [(http.client.HTTPConnection, "request")]
    if not import_module("urllib3").__version__.startswith("1."):  # Version 1 calls the method above.
        starts.append((import_module("urllib3.connection").HTTPConnection, "request"))
    for library, kind in (("httpx", "Request"), ("httpx2", "Request"), ("aiohttp", "ClientRequest")):
        if find_spec(library):
            starts.append((getattr(import_module(library), kind), "__init__"))
    return starts


def watch_loop(loop: asyncio.AbstractEventLoop, new_watch: Callable[[], Any]) -> None:
    """Sends the loop's polls and callbacks through a watch. A subclass could not do so for Dask's loop."""
    if isinstance(loop, asyncio.BaseEventLoop) and (loop, "call_at") not in _undo:
        watch = new_watch()
        _patch(private(loop, "_selector"), "select", watch.poll)
        _patch(loop, "call_at", watch.call_at)
        _patch(loop, "call_soon", watch.call_soon)
        _patch(loop, "call_soon_threadsafe", watch.call_soon)
        _undo[loop, "watch"] = watch.close


def handle_signal(number: int, handler: Callable[..., None]) -> None:
    def restore(before: Any) -> None:
        with suppress(ValueError):  # Only the main thread may, and a run in another can be the last to end.
            signal.signal(number, before or signal.SIG_DFL)

    _undo.setdefault((signal, str(number)), partial(restore, signal.signal(number, handler)))


def set_variable(name: str, value: str) -> None:
    """Sets a variable of the environment, for a library that can be told nothing in any other way."""
    before = os.environ.get(name)
    remove = partial(os.environ.pop, name, None)
    _undo.setdefault((os, name), remove if before is None else partial(os.environ.update, {name: before}))
    os.environ[name] = value


def filter_output(clean: Callable[[str], str]) -> None:
    """Passes all that is printed or logged through `clean`.

    The streams are patched and not replaced, since loggers and consoles hold on to those that they found.
    """
    _patch(logging.Formatter, "format", lambda original, *args, **kwargs: clean(original(*args, **kwargs)))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "__dict__"):  # A program with no console has None.
            _patch(stream, "write", lambda original, text: original(clean(text)))


def mute_langfuse(is_muted: Callable[[], bool]) -> None:
    """While `is_muted`, Langfuse's clients queue no span, score or file. It has no switch for a live one."""

    def queue(original: Any, /, *args: Any, **kwargs: Any) -> None:
        if not is_muted():
            original(*args, **kwargs)

    for name in ("on_start", "on_end"):
        _patch(_of_langfuse("_client.span_processor.LangfuseSpanProcessor"), name, queue)
    _patch(_of_langfuse("Langfuse"), "create_score", queue)
    _patch(_of_langfuse("_task_manager.media_manager.MediaManager"), "_process_media", queue)


def mute_langsmith() -> None:
    """Reaches the threads and child processes that `tracing_context` does not. LangSmith caches variables."""
    forget_variables = private(private(import_module("langsmith.utils"), "get_env_var"), "cache_clear")
    _undo.setdefault((os, "LangSmith's cache"), forget_variables)
    set_variable("LANGSMITH_TRACING_V2", "false")  # It outranks the other switches.
    forget_variables()


def _of_langfuse(path: str) -> Any:
    return reduce(private, path.split("."), import_module("langfuse"))


@contextmanager
def langfuse_client_listed(public_key: str) -> Iterator[None]:
    """Langfuse knows of this client only within the block.

    Beside a second client, an app's own `CallbackHandler()` and `@observe` would record nothing.
    """
    clients = _of_langfuse("_client.resource_manager.LangfuseResourceManager._instances")
    with _lock:
        clients.update(_unlisted_clients)
        try:
            yield
        finally:
            if public_key in clients:
                _unlisted_clients[public_key] = clients.pop(public_key)


def model_kind(model: BaseChatModel) -> str:
    """LangChain's name for a class of models, such as `openai-chat`."""
    return str(private(model, "_llm_type"))


def traced_settings(model: BaseChatModel, *args: Any, **kwargs: Any) -> Any:
    """What a model tells tracers about itself, such as `ls_provider` and `ls_model_name`."""
    return private(model, "_get_ls_params")(*args, **kwargs)


def untraced_call(model: BaseChatModel, *, is_async: bool) -> Any:
    """The model's method that streams where it is set to, and leaves tracing to its caller."""
    return private(model, "_agenerate_with_cache" if is_async else "_generate_with_cache")


def uses_chat_completions(model: BaseChatModel, options: Any) -> bool:
    """Whether this is an OpenAI model that would send a request with `options` to the older endpoint."""
    return hasattr(model, "use_responses_api") and not private(model, "_use_responses_api")(options)
