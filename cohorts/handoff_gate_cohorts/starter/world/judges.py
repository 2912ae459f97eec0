"""The starter tasks' judges. This file becomes each task's `evaluation.py`, which AppWorld calls.

Records are compared as sorted lists, never as sets, so that work done twice fails.
"""

import json
from typing import Any


def evaluate(test: Any, private_data: Any, main_user: Any, models: Any, **unused: Any) -> None:
    judge, tables = JUDGES[private_data["scenario"]]
    with test("the task is marked as a success, with no answer"):
        task = models.end.supervisor.Task.all()[0]
        test.case([task.status, json.loads(task.answer)], "==", ["success", None])
    with test(f"the tables that changed are {', '.join(tables)}"):
        test.case(sorted(models.changed_model_names()), "==", sorted(tables))
    judge(test, private_data["expected"], main_user, models)


def recipe(test: Any, expected: Any, me: Any, models: Any) -> None:
    texts, *others = models.changed_records("phone.GlobalTextMessage")
    receiver = models.start.admin.MainUser.find_one(email=expected["to"])
    with test("one text went to the relative who asked"):
        sent = [(text.sender.phone_number, text.receiver.phone_number) for text in texts]
        test.case(sent, "==", [(me.phone_number, receiver.phone_number)])
    with test("it lists the ingredients of the current recipe"):
        listed = [sorted(map(_plain, text.message.split(","))) for text in texts]
        test.case(listed, "==", [sorted(expected["ingredients"])])
    with test("no earlier text was changed"):
        test.case(_count(*others, *models.changed_records("phone.UserTextMessage")[1:]), "==", 0)


def invites(test: Any, expected: Any, me: Any, models: Any) -> None:
    joined, *others = models.changed_records("splitwise.GroupMember")
    with test("the groups joined are those of the invitations from the right people"):
        found = sorted((member.user.email, member.group.name) for member in joined)
        test.case(found, "==", sorted((me.email, group) for group in expected["groups"]))
    with test("nobody left a group"):
        test.case(_count(*others), "==", 0)


def workout(test: Any, expected: Any, me: Any, models: Any) -> None:
    playlists = models.changed_records("spotify.Playlist")[0]
    with test("one private playlist was made, with the given title"):
        made = [(playlist.user.email, playlist.title, playlist.is_public) for playlist in playlists]
        test.case(made, "==", [(me.email, expected["title"], False)])
    with test("it holds exactly that day's songs"):
        songs = [entry.song.title for entry in models.changed_records("spotify.PlaylistSong")[0]]
        test.case(sorted(songs), "==", sorted(expected["songs"]))


def payback(test: Any, expected: Any, me: Any, models: Any) -> None:
    paid = sorted(models.changed_records("venmo.Transaction")[0], key=lambda paid: paid.receiver.email)
    owed = sorted(expected["payments"])
    with test("each unpaid debt was paid once, to the friend it is owed to"):
        found = [(payment.sender.email, payment.receiver.email, payment.amount) for payment in paid]
        test.case(found, "==", [(me.email, email, amount) for email, amount, _ in owed])
    with test("each payment is private and says what it is for"):
        described = [(payment.private, _plain(payment.description).removeprefix("for ")) for payment in paid]
        test.case(described, "==", [(True, reason) for *_, reason in owed])
    with test("the balance fell by the sum of the debts"):
        # Reading `start` or `end` switches the database behind every model, so each is used at once.
        before = models.start.venmo.User.find_one(email=me.email).venmo_balance
        after = models.end.venmo.User.find_one(email=me.email).venmo_balance
        test.case(round(before - after, 2), "==", round(sum(amount for _, amount, _ in owed), 2))


def trip(test: Any, expected: Any, me: Any, models: Any) -> None:
    expenses = [expense for expense in models.changed_records("splitwise.Expense")[0] if not expense.deleted]
    shares = models.changed_records("splitwise.ExpenseShare")[0]
    rows = expected["expenses"]
    with test("the expenses are in this year's group"):
        groups = [expense.group.name if expense.group_id else None for expense in expenses]
        test.case(groups, "==", [expected["group"]] * len(rows))
    with test("each row is recorded once, with its amount and payer"):
        found = [(_plain(e.description), e.amount, e.payer.first_name) for e in expenses]
        test.case(sorted(found), "==", sorted((_plain(what), amount, by) for what, amount, by, _ in rows))
    with test("each is split equally among those who shared it"):
        names = {expense.id: _plain(expense.description) for expense in expenses}
        found = [
            (names[s.expense_id], s.debtor.first_name, s.share_amount)
            for s in shares
            if s.expense_id in names
        ]
        due = [(_plain(what), name, amount / len(who)) for what, amount, _, who in rows for name in who]
        test.case(sorted(found), "==", sorted(due))


def _plain(text: str | None) -> str:
    return (text or "").strip(" .\n").lower()


def _count(*groups: list[Any]) -> int:
    return sum(map(len, groups))


JUDGES = {
    "recipe": (recipe, ["phone.GlobalTextMessage", "phone.UserTextMessage"]),
    "invites": (invites, ["splitwise.GroupMember", "splitwise.Notification"]),
    "workout": (workout, ["spotify.Playlist", "spotify.PlaylistSong"]),
    "payback": (payback, ["venmo.Notification", "venmo.Transaction", "venmo.User"]),
    "trip": (trip, ["splitwise.Expense", "splitwise.ExpenseShare", "splitwise.Notification"]),
}
