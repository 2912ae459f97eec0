"""Keeps keys out of run folders, pages and messages. Providers quote a bad key, and tools can print one.

Secrets are looked for in the environment, the app's `.env` files, the cohort file and users' own models. So a
task world's own passwords are data, and stay.
"""

import glob
import json
import os
import re
from base64 import b64encode
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from math import ceil
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from pydantic import SecretStr

from handoff_gate_evals.display.formats import one_line
from handoff_gate_evals.secrets import is_secret, looks_random
from handoff_gate_harness.env_files import env_file_settings

T = TypeVar("T")
HIDDEN = "(hidden)"
SHORTEST_SECRET = 4
_SURELY_NO_WORD = 12
"""A shorter secret of only letters or digits can be part of a word, and is hidden where it stands apart."""

_PLACEHOLDER = re.compile(
    "(?i)none|null|true|false|empty|dummy|unused|ollama|lm-studio|not-needed|no-key|local"
    "|postgres|mysql|redis|neo4j|root|admin|guest|test|password|secret|changeme|example"
)
"""What people give a server that needs no key, and the default passwords that everybody knows."""
_PRIVATE_TABLE = re.compile(r"env|.*headers|.*query|cookies")
_IDENTIFIERS = ("name", "tasks", "profile_tasks", "baseline", "suite", "graph")

_LOGIN = re.compile(r"(?<=://)([^/\s:@]*)(?::([^\s]*?))?@(?=[^@\s/]*(?:[/\s?]|$))")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)\\?["']?\s*[=:]\s*""")
_ASSIGNED = re.compile(r"""(?i)"([^"]*)"|'([^']*)'|((?:(?:bearer|basic|token) +)?[^\s&;,"']+)""")
_FLAG = re.compile(r"(?<!\S)(--?[\w-]+) +(?=[^\s-])")
_SCHEME = re.compile(r"(?i)\b(?:bearer|basic|token) +(\S+)$")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_ADDRESS = re.compile(r"(https?://[^/\s]+)/([^\s\"']+)")
_ever_given: set[str] = set()
"""The secrets of every cohort and model in this process. They all share one terminal."""


class Secrets:
    """The secrets of the environment, and of a cohort if its settings are given."""

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self._given = frozenset(_in_settings(settings or {}))
        self.read_environment()

    def read_environment(self) -> None:
        """An app can load its `.env` file at any time, so this is called again after each episode."""
        _ever_given.update(self._given)
        self._pattern, self._stored_forms = _matchers(self._given, _variables())

    def add_keys_of(self, model: object) -> None:
        """Learns the key of a model that a user's code made, wherever that key came from."""
        keys = {each.get_secret_value() for each in vars(model).values() if isinstance(each, SecretStr)}
        if not keys <= self._given:
            self._given |= keys
            self.read_environment()

    def scrub(
        self, value: T, keep: Collection[str] = (), mask: str | Callable[[re.Match[str]], str] = HIDDEN
    ) -> T:
        """Text or JSON-like data with `mask` for each secret. Field names stay, as does text in `keep`."""
        found: Any = value
        if isinstance(value, str):
            found = value if value in keep else self._pattern.sub(mask, value)
        elif isinstance(value, dict):
            # A tool can also list keys as the names of a table. No field's name looks like one.
            found = {}
            for name, item in value.items():
                safe_name = self.scrub(name, keep, mask) if _looks_generated(str(name)) else name
                found[safe_name] = self.scrub(item, keep, mask)
        elif isinstance(value, list | tuple):
            found = [self.scrub(item, keep, mask) for item in value]
        return found  # type: ignore[no-any-return]

    def occur_in(self, stored_json: bytes) -> bool:
        """Whether `scrub` could change the data. It saves walking a large trace that holds no secret."""
        return any(form in stored_json for form in self._stored_forms)

    def describe(self, error: BaseException) -> str:
        """One short line about `error`, safe to store and to print."""
        error = first_cause(error)
        return one_line(f"{type(error).__name__}: {self.scrub(str(error))}", 500).removesuffix(":")


def scrub_any(text: str) -> str:
    """`text` without any secret that this process knows of."""
    return _matchers(frozenset(_ever_given), _variables())[0].sub(HIDDEN, text)


def excerpt(text: str, limit: int) -> str:
    """One short line of an episode's text. Secrets go first, since one that is cut is not recognised."""
    return one_line(scrub_any(text), limit)


def could_have_been(stored: Any, now: Any) -> bool:
    """Whether a stored setting may be today's with parts hidden, as an earlier release hid more."""
    if not (isinstance(stored, str) and isinstance(now, str)):
        return bool(stored == now)
    return fnmatchcase(now, "*".join(map(glob.escape, stored.split(HIDDEN))))


def first_cause(error: BaseException) -> BaseException:
    """Task groups, such as an MCP session's, wrap whatever passes through them."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def without_keys(value: Any, name: str = "") -> Any:
    """A cohort's settings as they are stored: no secret, header, variable or credentials in an address."""
    if name == "task_versions" or (name in _IDENTIFIERS and not isinstance(value, dict)):
        return value
    if isinstance(value, dict):
        is_private = _PRIVATE_TABLE.fullmatch(name)
        return {
            key: HIDDEN if is_private and isinstance(item, str) else without_keys(item, key)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [without_keys(item, flag) for flag, item in _with_flags(value, name)]
    if not isinstance(value, str):
        return value
    if is_secret(name, value):
        return HIDDEN
    if len(value.split()) > 1:  # Prose keeps its other words, so that a resume can tell when they change.
        return Secrets({"text": _VARIABLE.sub("", value)}).scrub(value)
    if "://" in value:
        value = re.sub(r"\?.*", "", _LOGIN.sub("", value))
    return HIDDEN if any(_in_text(value, name)) else Secrets().scrub(value)


def _variables() -> frozenset[tuple[str, str]]:
    exported = {(name, os.environ.get(name, "")) for name in os.environ}  # Another thread may remove one.
    return env_file_settings() | exported


def _looks_generated(value: str) -> bool:
    return len(value) >= 8 and bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.~-][\w+/=.~-]*", value))


def _with_flags(items: list[Any], name: str) -> Iterator[tuple[str, Any]]:
    """Each item with the name that it goes by, which for a command's argument is the flag before it."""
    for before, item in zip(["", *items], items, strict=False):
        follows_flag = re.fullmatch(r"--?[\w-]+", str(before)) and not str(item).startswith("--")
        yield before if follows_flag else name, item


def _in_settings(value: Any, name: str = "", *, is_private: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _in_settings(item, key, is_private=bool(_PRIVATE_TABLE.fullmatch(name)))
    elif isinstance(value, list):
        for flag, item in _with_flags(value, name):
            yield from _in_settings(item, flag)
    elif isinstance(value, str) and name == "api_key_env":
        yield os.environ.get(value, "")
    elif isinstance(value, str) and name not in _IDENTIFIERS:
        passed_on = [os.environ.get(variable, "") for variable in _VARIABLE.findall(value)]
        yield from (each for each in passed_on if is_private or _looks_generated(each))
        value = _VARIABLE.sub(lambda found: os.environ.get(found[1], ""), value)
        if is_secret(name, value) or (is_private and _looks_generated(value)):
            yield value
        yield from _in_text(value, name)


def _in_text(text: str, name: str) -> Iterator[str]:
    """The secrets in an address, a connection string, a header line, a command line or a piece of JSON."""
    for user, password in _LOGIN.findall(text):
        if password == user and not looks_random(user):  # `shop:shop` must not hide every "shop".
            yield f"{user}:{password}"
        elif password:
            yield from (password, unquote(password), b64encode(os.fsencode(f"{user}:{password}")).decode())
        elif _looks_generated(user):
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
            if parts or ("hook" in f"{name} {host}".lower() and len(path) >= _SURELY_NO_WORD):
                yield path


def _in_environment(variables: Collection[tuple[str, str]]) -> Iterator[str]:
    """A password that only repeats its user's name is a local default, and often the app's own name."""
    users = {value for name, value in variables if name.upper().endswith(("USER", "USERNAME"))}
    for name, value in variables:
        if is_secret(name, value) and (value not in users or looks_random(value)):
            yield value
        yield from _in_text(value, name)


def _spellings(secret: str) -> set[str]:
    """A secret whole, line by line, key by key and without its scheme, each also escaped and encoded."""
    lines = [line.strip() for line in secret.splitlines() if len(line.strip()) >= _SURELY_NO_WORD]
    pieces = re.split(r"""[\s,;:"'\[\]]+""", unquote(secret))
    keys = [piece for piece in pieces if len(piece) >= _SURELY_NO_WORD and looks_random(piece)]
    forms = {secret.strip(), *lines, *keys, *_SCHEME.findall(secret)}
    forms = {form for form in forms if len(form) >= SHORTEST_SECRET and not _PLACEHOLDER.fullmatch(form)}
    encoded = {quote(form, safe=safe, errors="replace") for form in forms for safe in ("", "/")}
    encoded |= {
        text
        for form in forms
        for text in _in_base64(form.encode(errors="replace"))
        if len(text) >= _SURELY_NO_WORD
    }
    for _ in range(2):  # A tool's JSON is often quoted again inside a message.
        forms |= {
            escaped[1:-1]
            for form in forms
            for escaped in (json.dumps(form), json.dumps(form, ensure_ascii=False), repr(form))
        }
    return forms | encoded


def _in_base64(secret: bytes) -> Iterator[str]:
    """The characters that the secret alone decides, wherever it stands in a header such as `Basic ...`."""
    for before in range(3):
        yield b64encode(bytes(before) + secret).decode()[
            ceil(4 * before / 3) : 4 * (before + len(secret)) // 3
        ]


def _could_be_a_word(text: str) -> bool:
    return len(text) < _SURELY_NO_WORD and (text.isalpha() or text.isdecimal())


def _is_path(value: str) -> bool:
    return value.startswith(os.sep) and os.path.exists(value)  # noqa: PTH110 - Path's can raise


@lru_cache(maxsize=8)
def _matchers(
    given: frozenset[str], variables: frozenset[tuple[str, str]]
) -> tuple[re.Pattern[str], list[bytes]]:
    """A pattern for every spelling of every secret, and those spellings as they stand in a JSON file."""
    secrets = (each for each in (*given, *_in_environment(variables)) if not _is_path(each))
    forms = sorted({form for secret in secrets for form in _spellings(secret)}, key=len, reverse=True)
    alone = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{{2}})){}(?![A-Za-z0-9])"
    parts = [alone.format(re.escape(f)) if _could_be_a_word(f) else re.escape(f) for f in forms]
    stored = [json.dumps(form, ensure_ascii=False)[1:-1].encode(errors="replace") for form in forms]
    return re.compile("|".join(parts) or "(?!)"), stored
