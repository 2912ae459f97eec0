"""Arguments and results as text: one spelling for equal values, and short digests of it."""

import hashlib
import json
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from typing import Any

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def digest(text: str, length: int = 12) -> str:
    return urlsafe_b64encode(hashlib.sha256(text.encode(errors="surrogatepass")).digest())[:length].decode()


def as_json(value: object) -> str:
    try:
        return _ENCODER.encode(value)
    except (TypeError, ValueError):  # It has keys that are not text, or a cycle.
        return str(value)


def json_object(text: str) -> dict[str, Any] | None:
    if not text.lstrip().startswith("{"):
        return None
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return None


def canonical(value: object) -> object:
    """Equal values, spelt one way. Models write 20 and 20.0 for one amount, and arguments in any order."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(name): canonical(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(str(canonical(item)) for item in value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def leaves(value: object, path: str = "") -> list[tuple[str, str]]:
    """Each text or number in nested arguments, with the path to it, such as ".payees.0.name"."""
    if isinstance(value, str):
        return [(path, value)]
    if isinstance(value, dict):
        return [leaf for name in sorted(value, key=str) for leaf in leaves(value[name], f"{path}.{name}")]
    if isinstance(value, list | tuple):
        return [leaf for place, item in enumerate(value) for leaf in leaves(item, f"{path}.{place}")]
    return [] if value is None else [(path, str(canonical(value)))]
