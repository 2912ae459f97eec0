"""HTTP's Retry-After header, as model providers and Langfuse send it."""

import re
import time
from datetime import UTC
from email.utils import parsedate_to_datetime


def seconds_to_wait(header: str | None) -> float | None:
    """From seconds or a date. None for anything else, so that the caller's own back-off applies."""
    text = (header or "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
