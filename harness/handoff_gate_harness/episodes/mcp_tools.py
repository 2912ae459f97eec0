"""Tools from the MCP servers that a cohort names. Each episode has sessions of its own."""

import asyncio
import json
import os
import re
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from hashlib import sha256
from string import Template
from threading import Thread
from typing import Any, TextIO, cast

from langchain_core.tools import BaseTool

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_evals.display.formats import plain
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.secrets import Secrets, first_cause, scrub_any

START_SECONDS = 120
LONGEST_NAME = 64
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp")


@asynccontextmanager
async def mcp_tools(cohort: Cohort, wanted: bool = True) -> AsyncIterator[list[BaseTool]]:
    async with AsyncExitStack() as sessions:
        tools: list[BaseTool] = []
        for name in cohort.mcp if wanted else ():
            tools += await sessions.enter_async_context(_connected(cohort, name))
        if repeated := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise InputError(f"Two MCP servers have a tool named '{repeated[0]}'; keep one of them.")
        taken = {tool.name for tool in tools}
        for tool in tools:  # The server is still called with its own name for the tool.
            tool.name = legal_name(tool.name, taken)
            taken.add(tool.name)
            tool.args_schema = {"properties": {}, **cast(dict[str, Any], tool.args_schema)}
        yield tools


def legal_name(name: str, taken: Collection[str]) -> str:
    """A name that OpenAI, Anthropic and Gemini all accept. MCP also allows dots, and 128 characters."""
    legal = re.sub(r"[^A-Za-z0-9_-]|^(?![A-Za-z_])(?=[0-9-])", "_", name)
    if len(legal) <= LONGEST_NAME and (legal == name or legal not in taken):
        return legal
    return f"{legal[: LONGEST_NAME - 9]}_{sha256(name.encode()).hexdigest()[:8]}"


async def check_mcp_servers(cohort: Cohort) -> None:
    """Starts each server once, so that one with no tools stops the run before it begins."""
    try:
        async with mcp_tools(cohort):
            pass
    except ExceptionGroup as group:
        raise first_cause(group) from None


@asynccontextmanager
async def _connected(cohort: Cohort, name: str) -> AsyncIterator[list[BaseTool]]:
    try:
        from langchain_mcp_adapters.tools import load_mcp_tools
    except ImportError:
        raise InputError("This cohort uses MCP servers; install handoff-gate with its mcp extra.") from None

    connection, tools, secrets = _connection(cohort, name), None, Secrets(cohort.mcp)
    try:  # around the whole session, since a failed HTTP request shows only as that closes
        async with _session(connection) as session:
            async with asyncio.timeout(START_SECONDS):
                await session.initialize()
                tools = await load_mcp_tools(
                    session, tool_interceptors=[partial(_blaming_the_server, cohort.retry.timeout, secrets)]
                )
            if not tools:
                raise InputError(f"MCP server '{name}' lists no tools; mend it, or remove [mcp.{name}].")
            yield tools
    except Exception as error:
        if tools is not None:
            raise
        cause = secrets.describe(error)
        raise InfrastructureError(
            f"MCP server '{name}' did not start ({cause}); check [mcp.{name}]."
        ) from None


@asynccontextmanager
async def _session(connection: Any) -> AsyncIterator[Any]:
    """The adapters would let a command write to the terminal, where a server logs its tools' errors."""
    from langchain_mcp_adapters.sessions import create_session
    from mcp import ClientSession, StdioServerParameters, stdio_client

    if connection["transport"] != "stdio":
        async with create_session(connection) as session:
            yield session
        return
    reading, writing = os.pipe()
    Thread(target=_pass_on, args=(reading, sys.stderr), daemon=True).start()
    with os.fdopen(writing, "w") as log:
        async with (
            stdio_client(StdioServerParameters(**connection), errlog=log) as streams,
            ClientSession(*streams, **connection.get("session_kwargs", {})) as session,
        ):
            yield session


def _pass_on(descriptor: int, output: TextIO) -> None:
    with os.fdopen(descriptor, errors="replace") as log:
        for line in log:
            output.write(plain(scrub_any(line)))


async def _blaming_the_server(
    seconds: float, secrets: Secrets, request: Any, handler: Callable[[Any], Awaitable[Any]]
) -> Any:
    """A tool's own failure is a result. Of the exceptions, only invalid parameters are the agent's."""
    from mcp import McpError, types

    try:
        async with asyncio.timeout(seconds):
            return _readable(await handler(request))
    except Exception as error:
        if isinstance(error, McpError) and error.error.code == types.INVALID_PARAMS:
            return types.CallToolResult(
                content=[types.TextContent(type="text", text=str(error))], isError=True
            )
        raise InfrastructureError(f"An MCP server failed: {secrets.describe(error)}") from None


def _readable(result: Any) -> Any:
    """Keeps text and usual images. Providers refuse sound, other files, links and empty text in a result."""
    from mcp.types import TextContent

    blocks = []
    for block in result.content:
        part = block.resource if block.type == "resource" else block
        if block.type == "resource_link":
            blocks.append(TextContent(type="text", text=f"{block.name}: {block.uri}"))
        elif hasattr(part, "text"):
            blocks += [block] if part.text.strip() else []
        elif part.mimeType in _IMAGE_TYPES and not result.isError:
            blocks.append(block)
        else:
            blocks.append(TextContent(type="text", text=f"[{part.mimeType or 'Data'} that cannot be shown]"))
    data = json.dumps(result.structuredContent) if result.structuredContent and not blocks else "(no output)"
    return result.model_copy(update={"content": blocks or [TextContent(type="text", text=data)]})


def _connection(cohort: Cohort, name: str) -> Any:
    try:
        table = _expanded(cohort.mcp[name])
    except (KeyError, ValueError) as error:
        raise InputError(f"[mcp.{name}] uses ${{...}} with no value ({error}); set that variable.") from None
    if "url" in table:
        return {"transport": "streamable_http", **table}
    if "command" not in table:
        raise InputError(f"[mcp.{name}] has neither command nor url; add one.")
    here = cohort.folder if cohort.folder and cohort.folder.is_dir() else None
    command = sys.executable if table["command"] == "python" else table["command"]
    return {"transport": "stdio", "args": [], "cwd": here, **table, "command": command}


def _expanded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    return Template(value).substitute(os.environ) if isinstance(value, str) and "${" in value else value
