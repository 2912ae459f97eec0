"""The same work for Inspect AI, with its default log and no display. Runs in an environment of its own."""

import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool

episodes, turns, jobs = map(int, sys.argv[1:4])


@tool
def lookup():
    async def execute(key: str) -> str:
        """Look a key up.

        Args:
            key: The key.
        """
        return f"{key}: {'value ' * 30}"

    return execute


def answer(messages, *_):
    done = sum(message.role == "tool" for message in messages)
    if done < turns:
        output = ModelOutput.for_tool_call("mockllm/model", "lookup", {"key": f"k{done}"})
    else:
        output = ModelOutput.from_content("mockllm/model", "done")
    output.usage = ModelUsage(input_tokens=100, output_tokens=10, total_tokens=110)
    return output


task = Task(
    dataset=[Sample(f"Task {n}", target="done") for n in range(episodes)],
    solver=[use_tools(lookup()), generate()],
    scorer=includes(),
)
model = get_model("mockllm/model", custom_outputs=answer)
[log] = eval(task, model=model, max_connections=jobs, log_dir=sys.argv[4], display="none")
assert log.results.scores[0].metrics["accuracy"].value == 1, log.error
assert log.stats.model_usage["mockllm/model"].total_tokens == 110 * episodes * (turns + 1)
