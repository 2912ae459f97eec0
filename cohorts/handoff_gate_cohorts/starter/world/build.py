"""Generates the starter world under ./data, laid out as AppWorld's official data is.

This script runs in AppWorld's side environment. What it writes derives from AppWorld's protected code, so
it stays in the user's cache and must not be published.
"""

import gc
import hashlib
import json
import shutil
import tomllib
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from appworld.api_docs import prepare_api_docs
from appworld.apps import get_all_apps
from appworld.apps.api_lib import CompanyNotifier, save_local_dbs, set_local_dbs
from appworld.apps.model_lib import CachedDBHandler
from appworld.common.constants import DB_VERSION
from appworld.common.utils import freeze_time, import_models_module

SOURCE, DATA = Path(__file__).parent, Path("data")
WORLD = tomllib.loads((SOURCE / "apps.toml").read_text(encoding="utf-8"))
TASKS = tomllib.loads((SOURCE / "tasks.toml").read_text(encoding="utf-8"))
TODAY: datetime = WORLD["today"]
ACCOUNT_APPS = get_all_apps(skip_admin=True, skip_api_docs=True, skip_supervisor=True)


@dataclass(frozen=True)
class Person:
    id: int
    """The same in every app, since accounts are made in one order."""
    details: dict[str, str]
    relationship: str | None

    @classmethod
    def of(cls, id: int, name: str, email: str, relationship: str | None = None) -> "Person":
        first, last = name.split()
        details = {"first_name": first, "last_name": last, "email": email, "phone_number": f"20255501{id:02}"}
        return cls(id, details, relationship)

    def password(self, app: str) -> str:
        return hashlib.sha256(f"{app} {self.id}".encode()).hexdigest()[:10]


PEOPLE = {key: Person.of(id, **person) for id, (key, person) in enumerate(WORLD["people"].items(), start=1)}
ME = PEOPLE[WORLD["supervisor"]]
CONTACTS = [person for person in PEOPLE.values() if person.relationship]


def add(table: str, /, **fields: Any) -> int:
    app, model = table.split(".")
    return int(getattr(import_models_module(app), model).create_save(**fields).id)


def hours_before_today(items: list[Any]) -> list[tuple[datetime, Any]]:
    return [(TODAY - timedelta(hours=len(items) - index), item) for index, item in enumerate(items)]


def seed_accounts() -> None:
    for app in ACCOUNT_APPS:
        columns = import_models_module(app).User.__fields__
        for person in PEOPLE.values():
            account = person.details | {"password": person.password(app), "verified": True}
            account["venmo_balance"] = WORLD["venmo"]["balance"]
            add(f"{app}.User", **{name: value for name, value in account.items() if name in columns})
    for app in ACCOUNT_APPS:  # an API that sends a company's e-mail crashes without its sender
        CompanyNotifier(app).create_accounts()
    birthday = "1991-03-14"
    # Admin wants first names to be unique, so it knows only those whom a judge looks up there.
    for person in (ME, *(person for person in CONTACTS if person.relationship in ("sister", "brother"))):
        add(
            "admin.MainUser",
            **person.details,
            birthday=birthday,
            sex="male" if person.relationship == "brother" else "female",
        )
    supervisor = add("supervisor.Supervisor", **ME.details, birthday=birthday, sex="female")
    for app in ACCOUNT_APPS:
        add(
            "supervisor.AccountPassword",
            supervisor_id=supervisor,
            account_name=app,
            password=ME.password(app),
        )


def seed_phone() -> None:
    for person in CONTACTS:
        add("phone.Contact", user_id=ME.id, **person.details, relationships=[person.relationship])
    for when, (key, message) in hours_before_today(WORLD["phone"]["texts"]):
        sender = PEOPLE[key].id
        text = add(
            "phone.GlobalTextMessage", sender_id=sender, receiver_id=ME.id, message=message, created_at=when
        )
        for user in (sender, ME.id):
            add("phone.UserTextMessage", global_text_message_id=text, user_id=user, created_at=when)


def seed_notes_and_files() -> None:
    for title, content in WORLD["simple_note"].items():
        add("simple_note.Note", user_id=ME.id, title=title, content=content)
    home = f"/home/{ME.details['first_name'].lower()}/"
    folders = sorted({path.rpartition("/")[0] + "/" for path in WORLD["file_system"]})
    for folder in ("", *folders):
        add("file_system.Directory", user_id=ME.id, path=home + folder)
    for path, content in WORLD["file_system"].items():
        add("file_system.File", user_id=ME.id, path=home + path, content=content)


def seed_venmo() -> None:
    for person in CONTACTS:
        add("venmo.Friendship", user_id=ME.id, friend_id=person.id)
        add("venmo.Friendship", user_id=person.id, friend_id=ME.id)


def seed_splitwise() -> None:
    for name, group in WORLD["splitwise"].items():
        members = [PEOPLE[key].id for key in group["members"]]
        id = add("splitwise.Group", user_id=members[0], name=name, invitation_code=group["code"])
        for member in members:
            add("splitwise.GroupMember", group_id=id, user_id=member)


def seed_gmail() -> None:
    for when, mail in hours_before_today(WORLD["gmail"]["inbox"]):
        if group := mail.get("invitation"):
            code = WORLD["splitwise"][group]["code"]
            subject, body = f"Join {group} on Splitwise", f"I made a group for us. Invitation code: {code}"
        else:
            subject, body = mail["subject"], mail["body"]
        sender = PEOPLE[mail["from"]].id
        email = add(
            "gmail.Email",
            sender_id=sender,
            recipient_ids=[ME.id],
            subject=subject,
            body=body,
            created_at=when,
        )
        shared = {"email_ids": [email], "created_at": when, "updated_at": when}
        shared["global_email_thread_id"] = add("gmail.GlobalEmailThread", **shared)
        add("gmail.UserEmailThread", user_id=ME.id, incoming=True, outgoing=False, **shared)
        add("gmail.UserEmailThread", user_id=sender, incoming=False, outgoing=True, **shared)


def seed_spotify() -> None:
    for name, titles in WORLD["spotify"].items():
        artist = add("spotify.Artist", name=name, genre="rock")
        release = {"artist_ids": [artist], "release_date": datetime(2021, 6, 4), "genre": "rock"}
        album = add("spotify.Album", title=f"The Best of {name}", **release)
        for title in titles:
            add("spotify.Song", title=title, album_id=album, duration=180 + 3 * len(title), **release)
    add("spotify.MusicPlayer", user_id=ME.id)  # or looking at the player would create it, which is a change


def seed_api_docs() -> None:
    for app in get_all_apps(skip_admin=True):
        docs = prepare_api_docs(app)
        for doc in docs:
            add("api_docs.ApiDoc", app_name_=app, **{key: doc[key] for key in doc if key != "app_name"})
        files = {doc["api_name"]: doc | {"canary_string": ""} for doc in docs}
        write(DATA / f"api_docs/standard/{app}.json", files)


def write_task(id: str, task: dict[str, Any]) -> None:
    folder, database = DATA / "tasks" / id, f":memory:{id}"
    set_local_dbs(database, str(DATA / "base_dbs"), app_names=get_all_apps())
    add("supervisor.Task", supervisor_id=1, instruction=task["instruction"])
    save(database, folder / "dbs", "changes")
    specs = {"instruction": task["instruction"], "supervisor": ME.details, "datetime": TODAY.isoformat()}
    write(folder / "specs.json", specs | {"db_version": DB_VERSION})
    truth = {
        "answer": None,
        "test_data": None,
        "public_data": {},
        "private_data": {"scenario": id.partition("_")[0], "expected": task["expected"]},
        # AppWorld's loader needs the three counts, which describe reference solutions that we do not have.
        "metadata": {"mode": "minimal", "difficulty": 2}
        | dict.fromkeys(("num_apps", "num_apis", "num_solution_code_lines")),
    }
    for name, content in truth.items():
        write(folder / f"ground_truth/{name}.json", content)
    shutil.copy(SOURCE / "judges.py", folder / "ground_truth/evaluation.py")


def save(database: str, folder: Path, format: str) -> None:
    save_local_dbs(database, str(folder), format=format, app_names=get_all_apps())
    CachedDBHandler.reset()


def write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")


def main() -> None:
    gc.disable()  # a short life, much of it spent importing
    set_local_dbs(":memory:base", app_names=get_all_apps(), create=True)
    seed_api_docs()
    with freeze_time(TODAY - timedelta(days=30)):
        seed_accounts()
        seed_phone()
        seed_notes_and_files()
        seed_venmo()
        seed_splitwise()
        seed_gmail()
        seed_spotify()
    save(":memory:base", DATA / "base_dbs", "full")
    for id, task in TASKS.items():
        write_task(id, task)


if __name__ == "__main__":
    main()
