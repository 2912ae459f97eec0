"""What a secret is, for settings, variables and tools' arguments alike.

A name alone cannot say: `STRIPE_KEY` holds a secret, and `JIRA_PROJECT_KEY` holds `SHOP`. So the surer the
name is, the less the value has to look the part.
"""

import re
from functools import lru_cache

HIDDEN = "(hidden)"

_SURE = (
    r"[a-z]*(password|passwd|passphrase|passcode|secret|apikey)|pass|pwd|pw|pat|authorization|bearer"
    r"|(api|secret|private|access|auth|signing|encryption|master|license|subscription|account) (keys?|token)"
)
_POSSIBLE = rf"{_SURE}|[a-z]*token|keys?|secrets|auth|credentials?|creds|cookies?|signature|sig"
_ENDS_SURE, _HOLDS_SURE = re.compile(rf"\b({_SURE})$"), re.compile(rf"\b({_SURE})\b")
_ENDS_POSSIBLE = re.compile(rf"\b({_POSSIBLE})$")
_HOLDS_POSSIBLE = re.compile(rf"\b({_POSSIBLE}|[a-z]+key|salt)\b")
_ORDINARY = re.compile(
    r"\b(project|issue|space|sort|partition|range|cache|routing|idempotency|object|s|prompt|input|output"
    r"|state|memory|messages?|foreign|primary|max|stop|eos|bos|pad) (keys?|token)$"
)
"""Kinds of key and token that open nothing. The `s` is what is left of `S3`."""
_ABOUT_A_SECRET = re.compile(
    r"\b(file|path|dir|home|sock|url|uri|host|domain|port|endpoint|env|id|name|user|username|type|mode|method"
    r"|scheme|provider|policy|algorithm|limit|budget|count|length|size|ttl|timeout|expiry|enabled|required"
    r"|region|version|backend|prefix)$"
    r"|^(use|require|enable|allow|show|has|is) "
)
_ISSUE_OR_FILE = re.compile(
    r"[A-Z][A-Z\d]{1,9}-\d+"  # SHOP-1234
    r"|\S+\.([a-z]{2,7}|mp[34])"  # Report2025.pdf
    r"|[a-z\d_=.-]+/[a-z\d_=./-]*"  # A path has no capital, which a key in Base64 has.
)
"""What an issue tracker and an object store mean by a plain `key`."""
_STAGE = re.compile(r"( (prod|production|staging|dev|test|live|old|new|base|value))+$")
_SCHEME = re.compile(r"(?i)(bearer|basic|token) +\S+")
KEY_PREFIX = r"(?:sk|rk|gsk|hf|gh[opsu]|github_pat|glpat|xox[abps]|xai|tvly|lsv2|pplx|whsec)[-_]"
_KNOWN_SHAPE = re.compile(
    rf"{KEY_PREFIX}\S+|AIza\S+"
    r"|(eyJ[\w-]+|SG)\.[\w-]+\.[\w-]+"  # a JSON Web Token, or SendGrid's key
    r"|\d+:AA[\w-]{33}"  # a Telegram bot's token
    r"|(?s:\s*-----BEGIN [A-Z ]*PRIVATE KEY-----.+)"
)
_BETWEEN_LINES = r"(?:(?!-----END).){0,200}?"
_LINE_OF_A_KEY = (
    r"(?=[a-z\d+/\\]{0,64}[A-Z])(?=[A-Za-z+/\\]{0,64}\d)"  # A commit has no capital, and a word no digit.
    r"(?:[A-Za-z\d+/=]|\\+/|\\+u00){16,}+"
)
PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----"
    rf"(?:{_BETWEEN_LINES}{_LINE_OF_A_KEY})++(?:{_BETWEEN_LINES}-----END [A-Z ]*-----)?",
    re.DOTALL,
)
"""One inside a text, which may escape it, label its lines or cut it short. Its first line alone is none."""
_AWS_KEY_ID = re.compile(r"(AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}")
_CREDENTIAL_ID = re.compile(r"\b(access key|secret) id$")
"""Ids that are half of a login, as S3's and Vault's are."""
_WORDS_AND_A_NUMBER = re.compile(r"\d*+(?>[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z]))*+\d*+")
_SHORTEST_RANDOM, _LONGEST_WORDS, _LONGEST_PLAIN = 8, 24, 15


def is_secret(name: str, given: object) -> bool:
    """Whether what is `given` under `name` is a credential, or a table of them."""
    value = str(given)
    words = _words_of(name)
    if _AWS_KEY_ID.fullmatch(value):  # It can consist of letters alone, and so pass for a word.
        return True
    if (_KNOWN_SHAPE.fullmatch(value) or _CREDENTIAL_ID.search(words)) and looks_random(value):
        return True
    if name == "PWD" or _ABOUT_A_SECRET.search(words) or not _HOLDS_POSSIBLE.search(words):
        return False
    if name.lower() == "key" and _ISSUE_OR_FILE.fullmatch(value):
        return False
    if _ENDS_SURE.search(words) or looks_random(value) or _SCHEME.fullmatch(value):
        return True
    is_likely = _HOLDS_SURE.search(words) or (_ENDS_POSSIBLE.search(words) and not _ORDINARY.search(words))
    if isinstance(given, dict | list):
        return bool(is_likely)
    mixes_letters_and_digits = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z]).{6,}", value)
    return bool(is_likely and " " not in value and (len(value) > _LONGEST_PLAIN or mixes_letters_and_digits))


@lru_cache(maxsize=1024)  # An app's tools use the same few names again and again.
def _words_of(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return _STAGE.sub("", " ".join(re.findall("[a-z]+", spaced)))


def looks_random(text: str) -> bool:
    """Whether some run of letters and digits in `text` was generated, and not made of words."""
    runs = (run for run in re.findall("[A-Za-z0-9]+", text) if len(run) >= _SHORTEST_RANDOM)
    return any(len(run) > _LONGEST_WORDS or not _WORDS_AND_A_NUMBER.fullmatch(run) for run in runs)
