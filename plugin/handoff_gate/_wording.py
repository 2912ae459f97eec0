"""All that the gate says to a model. Each text says what happened and what to do next."""

from collections.abc import Sequence

from langchain_core.messages import AIMessage

from handoff_gate._record import Content, Entry

TWIN_FAILED = (
    "Not started: an earlier call in the same message was for the same job, and it did not succeed. "
    "Read its answer before you try again."
)
ONE_AT_A_TIME = (
    "Not started: this worker takes one job at a time. Send this call again, in a message of its own."
)
OUTCOME_UNKNOWN = (
    "Not started: an earlier worker for this job stopped without a result, so its outcome is unknown and "
    "the work may have been done. Do not try again. Tell the user, who should check before repeating it."
)
ENDED_UNKNOWN = "A worker stopped without a result. The work may have been done: check before repeating it."
RUN_ENDED = "The run ended before this call was answered."
NOBODY_HERE = (
    "Nobody is here to answer. Decide for yourself from what you have, and go on. "
    "This is not an approval: leave undone whatever needs a person's permission, and say so."
)
WRITE_UNKNOWN = (
    "Not sent: an earlier attempt at this same write was cut off, so its outcome is unknown. "
    "Do not send it again. Check whether it took effect, and report what you find."
)
FOLLOW_UP = (
    "Leave this out unless a worker has already succeeded and this is a different job. Then give the new "
    "job a short name, and use the same name if you retry it. Never use it to repeat or check finished work."
)


def replay(first: Entry, follow_up_argument: str | None = None) -> Content:
    other_work = (
        f"If you need a different job done, call again with `{follow_up_argument}` set to a name for it."
        if follow_up_argument
        else "If you asked for something that its goal does not cover, that was not done: tell the user."
    )
    return _around(
        f"Not started: a worker has already succeeded in this turn.\nIts goal: {first.goal}\nIts result: ",
        first.content,
        f"\nDo not launch this work again. Go on from this result. {other_work}",
    )


def too_many_failures(count: int, last: Entry) -> Content:
    return _around(
        f"Not started: this job has failed {count} time{'s' * (count != 1)}. The last failure: ",
        last.content,
        "\nDo not try again. Report the failure to the user.",
    )


def rejected(result: Content) -> Content:
    return _around(
        "The worker's result did not pass the check on it, so the work does not count as done. It said: ",
        result,
        "\nYou may launch a worker again, with a clearer goal.",
    )


def no_key(what: str, error: Exception) -> str:
    return (
        f"Not started: the arguments do not say which {what} this is ({error!r}). Correct them and try again."
    )


def cap_reached(limit: int) -> str:
    return (
        f"Not started: this turn's limit of {limit} worker{'s' * (limit != 1)} is reached. "
        "Go on from the results that you have. You may try again only if a worker has failed."
    )


def tools_unavailable(nearest: dict[str, list[str]]) -> str:
    names = "; ".join(f"{name} (nearest: {', '.join(near) or 'none'})" for name, near in nearest.items())
    return f"Not started: these tools are unavailable: {names}. Call again with names that exist."


def dropped(names: Sequence[str]) -> str:
    return f"The worker ran without these optional tools, which do not exist here: {', '.join(names)}."


def already_written(result: Content) -> Content:
    return _around("Already done by an earlier worker, and not repeated. The result was: ", result, "")


def _around(before: str, content: Content, after: str) -> Content:
    """Keeps images and other blocks that are not text."""
    text = f"{before}{AIMessage(content).text}{after}"
    blocks = [] if isinstance(content, str) else [b for b in content if isinstance(b, dict)]
    media = [block for block in blocks if block.get("type") in ("image", "image_url", "file", "audio")]
    return [{"type": "text", "text": text}, *media] if media else text
