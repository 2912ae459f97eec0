"""The lasting keys that a run hides by their shape alone, whoever has them.

A stored answer or reply must not lose an ordinary word or id, so these shapes are strict. A session's JSON
Web Token is not among them, since a resume needs the replies that hold one.
"""

import re
from secrets import token_hex

from handoff_gate_evals.secrets.names import HIDDEN, KEY_PREFIX, PRIVATE_KEY, looks_random
from handoff_gate_rules.values import digest

_KEY = rf"{KEY_PREFIX}[\w-]{{20,}}+|AIza[\w-]{{35}}|SG\.[\w-]{{22}}\.[\w-]{{43}}"
_START_OF_A_WORD = (
    r"(?<!\w)(?<!\w-)"
    r"|(?<=\\[nrt])|(?<=\\n-)|(?<=%[0-9A-F]{2})"  # after an escape
    r"|(?<=\dm)"  # after a terminal's colour code
)
_WHOLE_KEY = re.compile(f"(?:{_START_OF_A_WORD})(?:{_KEY})")
_LONG_RUN = re.compile("[A-Za-z0-9]{12,}")
_LOGIN_WITH_PASSWORD = re.compile(
    r"(:\\*+/\\*+/[\w.%+~@${}-]*+:)"
    r"(?!\d+[,;|#]|\(hidden)"  # Neither a port with more text after it nor a mask is a password.
    r'(?=[^@\s]{0,200}\d)([^/?\s@"\\]{8,}+)@'
)
_ANY = re.compile(f"{_KEY}|{_LOGIN_WITH_PASSWORD.pattern}|PRIVATE KEY")
_SALT = token_hex()
"""Without it, a weak password could be guessed from its mask."""


def may_hold_known_key(text: str) -> bool:
    """It is much quicker than hiding them, and also works on JSON."""
    return _ANY.search(text) is not None


def without_known_keys(text: str) -> str:
    """Each secret gets a mask of its own, or a review would take two calls with different keys for one."""
    if not may_hold_known_key(text):
        return text
    text = _LOGIN_WITH_PASSWORD.sub(_mask_password, PRIVATE_KEY.sub(_mask_key, text))
    return _WHOLE_KEY.sub(_mask_key, text)


def without_salt(text: str) -> str:
    """Makes passwords' masks plain, for a text that another process must hide in the same way."""
    return re.sub(rf"{re.escape(HIDDEN)}-\S{{4}}(?=@)", HIDDEN, text)


def _mask_key(key: re.Match[str]) -> str:
    is_generated = any(map(looks_random, _LONG_RUN.findall(key[0])))
    return f"{HIDDEN}-{digest(key[0], 4)}" if is_generated else key[0]


def _mask_password(login: re.Match[str]) -> str:
    user, password = login.groups()
    return f"{user}{HIDDEN}-{digest(_SALT + password, 4)}@"
