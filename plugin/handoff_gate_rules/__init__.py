"""The gate's rules, as plain functions of plain data. The gate and the trace review both use them.

This package needs only the standard library, and is not a public API. It answers these questions:

- `goals`: are two goals the same job, plainly different jobs, or unclear?
- `results`: does a worker's answer report a success, a failure or unfinished work?
- `tools`: does a tool read, change or write?
- `launches`: should this call start a worker? Start reading at `decide`.
- `writes`: does this write repeat another worker's?
- `conduct`: what do a worker's tool calls say about its job?
- `endings`: is the planner stuck, and which jobs never ran?

Each call for a worker is an `attempts.Attempt`, and a `history.History` holds the attempts of one user turn.
"""
