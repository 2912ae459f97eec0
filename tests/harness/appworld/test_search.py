"""Tool search over AppWorld's real APIs."""

import json
import tomllib
from pathlib import Path

import pytest

from handoff_gate_graphs.toolbox import search_tool

pytestmark = pytest.mark.full

QUERIES = tomllib.loads(Path(__file__).with_name("search_queries.toml").read_text())


@pytest.mark.parametrize(("group", "count", "share"), [("tuning", 60, 0.95), ("held_out", 40, 0.9)])
async def test_the_needed_tool_is_among_the_results(open_task, group, count, share):
    async with open_task("trip_1") as environment:
        search = search_tool(environment.tools, "", bound=())
    missed = [
        query
        for query, needed in QUERIES[group].items()
        if needed not in [tool["name"] for tool in json.loads(await search.ainvoke({"query": query}))]
    ]
    assert len(QUERIES[group]) == count
    assert len(missed) <= count * (1 - share) + 1e-9, missed
