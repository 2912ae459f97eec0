"""Plays a script straight against an AppWorld environment's tools, with no agent between."""

import json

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
