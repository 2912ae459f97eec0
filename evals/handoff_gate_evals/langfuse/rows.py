"""One row of any Langfuse export or API, whatever its columns are called."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from handoff_gate_evals.analysis.messages import decoded
from handoff_gate_evals.langfuse.spans import numbers
from handoff_gate_evals.langfuse.times import seconds

Kind = Literal["observation", "trace", "other"]

_CORE = frozenset({"id", "traceid", "type", "starttime", "parentobservationid"})
_OLD_USAGE = {
    "input": ("inputusage", "prompttokens"),
    "output": ("outputusage", "completiontokens"),
    "total": ("totalusage", "totaltokens"),
}
_COLUMNS = _CORE | {
    *("name", "endtime", "level", "statusmessage", "model", "providedmodelname", "isrootobservation"),
    *("input", "output", "metadata", "toolcalls", "toolcallnames"),
    *("usagedetails", "providedusagedetails", "usage", "costdetails", "calculatedtotalcost"),
    *("tracename", "sessionid", "tags", "tracetags", "timestamp", "observations", "value"),
    *(column for columns in _OLD_USAGE.values() for column in columns),
}
# Only what the analysis reads is kept. The rest is bulky, and holds the project's public key.
_METADATA = frozenset(
    {"tool_call_id", "lc_tool_call_id", "lc_agent_name", "langgraph_checkpoint_ns", "langgraph_step"}
    | {"is_langchain_root", "is_app_root", "tool", "job", "reason"}
)
_KEEPS_INPUT = ("GENERATION", "TOOL", "SPAN")


class Layout(NamedTuple):
    kind: Kind
    columns: tuple[tuple[str, str], ...]
    """The columns that are read: each one's name here, and its name in the row."""


class Row(NamedTuple):
    trace_id: str
    trace_name: str | None
    session_id: str | None
    tags: list[str]
    observation: dict[str, Any] | None = None
    """The fields of an `Observation`. None in a row that describes the trace itself."""
    requests: list[Any] | None = None
    """The server's own list of a generation's tool calls, where the output is left out."""


class RowError(ValueError):
    """The message says what is wrong with the row, and the reader adds where it is."""


@lru_cache(maxsize=4096)
def layout(keys: tuple[str, ...]) -> Layout:
    """`traceId`, `trace_id` and `Trace ID` are one column."""
    named = {re.sub(r"[\W_]", "", key).lower(): key for key in reversed(keys)}
    kind: Kind = "other"
    if len(_CORE & named.keys()) >= 3:
        kind = "observation"
    elif "id" in named and "value" not in named and ("timestamp" in named or "observations" in named):
        kind = "trace"
    return Layout(kind, tuple((name, key) for name, key in named.items() if name in _COLUMNS))


def read_row(raw: Mapping[str, Any], trace_id: str | None = None) -> Row | None:
    """None for a score, a comment and the like. `trace_id` is that of the trace that the row is nested in."""
    kind, columns = layout(tuple(raw))
    row = {name: value for name, key in columns if (value := raw[key]) is not None and value != ""}
    get = row.get
    if kind == "trace" and "id" in row:
        return Row(str(row["id"]).strip(), _text(get("name")), _text(get("sessionid")), _tags(get("tags")))
    if kind != "observation":
        return None
    trace_id = _text(get("traceid")) or trace_id
    if not trace_id or "id" not in row or "type" not in row:
        missing = "traceId" if not trace_id else "type" if "id" in row else "id"
        raise RowError(f"an observation has no {missing}; export whole traces, with every column")
    observation = _observation(row)
    blind = observation["type"] == "GENERATION" and observation["output"] is None
    return Row(
        trace_id,
        _text(get("tracename")),
        _text(get("sessionid")),
        _tags(get("tags") or get("tracetags")),
        observation,
        _requests(row) if blind else None,
    )


def _observation(row: dict[str, Any]) -> dict[str, Any]:
    get = row.get
    kind = str(row["type"]).strip().upper()
    fields = {
        "id": str(row["id"]).strip(),
        "parent_id": _text(get("parentobservationid")),
        "type": kind,
        "name": _text(get("name")) or "",
        "start": seconds(get("starttime")),
        "end": seconds(get("endtime")),
        "level": (_text(get("level")) or "DEFAULT").upper(),
        "status_message": _text(get("statusmessage")),
        "usage": _usage(row),
        "input": _content(get("input")) if kind in _KEEPS_INPUT else None,
        "output": _content(get("output")),
        "metadata": _metadata(row),
    }
    if fields["start"] is None and _text(get("starttime")):
        raise RowError(f"startTime {str(row['starttime'])[:40]!r} is not a time; use ISO 8601")
    if kind == "GENERATION":
        fields["model"] = _text(get("providedmodelname") or get("model"))
        fields["cost"] = _cost(row)
        if fields["usage"] and "providedusagedetails" in row:
            fields["usage_estimated"] = not numbers(_mapping(row["providedusagedetails"]))
        output = fields["output"]
        if isinstance(output, str) and output.startswith(("{", "[")) and '"tool_calls"' in output:
            fields["output"] = None  # JSON that was cut short: what it asked for is unknown
    return fields


def _usage(row: dict[str, Any]) -> dict[str, float] | None:
    if details := row.get("usagedetails"):
        return numbers(_mapping(details))
    usage = _mapping(row.get("usage"))
    if usage.get("unit") not in (None, "TOKENS"):
        return None
    old = usage or {key: row[name] for key, names in _OLD_USAGE.items() for name in names if name in row}
    counts = numbers(old) if old else None
    return counts if counts and any(counts.values()) else None


def _cost(row: dict[str, Any]) -> float | None:
    costs = _mapping(row.get("costdetails"))
    parts = [costs["total"]] if "total" in costs else list(costs.values())
    try:
        cost = sum(map(float, parts)) if parts else float(row.get("calculatedtotalcost", 0)) or None
    except (TypeError, ValueError):
        return None
    return cost if cost is not None and 0 <= cost < 1e12 else None


def _metadata(row: dict[str, Any]) -> dict[str, Any]:
    given = _mapping(row.get("metadata"))
    kept = {key: given[key] for key in _METADATA.intersection(given)}
    for key, value in kept.items():
        if type(value) is str:  # the SDK encodes every value as JSON, and some exports leave it so
            kept[key] = None if value == "null" else value.strip('"')
    if "parentobservationid" in row and row.get("isrootobservation") in (True, "true", "TRUE", "True"):
        kept["is_app_root"] = True
    return kept


def _requests(row: dict[str, Any]) -> list[Any] | None:
    calls, names = decoded(row.get("toolcalls")), decoded(row.get("toolcallnames"))
    if calls and isinstance(calls, list):
        return [decoded(call) for call in calls]
    return [{"name": name} for name in names] if isinstance(names, list) else None


def _content(value: Any) -> Any:
    """Some exports encode JSON text a second time."""
    if type(value) is not str:
        return value
    if value.startswith(('"{', '"[')) and isinstance(inner := decoded(f"[{value}]"), list):
        value = inner[0]
    return None if value == "null" else decoded(value)


def _mapping(value: Any) -> dict[str, Any]:
    value = decoded(value)
    if isinstance(value, list):  # a Parquet map
        return dict(pair for pair in value if isinstance(pair, tuple))
    return value if isinstance(value, dict) else {}


def _tags(value: Any) -> list[str]:
    if not value:
        return []
    value = decoded(value)
    tags: Iterable[Any] = value if isinstance(value, list) else str(value).split(",")
    return [str(tag).strip() for tag in tags]


def _text(value: Any) -> str | None:
    if value is None:
        return None
    text = str(value).strip()
    return None if text in ("", "null", "NULL", "\\N") else text
