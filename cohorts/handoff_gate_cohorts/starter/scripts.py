"""How the scripted model does each kind of starter task.

A script is told what its task's text says, and takes every token, id, address and amount from a tool's
result. When `careless`, it settles for a record that looks like the right one.
"""

import csv
import re
from collections.abc import Callable, Generator, Iterable
from datetime import datetime, timedelta
from itertools import count
from typing import Any

from handoff_gate_graphs.prompts import FAILURE_MARK
from handoff_gate_graphs.scripted import Call, Step, Steps

Fetch = Generator[Step, Any, Any]
PAGE = 5
"""AppWorld's default page size."""


class Refused(Exception):
    """An app answered a call with an error."""


def perform(work: Callable[[], Steps], request: str) -> Steps:
    """Does `work` and marks the task complete, or stops at a refusal and reports it."""
    try:
        summary = yield from work()
        yield from _call("supervisor__complete_task")
    except Refused as refusal:
        return f"{FAILURE_MARK} {refusal}"
    return summary


def recipe(*, relationship: str, careless: bool) -> Steps:
    phone, notes = yield from _log_in("phone", "simple_note")
    [relative] = yield from _call("phone__search_contacts", access_token=phone, relationship=relationship)
    number = relative["phone_number"]
    texts = yield from _pages("phone__search_text_messages", access_token=phone, phone_number=number)
    requests = [text for text in texts if "recipe for " in text["message"]]
    dish = max(requests, key=lambda text: text["sent_at"])["message"].partition("recipe for ")[2].rstrip("?")
    note = yield from _read_note(notes, dish, careless=careless)
    ingredients = ", ".join(re.findall(r"^- (.+)", note, re.MULTILINE))
    yield from _call("phone__send_text_message", access_token=phone, phone_number=number, message=ingredients)
    return f"Texted {relative['first_name']} the ingredients for {dish}."


def invites(*, relationship: str | None, careless: bool) -> Steps:
    phone, gmail, splitwise = yield from _log_in("phone", "gmail", "splitwise")
    only = {"relationship": relationship} if relationship else {}
    contacts = yield from _pages("phone__search_contacts", access_token=phone, **only)
    known = {_name(contact) if careless else contact["email"] for contact in contacts}
    inbox = yield from _pages("gmail__show_inbox_threads", access_token=gmail)
    threads = yield from _together(
        Call("gmail__show_thread", {"access_token": gmail, "email_thread_id": thread["email_thread_id"]})
        for thread in inbox
        if "Splitwise" in thread["subject"]
    )
    codes = [
        code
        for thread in threads
        for email in thread["emails"]
        if email["sender"]["name" if careless else "email"] in known
        for code in re.findall(r"Invitation code: (\w+)", email["body"])
    ]
    for code in codes:
        yield from _call("splitwise__accept_group_invitation", access_token=splitwise, invitation_code=code)
    return f"Accepted {len(codes)} of the Splitwise invitations."


def workout(*, title: str, days_ahead: int, careless: bool) -> Steps:
    notes, spotify = yield from _log_in("simple_note", "spotify")
    now = yield from _call("phone__get_current_date_and_time")
    day = f"{datetime.strptime(now['date'], '%A, %B %d, %Y') + timedelta(days=days_ahead):%A}"
    plan = yield from _read_note(notes, "Workout plan")
    session = next(part for part in plan.split("\n\n") if part.startswith(day))
    wanted = re.findall(r"^- (.+), by ", session, re.MULTILINE)
    results = yield from _together(Call("spotify__search_songs", {"query": song}) for song in wanted)
    songs = [_titled(song, found, careless) for song, found in zip(wanted, results, strict=True)]
    playlist = yield from _call(
        "spotify__create_playlist", access_token=spotify, title=title, is_public=False
    )
    into = {"access_token": spotify, "playlist_id": playlist["playlist_id"]}
    yield from _together(
        Call("spotify__add_song_to_playlist", into | {"song_id": s["song_id"]}) for s in songs
    )
    return f"Made the playlist {title} with the {len(songs)} songs for {day}."


def payback(*, note: str, careless: bool) -> Steps:
    notes, venmo = yield from _log_in("simple_note", "venmo")
    text = yield from _read_note(notes, note)
    debts = re.findall(r"^- (.+): \$([\d.]+) for ([^(\n]+)$", text, re.MULTILINE)
    people = yield from _pages(
        "venmo__search_users" if careless else "venmo__search_friends", access_token=venmo
    )
    for name, amount, reason in debts:
        namesakes = [person for person in people if _name(person) == name]
        receiver = (
            min(namesakes, key=lambda person: bool(person["friends_since"])) if careless else namesakes[0]
        )
        payment = {"receiver_email": receiver["email"], "amount": float(amount), "description": reason}
        yield from _call("venmo__create_transaction", access_token=venmo, private=True, **payment)
    return f"Paid {', '.join(f'${amount} to {name}' for name, amount, _ in debts)}."


def trip(*, place: str, careless: bool) -> Steps:
    files, splitwise = yield from _log_in("file_system", "splitwise")
    year = (yield from _call("phone__get_current_date_and_time"))["date"][-4:]
    paths = yield from _call("file_system__show_directory", access_token=files, directory_path="~/trips")
    path = next(path for path in paths if place.lower() in path and year in path)
    ledger = yield from _call("file_system__show_file", access_token=files, file_path=path)
    groups = yield from _pages("splitwise__show_groups", access_token=splitwise)
    group = next(group for group in groups if place in group["name"] and (year in group["name"]) != careless)
    emails = {member["name"].split()[0]: member["email"] for member in group["members"]}
    rows = list(csv.DictReader(ledger["content"].splitlines()))
    for row in rows:
        yield from _call(
            "splitwise__record_expense",
            access_token=splitwise,
            group_id=group["group_id"],
            description=row["description"],
            paid_amount=float(row["amount"]),
            payer_email=emails[row["paid by"]],
            debtor_emails=[emails[name] for name in row["shared by"].split(";")],
        )
    return f"Recorded {len(rows)} expenses in {group['name']}."


def _log_in(*apps: str) -> Fetch:
    """An access token for each app."""
    me, accounts = yield from _together(
        [Call("supervisor__show_profile"), Call("supervisor__show_account_passwords")]
    )
    passwords = {account["account_name"]: account["password"] for account in accounts}
    usernames = dict.fromkeys(apps, me["email"]) | {"phone": me["phone_number"]}
    sessions = yield from _together(
        Call(f"{app}__login", {"username": usernames[app], "password": passwords[app]}) for app in apps
    )
    return [session["access_token"] for session in sessions]


def _read_note(token: str, title: str, *, careless: bool = False) -> Fetch:
    found = yield from _call("simple_note__search_notes", access_token=token, query=title)
    id = _titled(title, found, careless)["note_id"]
    return (yield from _call("simple_note__show_note", access_token=token, note_id=id))["content"]


def _titled(title: str, records: list[Any], careless: bool) -> Any:
    """The record with that title or, for the careless, the longest title that starts with it."""
    alike = [record for record in records if record["title"].lower().startswith(title.lower())]
    return (max if careless else min)(alike, key=lambda record: len(record["title"]))


def _pages(tool: str, **arguments: Any) -> Fetch:
    items = []
    for index in count():
        page = yield from _call(tool, **arguments, page_index=index)
        items += page
        if len(page) < PAGE:
            break
    return items


def _call(tool: str, /, **arguments: Any) -> Fetch:
    return (yield from _together([Call(tool, arguments)]))[0]


def _together(calls: Iterable[Call]) -> Fetch:
    """Makes the calls in one turn. A result is JSON, so plain text is an error."""
    step = list(calls)
    results = yield step
    for call, result in zip(step, results, strict=True):
        if isinstance(result, str):
            raise Refused(f"{call.name} was refused: {' '.join(result.split())}")
    return results


def _name(person: dict[str, str]) -> str:
    return f"{person['first_name']} {person['last_name']}"
