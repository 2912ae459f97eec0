"""JSON as traces hold it: a value may be an object, or the text of one."""

import re
import reprlib
from contextlib import suppress
from typing import Any

import orjson
from pydantic_core import from_json

_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)


def loads(text: str) -> Any:
    """Parses JSON, even with the half of an emoji that JavaScript leaves where it cuts a string."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    return orjson.loads(without_half_emoji(text))


def without_half_emoji(text: str) -> str:
    """Replaces each escaped half of a surrogate pair that lacks its other half. JSON parsers refuse those."""
    return _ESCAPE.sub(lambda found: "\ufffd" if found[1] else found[0], text)


def encodable(text: str) -> str:
    """Half of an emoji, as a model or a cut string can leave, is not valid UTF-8. It becomes `?`."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def decoded(value: Any) -> Any:
    """The object or list that a JSON text holds. Any other value is returned as it is."""
    if isinstance(value, str) and value and value[0] in "{[":
        try:
            return loads(value)
        except orjson.JSONDecodeError:
            pass
    return value


def decoded_start(text: str) -> Any:
    """What there is of an object or list in a JSON text that was cut short. Any other text gives None."""
    if text.startswith(("{", "[")):
        with suppress(ValueError):
            return from_json(encodable(text), allow_partial="trailing-strings")
    return None


def json_value(value: Any) -> Any:
    """The same for a format that also encodes texts and numbers."""
    if isinstance(value, str):
        with suppress(orjson.JSONDecodeError):
            return loads(value)
    return value


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return orjson.dumps(value, default=str, option=orjson.OPT_NON_STR_KEYS).decode()
    except orjson.JSONEncodeError:  # nested too deeply
        return reprlib.repr(value)
