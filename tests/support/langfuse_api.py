"""The read endpoints of the loopback Langfuse server. Tests hold their replies to the OpenAPI file."""

import json
import math
import operator
from datetime import datetime

NOT_FOUND = 404, {"message": "Not found"}
_WHEN = "2026-01-01T00:00:00.000Z"
_PRICES = dict.fromkeys(["modelId", "inputPrice", "outputPrice", "totalPrice"])
_GROUPS = {
    "core": ["id", "traceId", "startTime", "endTime", "parentObservationId", "type"],
    "basic": ["name", "level", "statusMessage", "sessionId", "isRootObservation"],
    "io": ["input", "output"],
    "metadata": ["metadata"],
    "model": ["providedModelName"],
    "usage": ["usageDetails"],
    "trace_context": ["tags", "traceName"],
}
_OPERATORS = {
    "=": operator.eq,
    ">=": operator.ge,
    "<": operator.lt,
    "all of": lambda value, given: set(value) >= set(given),
    "any of": lambda value, given: value in given,
}
_PARAMETERS = {
    "traceId": ("traceId", "="),
    "sessionId": ("sessionId", "="),
    "fromStartTime": ("startTime", ">="),
    "toStartTime": ("startTime", "<"),
    "fromTimestamp": ("timestamp", ">="),
    "toTimestamp": ("timestamp", "<"),
}


def read(server, route, query):
    one = {name: values[0] for name, values in query.items()}
    if server.version == 4:
        if route == "v2/observations":
            return _observations(server, one)
        if route == "v3/scores":
            scores = [_score(s, v3=True) for s in server.scores.values() if s["id"] in one["id"].split(",")]
            return 200, {"data": scores, "meta": {"limit": int(one["limit"])}}
    elif route == "traces":
        tests = [*_conditions(one), ("tags", "all of", query.get("tags", []))]
        return _numbered([trace for trace in _traces(server) if _matches(trace, tests)], one, server)
    elif route.startswith("traces/"):
        for trace in _traces(server):
            if trace["id"] == route.removeprefix("traces/"):
                rows = [_legacy(row) for row in server.rows if row["traceId"] == trace["id"]]
                return 200, trace | {"observations": rows, "scores": []}
    elif route == "v2/scores":
        wanted = one["scoreIds"].split(",")
        return _numbered(
            [_score(s, v3=False) for s in server.scores.values() if s["id"] in wanted], one, server
        )
    return NOT_FOUND


def _conditions(query):
    if "filter" in query:  # as on the real server, it replaces the other parameters
        return [(each["column"], each["operator"], each["value"]) for each in json.loads(query["filter"])]
    return [(*_PARAMETERS[name], value) for name, value in query.items() if name in _PARAMETERS]


def _matches(row, conditions):
    def value(column, given):
        return datetime.fromisoformat(given) if column in ("startTime", "timestamp") else given

    return all(_OPERATORS[op](value(key, row[key]), value(key, given)) for key, op, given in conditions)


def _observations(server, query):
    if int(query.get("limit", 50)) > 1000 or query.get("parseIoAsJson") == "true":
        return 400, {"message": "Invalid request data"}
    rows = [row for row in server.rows if _matches(row, _conditions(query))]
    rows.sort(key=lambda row: (row["startTime"], row["id"]), reverse=True)
    size = min(int(query.get("limit", 50)), server.page_size)
    page = int(query.get("cursor", 0))
    start = page // 2 * size
    data = [] if page % 2 else rows[start : start + size]  # every other page is empty, as real ones can be
    fields = ["core", *query.get("fields", "basic").split(",")]
    keys = [key for group in fields for key in _GROUPS.get(group, ())]
    data = [{key: _raw(key, row[key]) for key in keys} | _PRICES | {"projectId": "project"} for row in data]
    return 200, {"data": data, "meta": {"cursor": str(page + 1)} if start + size < len(rows) else {}}


def _raw(key, value):
    return json.dumps(value) if key in ("input", "output") and isinstance(value, dict | list) else value


def _numbered(items, query, server):
    if int(query.get("limit", 50)) > 100:
        return 400, {"message": "Invalid request data"}
    size, page = min(int(query.get("limit", 50)), server.page_size), int(query.get("page", 1))
    meta = {"page": page, "limit": size, "totalItems": len(items), "totalPages": math.ceil(len(items) / size)}
    return 200, {"data": items[(page - 1) * size : page * size], "meta": meta}


def _traces(server):
    first = {row["traceId"]: row for row in sorted(server.rows, key=lambda r: r["startTime"], reverse=True)}
    return [
        dict.fromkeys(["release", "version", "userId"])
        | {"id": trace_id, "timestamp": row["startTime"], "name": row["traceName"], "tags": row["tags"]}
        | {"sessionId": row["sessionId"], "public": False, "environment": "default", "htmlPath": "/trace"}
        for trace_id, row in first.items()
    ]


def _legacy(row):
    newer = ("isRootObservation", "providedModelName", "traceName", "sessionId", "tags")
    empty = ["completionStartTime", "version", "promptId", "promptName", "promptVersion", "latency"]
    empty += ["calculatedInputCost", "calculatedOutputCost", "calculatedTotalCost", "timeToFirstToken"]
    usage = {key: row["usageDetails"].get(key, 0) for key in ("input", "output", "total")}
    return (
        {key: value for key, value in row.items() if key not in newer}
        | dict.fromkeys(empty)
        | _PRICES
        | {"model": row["providedModelName"], "modelParameters": {}, "usage": usage | {"unit": "TOKENS"}}
        | {"costDetails": {}, "environment": "default"}
    )


def _score(score, *, v3):
    row = {key: score[key] for key in ("id", "name", "value", "dataType")}
    row |= {
        "source": "API",
        "environment": "default",
        "timestamp": _WHEN,
        "createdAt": _WHEN,
        "updatedAt": _WHEN,
    }
    if v3:
        value = bool(row["value"]) if row["dataType"] == "BOOLEAN" else row["value"]
        return row | {"projectId": "project", "value": value}
    row |= dict.fromkeys(["authorUserId", "configId", "queueId"])
    row |= {"traceId": score["traceId"], "comment": score.get("comment"), "metadata": {}}
    if row["dataType"] == "CATEGORICAL":
        return row | {"value": 0, "stringValue": score["value"]}
    return row | ({"stringValue": str(bool(row["value"]))} if row["dataType"] == "BOOLEAN" else {})
