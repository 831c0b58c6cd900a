"""Carries a run's id into other systems. Nothing here raises outside a run."""

import logging
import os

from backtrail.sdk import interceptor
from backtrail.sdk.span import new_run_id, parent_span


def headers() -> dict[str, str]:
    """Return W3C's `traceparent` and the run's id as request headers. They are empty outside a run."""
    if (active := parent_span()) is None:
        return {}
    run = active.shown_run_id()
    return {"traceparent": f"00-{run}-{active.span.id}-01", "x-run-id": run}


def idempotency_key() -> str:
    """Return a key that stays the same across the retries of one tool call. It starts with the run's id.

    Outside a tool each key is new, because a service drops the second of two requests that share a key.
    """
    active = parent_span()
    if tool := active and active.nearest("tool"):
        return tool.idempotency_key()
    if interceptor.active and (recorded := interceptor.active.idempotency_key()):
        return recorded
    return f"{active.shown_run_id() if active else new_run_id()}-{os.urandom(8).hex()}"


class RunFilter(logging.Filter):
    """Sets `run_id` and `span_id` on each record, to `-` outside a run. Add it to a handler."""

    def filter(self, record: logging.LogRecord) -> bool:
        active, fields = parent_span(), vars(record)
        # Behind a queue this runs a second time, on a thread that is in no run.
        fields.setdefault("run_id", active.shown_run_id() if active else "-")
        fields.setdefault("span_id", active.span.id if active else "-")
        return True
