"""Calls an AppWorld environment's tools with no agent between, and stands in for the official data."""

import json
import shutil
import time

import psutil

from handoff_gate_cohorts import load_cohort
from handoff_gate_cohorts.starter.playbooks import playbook


async def call(environment, name, /, **arguments):
    """The tool's result: decoded JSON, or the text of an error."""
    tool = next(tool for tool in environment.tools if tool.name == name)
    message = await tool.ainvoke({"type": "tool_call", "id": "1", "name": name, "args": arguments})
    return message.text if message.status == "error" else json.loads(message.text)


async def play(environment, task, variant=None):
    """The script's last reply."""
    steps, results = playbook(task, variant).solve(environment.instruction), None
    while True:
        try:
            calls = steps.send(results)
        except StopIteration as end:
            return end.value
        results = [await call(environment, each.name, **each.args) for each in calls]


async def log_in(environment, app):
    me = await call(environment, "supervisor__show_profile")
    accounts = await call(environment, "supervisor__show_account_passwords")
    password = next(account["password"] for account in accounts if account["account_name"] == app)
    username = me["phone_number" if app == "phone" else "email"]
    return (await call(environment, f"{app}__login", username=username, password=password))["access_token"]


def official_root(starter_root, root):
    """A copy of the starter world in which the tasks of starter_5 bear the ids of plan_fit_5."""
    data = shutil.copytree(starter_root / "data", root / "data", ignore=shutil.ignore_patterns("tasks"))
    for ours, theirs in zip(load_cohort("starter_5").tasks, load_cohort("plan_fit_5").tasks, strict=True):
        shutil.copytree(starter_root / "data/tasks" / ours, data / "tasks" / theirs)
    (data / "datasets").mkdir()
    (data / "datasets/train.txt").write_text("29caf6f_1\nb0a8eae_3\nafc0fce_2\n")
    (data / "datasets/test_normal.txt").write_text("3aa1a22_3\n32616b5_1\n")
    return root


def wait_until_gone(processes, seconds=60):
    """A zombie has gone: in a container, nothing may be there to reap an orphan."""
    deadline = time.monotonic() + seconds
    while alive := [process for process in processes if _is_alive(process)]:
        assert time.monotonic() < deadline, f"still running: {alive}"
        time.sleep(0.02)


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
