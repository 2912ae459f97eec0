"""Finds the secrets in settings, in the environment, and in what users, models and tools have said.

A secret that is found here is hidden wherever it stands, so in prose a value must also look the part.
"""

import os
import re
from base64 import b64encode
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from handoff_gate_evals.secrets.names import PRIVATE_KEY, is_secret, looks_random
from handoff_gate_evals.traces.json_text import as_text, decoded, decoded_start
from handoff_gate_rules.values import leaves

SURELY_NO_WORD = 12
"""A shorter secret of only letters or digits can be part of a word, and is hidden where it stands apart."""

PRIVATE_TABLE = re.compile(r"env|.*headers|.*query|cookies")
IDENTIFIERS = ("name", "tasks", "profile_tasks", "baseline", "suite", "graph")

LOGIN = re.compile(r"(?<=://)([^/\s:,]*?)(?::(\S{0,2000}?))?@(?=[^@\s/]*(?:[/\s?]|$))")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)\\?["']?\s*[=:]\s*""")
_ASSIGNED = re.compile(r"""(?i)"([^"]*)"|'([^']*)'|((?:(?:bearer|basic|token) +)?[^\s&;,"']+)""")
_FLAG = re.compile(r"(?<!\S)(--?[\w-]+) +(?=[^\s-])")
VARIABLE = re.compile(r"\$\{(\w+)\}")
_ADDRESS = re.compile(r"(https?://[^/\s]+)/([^\s\"']+)")

_LONG_WORD = re.compile(r"(Bearer )?([\w.~+/=-]{16,}+)")
_WORD_WITHOUT_SLASH = re.compile(r"(?<!\d)\d++:AA[\w-]{33}|(?!(?<=\\)[nrt])[\w.-]{16,}+")
"""It finds a key inside an address, such as a Telegram bot's."""
_NAME_AND_VALUE = re.compile(
    r"""(?i)["'](?:name|key)["']: ?["']([\w-]++)["'], ?["']value["']: ?["']([^"']++)"""
)
_NAMED_VALUES = (
    re.compile(r"(?<![\w-])([\w-]++)[*`]*+:[*`]*+ ++`?([^\s`]*[^\s`.,;])"),
    re.compile(r"<([\w-]++)>([^<]++)</"),
)
"""A name and its value in Markdown, as in `**Password:** a&b`, and in XML."""
_LIKELY_PASSWORDS = (
    re.compile(r"(?i)pass(?:word|code|phrase) (?:is )?[`'\"]?([^\s`'\"]*[^\s`'\".,;])"),
    re.compile(r" (?:-u|--user) ['\"]?[^\s:]++:([^\s'\"]++)"),
    re.compile(r":([^\s:@]++)@tcp\("),
)
_ESCAPED_QUOTE = re.compile(r'(?<!\\)\\++"')


def in_content(content: Any) -> Iterator[str]:
    """The secrets in text or JSON-like data that a name, a shape or the text around them gives away."""
    data, whole = decoded(content), as_text(content)
    with suppress(RecursionError):  # In JSON that is nested so deeply, only the rules below apply.
        yield from in_settings(data, skip_names=())
        for path, text in leaves(data):
            yield from _in_field(path, text)
    if not isinstance(data, str):  # A key may also be the name of a field.
        yield from _keys_in(whole)
    for name, value in _NAME_AND_VALUE.findall(whole):
        if is_secret(name, value):
            yield value


def _in_field(path: str, text: str) -> Iterator[str]:
    *tables, name = path.split(".")
    is_in_secret_table = any(is_secret(table, {}) for table in tables)
    if is_in_secret_table and " " not in text and looks_random(text):
        yield text
    if text.isdecimal() and is_secret(name, text):
        yield text
    yield from _in_prose(text)
    if (inner := decoded(text)) is not text:
        yield from in_content(inner)
        return
    if start := decoded_start(text):
        yield from in_content(start)
    if '\\"' in text:  # It quotes JSON.
        yield from in_content(_ESCAPED_QUOTE.sub('"', text))


def _in_prose(text: str) -> Iterator[str]:
    yield from _keys_in(text)
    for scheme, word in _LONG_WORD.findall(text):
        if is_secret("token" if scheme else "", word := word.rstrip(".~+/=-")):
            yield word
    named = [value for each in _NAMED_VALUES for name, value in each.findall(text) if is_secret(name, value)]
    likely = [word for each in _LIKELY_PASSWORDS for word in each.findall(text)]
    yield from filter(_could_be_a_password, [*named, *likely])


def _keys_in(text: str) -> Iterator[str]:
    """The secrets that their shape alone gives away."""
    yield from PRIVATE_KEY.findall(text)
    words = (word.rstrip(".-") for word in _WORD_WITHOUT_SLASH.findall(text))
    yield from (word for word in words if is_secret("", word))


def _could_be_a_password(word: str) -> bool:
    return len(word) >= 8 and any(map(str.isdigit, word)) and any(map(str.isalpha, word))


def looks_generated(value: str) -> bool:
    return len(value) >= 8 and bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.~-][\w+/=.~-]*", value))


def with_flags(items: list[Any], name: str) -> Iterator[tuple[str, Any]]:
    """Each item with the name that it goes by, which for a command's argument is the flag before it."""
    for before, item in zip(["", *items], items, strict=False):
        follows_flag = re.fullmatch(r"--?[\w-]+", str(before)) and not str(item).startswith("--")
        yield before if follows_flag else name, item


def in_settings(
    value: Any, name: str = "", *, is_private: bool = False, skip_names: Collection[str] = IDENTIFIERS
) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from in_settings(
                item, key, is_private=bool(PRIVATE_TABLE.fullmatch(name)), skip_names=skip_names
            )
    elif isinstance(value, list):
        for flag, item in with_flags(value, name):
            yield from in_settings(item, flag, skip_names=skip_names)
    elif isinstance(value, str) and name == "api_key_env":
        yield os.environ.get(value, "")
    elif isinstance(value, str) and name not in skip_names:
        passed_on = [os.environ.get(variable, "") for variable in VARIABLE.findall(value)]
        yield from (each for each in passed_on if is_private or looks_generated(each))
        value = VARIABLE.sub(lambda found: os.environ.get(found[1], ""), value)
        if is_secret(name, value) or (is_private and looks_generated(value)):
            yield value
        yield from in_text(value, name)


def in_text(text: str, name: str) -> Iterator[str]:
    """The secrets in an address, a connection string, a header line, a command line or a piece of JSON."""
    for user, password in LOGIN.findall(text):
        if password == user and not looks_random(user):  # `shop:shop` must not hide every "shop".
            yield f"{user}:{password}"
        elif password:
            yield from (password, unquote(password), b64encode(os.fsencode(f"{user}:{password}")).decode())
        elif looks_generated(user):
            yield user
    for named in (*_ASSIGNMENT.finditer(text), *_FLAG.finditer(text)):
        assigned = _ASSIGNED.match(text, named.end())
        if assigned and is_secret(named[1], value := "".join(assigned.groups(""))):
            yield value
    for host, path in _ADDRESS.findall(text):
        # Whoever knows a webhook's address can post to it, so its path is the key.
        if "hook" in f"{name} {host} {path}".lower():
            parts = [part for part in re.split("[/?&=]", path) if looks_random(part)]
            yield from parts
            if parts or ("hook" in f"{name} {host}".lower() and len(path) >= SURELY_NO_WORD):
                yield path


def in_environment(variables: Collection[tuple[str, str]]) -> Iterator[str]:
    """A password that only repeats its user's name is a local default, and often the app's own name."""
    users = {value for name, value in variables if name.upper().endswith(("USER", "USERNAME"))}
    for name, value in variables:
        if is_secret(name, value) and (value not in users or looks_random(value)):
            yield value
        yield from in_text(value, name)
