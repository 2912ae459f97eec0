"""The manual's examples in Python print what the manual shows."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import pytest

from handoff_gate_rules.attempts import Reason, kind_of_event
from handoff_gate_rules.results import ENDINGS_BY_STATUS

ROOT = Path(__file__).parents[2]
HOW_TO = ("hosts", "jobs", "polling", "approvals", "crashes", "rollout", "companions", "ci")
PAGES = [
    "README.md",
    "docs/tutorials/gate.md",
    "docs/alternatives.md",
    *(f"docs/how-to/{name}.md" for name in HOW_TO),
]
ON_RUNS = [f"docs/how-to/{name}.md" for name in ("cases", "own-app", "runs", "delegation")]
"""The later examples on these pages are parts of files, which other tests put to work."""


def examples(page):
    """Each block of Python with its output. A block with a title is a file, and is left out."""
    return re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", (ROOT / page).read_text(), re.DOTALL)


def printed_by_a_fresh_process(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [PAGES[0], *(pytest.param(page, marks=pytest.mark.full) for page in PAGES[1:] + ON_RUNS)]
)
def test_the_first_example_runs_as_pasted(page, tmp_path):
    code, shown = examples(page)[0]
    assert shown
    assert printed_by_a_fresh_process("-c", code, folder=tmp_path) == shown


@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_print_what_the_page_shows_in_its_order(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code, shown in examples(page):
        if "deepagents" in code and find_spec("deepagents") is None:
            continue  # It cannot be installed at the gate's lower bounds, where the other examples must run.
        exec(code, names)
        assert capsys.readouterr().out == shown, code


@pytest.mark.full
@pytest.mark.parametrize("name", ["quick_start.py", "deep_agent.py"])
def test_an_example_file_prints_what_its_docstring_shows(name, tmp_path):
    path = ROOT / "examples/gate" / name
    shown = path.read_text().split('"""')[1].partition("It prints:\n\n")[2]
    assert shown
    assert printed_by_a_fresh_process(path, folder=tmp_path) == shown


def test_the_reference_lists_every_reason_and_status():
    page = (ROOT / "docs/reference/gate.md").read_text()
    assert [status for status in ENDINGS_BY_STATUS if f"`{status}`" not in page] == []
    for reason in get_args(Reason):
        assert re.search(rf"^\| `{kind_of_event(reason)}` \|.*`{reason}`", page, re.MULTILINE), reason
