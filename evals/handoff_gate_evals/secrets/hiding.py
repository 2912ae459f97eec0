"""Takes secrets out of a text, however they are spelt there."""

import json
import os
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from math import ceil
from urllib.parse import quote, unquote

from handoff_gate_evals.secrets.finding import SURELY_NO_WORD, in_content, in_environment
from handoff_gate_evals.secrets.known_keys import without_known_keys
from handoff_gate_evals.secrets.names import HIDDEN, looks_random
from handoff_gate_rules.results import ENDINGS_BY_STATUS

SHORTEST_SECRET = 4

_PLACEHOLDER = re.compile(
    "(?i)none|null|true|false|empty|dummy|unused|ollama|lm-studio|not-needed|no-key|local"
    "|postgres|mysql|redis|neo4j|root|admin|guest|test|password|secret|changeme|example"
)
"""What people give a server that needs no key, and the default passwords that everybody knows."""
_OUTCOME = re.compile(
    "(?i)success|succeeded|approved|granted|valid|denied|declined|rejected|required|missing|invalid|incorrect"
    f"|wrong|expired|{'|'.join(ENDINGS_BY_STATUS)}"
)
"""What a tool says about a secret, as in `"authorization": "failed"`. Playback must be able to read it."""
_SCHEME = re.compile(r"(?i)\b(?:bearer|basic|token) +(\S+)$")


def safe_text(text: str) -> str:
    """A text to show, which may be JSON, without its own secrets and those of the environment."""
    return hider_for(text)(text)


def hider_for(*sources: str) -> Callable[[str], str]:
    """Hides the secrets that any of these texts gives away, since one may repeat what another names."""
    forms = spellings_of(secret for source in sources for secret in in_content(source))
    patterns = [pattern_of(forms), exported_secrets()] if forms else [exported_secrets()]

    def hide(text: str) -> str:
        for pattern in patterns:
            text = pattern.sub(HIDDEN, text)
        return without_known_keys(text)

    return hide


@cache
def exported_secrets() -> re.Pattern[str]:
    return pattern_of(spellings_of(in_environment(list(os.environ.items()))))


def spellings_of(secrets: Iterable[str]) -> list[str]:
    """The longest come first, so that no secret is hidden only in part."""
    forms = {form for secret in set(secrets) if not _is_path(secret) for form in _spellings(secret)}
    return sorted(forms, key=len, reverse=True)


def _is_path(value: str) -> bool:
    return value.startswith(os.sep) and os.path.exists(value)  # noqa: PTH110 - Path's can raise


def pattern_of(forms: Iterable[str]) -> re.Pattern[str]:
    alone = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{{2}})){}(?![A-Za-z0-9])"
    parts = [alone.format(re.escape(f)) if _could_be_a_word(f) else re.escape(f) for f in forms]
    return re.compile("|".join(parts) or "(?!)")


def _spellings(secret: str) -> set[str]:
    """A secret whole, line by line, key by key and without its scheme, each also escaped and encoded."""
    lines = [line.strip() for line in secret.splitlines() if len(line.strip()) >= SURELY_NO_WORD]
    pieces = re.split(r"""[\s,;:"'\[\]]+""", unquote(secret))
    keys = [piece for piece in pieces if len(piece) >= SURELY_NO_WORD and looks_random(piece)]
    forms = {secret.strip(), *lines, *keys, *_SCHEME.findall(secret)}
    forms = {form for form in forms if len(form) >= SHORTEST_SECRET and not _is_ordinary(form)}
    encoded = {quote(form, safe=safe, errors="replace") for form in forms for safe in ("", "/")}
    encoded |= {
        text
        for form in forms
        for text in _in_base64(form.encode(errors="replace"))
        if len(text) >= SURELY_NO_WORD
    }
    for _ in range(2):  # A tool's JSON is often quoted again inside a message.
        forms |= {
            escaped[1:-1]
            for form in forms
            for escaped in (json.dumps(form), json.dumps(form, ensure_ascii=False), repr(form))
        }
    return forms | encoded


def _is_ordinary(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(text) or _OUTCOME.fullmatch(text))


def _in_base64(secret: bytes) -> Iterator[str]:
    """The characters that the secret alone decides, wherever it stands in a header such as `Basic ...`."""
    for before in range(3):
        yield b64encode(bytes(before) + secret).decode()[
            ceil(4 * before / 3) : 4 * (before + len(secret)) // 3
        ]


def _could_be_a_word(text: str) -> bool:
    return len(text) < SURELY_NO_WORD and (text.isalpha() or text.isdecimal())
