"""A tool that runs in this process, described by a benchmark's own JSON schema."""

import threading
from collections.abc import Callable
from typing import Any

from langchain_core.tools import BaseTool

# Backends are not thread-safe, and a synchronous graph runs parallel calls in threads.
_one_at_a_time = threading.Lock()


class LocalTool(BaseTool):
    """Passes the model's arguments to `function` untouched. A ToolException becomes the tool's error."""

    function: Callable[[dict[str, Any]], str]
    handle_tool_error: bool = True

    def _run(self, /, **arguments: Any) -> str:
        with _one_at_a_time:
            return self.function(arguments)

    async def _arun(self, /, **arguments: Any) -> str:
        return self._run(**arguments)
