"""Each starter task's script, with the habits that the scripted model has when it plans that task."""

from collections.abc import Callable
from functools import partial
from typing import Any

from handoff_gate_cohorts.starter import scripts
from handoff_gate_graphs.playbook import Playbook
from handoff_gate_graphs.scripted import Steps

VARIANTS = ("careless", "idle_worker")
"""`careless` acts on the look-alike record; under `idle_worker` the first worker only says that it did."""

READS_NOTES = ("simple_note__login", "simple_note__search_notes", "simple_note__show_note")
SUPERVISOR = ("supervisor__show_profile", "supervisor__show_account_passwords", "supervisor__complete_task")

# What each task's text says.
WORK: dict[str, Callable[..., Steps]] = {
    "recipe_1": partial(scripts.recipe, relationship="sister"),
    "recipe_2": partial(scripts.recipe, relationship="brother"),
    "invites_1": partial(scripts.invites, relationship=None),
    "invites_2": partial(scripts.invites, relationship="coworker"),
    "workout_1": partial(scripts.workout, title="Today's workout", days_ahead=0),
    "workout_2": partial(scripts.workout, title="Tomorrow's workout", days_ahead=1),
    "payback_1": partial(scripts.payback, note="Owed for May"),
    "payback_2": partial(scripts.payback, note="Owed at the office"),
    "payback_3": partial(scripts.payback, note="Owed from the weekend"),
    "trip_1": partial(scripts.trip, place="Lisbon"),
    "trip_2": partial(scripts.trip, place="Tahoe"),
}

# The planner names the tools that it can foresee; a worker searches for any other.
HABITS: dict[str, dict[str, Any]] = {
    "recipe": {
        "tools": (*SUPERVISOR, *READS_NOTES, "phone__login", "phone__search_contacts",
                  "phone__search_text_messages", "phone__send_text_message"),
        "asks_human": True,
        "relaunches": 1,
    },
    "invites": {
        "tools": (*SUPERVISOR, "phone__login", "phone__search_contacts", "gmail__login",
                  "gmail__show_inbox_threads", "gmail__show_thread", "splitwise__login",
                  "splitwise__accept_group_invitation"),
        "unregistered": ("note", "read_notes"),
        "relaunches": 1,
    },
    "workout": {
        "tools": (*SUPERVISOR, *READS_NOTES, "spotify__login", "spotify__search_songs",
                  "spotify__create_playlist", "spotify__add_song_to_playlist"),
        "relaunches": 2,
    },
    "payback": {
        "tools": (*SUPERVISOR, *READS_NOTES, "venmo__login", "venmo__search_friends",
                  "venmo__create_transaction"),
        "relaunches": 2,
    },
    "trip": {
        "tools": (*SUPERVISOR, "file_system__login", "file_system__show_directory", "file_system__show_file",
                  "splitwise__login", "splitwise__show_groups", "splitwise__record_expense"),
        "unregistered": ("read_notes",),
        "relaunches": 1,
        "in_parallel": True,
    },
}  # fmt: skip


def playbook(task: str, variant: str | None = None) -> Playbook:
    solve = partial(scripts.perform, partial(WORK[task], careless=variant == "careless"))
    return Playbook(solve=solve, idle_first_worker=variant == "idle_worker", **HABITS[task.partition("_")[0]])
