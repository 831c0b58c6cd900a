"""Queries as SQL conditions. Users' values only ever travel as parameters."""

from datetime import datetime
from typing import Any

from backtrail.store.interface import RunQuery, RunScope, read_cursor
from backtrail.trace.times import to_us

Filter = tuple[str, dict[str, Any]]

_SCOPE = {"agent": "agent = :agent", "env": "env = :env", "version": "version = :version"}
_RUNS = {
    "session": "session = :session",
    "since": "at >= :since",
    "until": "at < :until",
    "id_prefix": "id >= :id_prefix AND id < :id_prefix || 'g'",
    "replay_of": "replay_of = :replay_of",
}


def scope_filter(scope: RunScope | RunQuery) -> Filter:
    """Leaves the time range to the caller."""
    conditions = _SCOPE | ({"env": "env IS NULL"} if scope.env == "" else {})
    return _given(scope, conditions)


def run_filter(query: RunQuery) -> Filter:
    """Leaves `words`, `mentions` and `counted` to the caller."""
    scope, values = scope_filter(query)
    own, own_values = _given(query, _RUNS)
    conditions = ["at IS NOT NULL", scope, own]
    values |= own_values
    # The odd-looking conditions are those of partial indexes, which SQLite uses only when it sees them.
    if query.stop:
        conditions.append("stop = :stop" + ("" if query.stop == "answered" else " AND stop != 'answered'"))
        values["stop"] = query.stop
    if query.failed is not None:
        conditions.append("failed" if query.failed else "NOT failed")
    if query.with_detail:
        conditions.append("detail = 'kept'")
    if not (query.replays or query.replay_of):
        conditions.append("replay_of IS NULL")
    for name, cursor, sign in (("before", query.before, "<"), ("after", query.after, ">")):
        if cursor:
            at, values[f"{name}_id"] = read_cursor(cursor)
            values[name] = to_us(at)
            conditions.append(f"at {sign}= :{name} AND (at, id) {sign} (:{name}, :{name}_id)")
    return " AND ".join(conditions), values


def _given(query: RunScope | RunQuery, conditions: dict[str, str]) -> Filter:
    values = {name: value for name in conditions if (value := getattr(query, name)) is not None}
    sql = " AND ".join(conditions[name] for name in values) or "1"
    return sql, {
        name: to_us(value) if isinstance(value, datetime) else value for name, value in values.items()
    }
