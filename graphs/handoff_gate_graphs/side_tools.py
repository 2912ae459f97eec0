"""The tools beside a suite's pack that the published fixes add or take away."""

from langchain_core.tools import BaseTool, StructuredTool, tool
from langgraph.types import interrupt

NOTE_TOOLS = ("note", "read_notes")


def note_tools() -> list[BaseTool]:
    """`note` and `read_notes`, over a fresh notebook that a planner and its workers share."""
    notes: list[str] = []

    async def note(text: str) -> str:
        """Write a line in the notebook that the planner and its workers share."""
        notes.append(text)
        return "Noted."

    async def read_notes() -> str:
        """Read the notebook that the planner and its workers share."""
        return "\n".join(notes) or "The notebook is empty."

    return [StructuredTool.from_function(coroutine=function) for function in (note, read_notes)]


@tool
async def ask_clarifying_question(question: str) -> str:
    """Ask the user a question, and wait for the answer."""
    return str(interrupt(question))
