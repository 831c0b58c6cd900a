"""Carrying a run's id into other systems. Nothing here raises outside a run."""

import logging
import os

from backtrail.sdk import interceptor
from backtrail.sdk.span import new_run_id, parent_span


def headers() -> dict[str, str]:
    """For an outgoing request: W3C's `traceparent`, and the run's id. Empty outside a run."""
    if (frame := parent_span()) is None:
        return {}
    run = frame.shown_run_id()
    return {"traceparent": f"00-{run}-{frame.span.id}-01", "x-run-id": run}


def idempotency_key() -> str:
    """The same across the retries of one tool call, and different for any other. It starts with the run's id.

    Outside a tool each key is new: one that two effects shared would make their target drop the second.
    """
    frame = parent_span()
    if tool := frame and frame.nearest("tool"):
        return tool.idempotency_key()
    if interceptor.active and (recorded := interceptor.active.idempotency_key()):
        return recorded
    return f"{frame.shown_run_id() if frame else new_run_id()}-{os.urandom(8).hex()}"


class RunFilter(logging.Filter):
    """Sets `run_id` and `span_id` on each record, to `-` outside a run. Add it to a handler."""

    def filter(self, record: logging.LogRecord) -> bool:
        frame, fields = parent_span(), vars(record)
        # Behind a queue this runs a second time, on a thread that is in no run.
        fields.setdefault("run_id", frame.shown_run_id() if frame else "-")
        fields.setdefault("span_id", frame.span.id if frame else "-")
        return True
