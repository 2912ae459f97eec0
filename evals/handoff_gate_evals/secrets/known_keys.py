"""The lasting keys that a run hides by their shape alone, whoever has them.

A stored answer or reply must not lose an ordinary word or id, so these shapes are strict. A session's JSON
Web Token is not among them, since a resume needs the replies that hold one.
"""

import re

from handoff_gate_evals.secrets.hiding import HIDDEN
from handoff_gate_evals.secrets.names import KEY_PREFIX, PRIVATE_KEY, looks_random
from handoff_gate_rules.values import digest

_KEY = rf"{KEY_PREFIX}[\w-]{{20,}}+|AIza[\w-]{{35}}|SG\.[\w-]{{22}}\.[\w-]{{43}}"
_WHOLE_KEY = re.compile(rf"(?:(?<![\w-])|(?<=\\[nrt]))(?:{_KEY})")
_LONG_RUN = re.compile("[A-Za-z0-9]{12,}")
_LOGIN = r'(://[^/\s:@"]*+:)(?=[^@\s]{0,200}\d)[^/?#\s@"\\]{8,}+@'
_ANY = re.compile(f"{_KEY}|{_LOGIN}|PRIVATE KEY")


def may_hold_known_key(text: str) -> bool:
    """It is much quicker than hiding them, and also works on JSON."""
    return _ANY.search(text) is not None


def without_known_keys(text: str) -> str:
    if not may_hold_known_key(text):
        return text
    text = re.sub(_LOGIN, rf"\1{HIDDEN}@", PRIVATE_KEY.sub(_mask, text))
    return _WHOLE_KEY.sub(_mask, text)


def _mask(key: re.Match[str]) -> str:
    """Each key gets a mask of its own, or a review would take two calls with different keys for one."""
    is_generated = any(map(looks_random, _LONG_RUN.findall(key[0])))
    return f"{HIDDEN}-{digest(key[0], 4)}" if is_generated else key[0]
