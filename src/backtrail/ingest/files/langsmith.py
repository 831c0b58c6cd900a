"""Reads LangSmith's runs, which are its spans: from its API, its command or the SDK's uploads."""

from collections.abc import Iterable, Iterator
from typing import Any

from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.files.records import Record
from backtrail.ingest.files.spans import function_span, id_of, read_spans
from backtrail.ingest.span_data import OtelSpanData, Unreadable, nanoseconds
from backtrail.trace.raw import RawSpan
from backtrail.trace.values import as_dict, objects

_RUN_TYPES = ("llm", "tool", "chain", "retriever", "embedding", "prompt", "parser")
_UUID_CHARS = 36


def matches(record: dict[str, Any]) -> bool:
    is_run = (
        record.get("run_type") in _RUN_TYPES or "dotted_order" in record or record.get("operation") == "patch"
    )
    return is_run and ("id" in record or "run_id" in record) and "messages" not in record


def read(records: Iterable[Record]) -> Iterator[Record]:
    """Read runs. The SDK uploads a run's start and end separately, so a run waits until it has both."""
    waiting: dict[str | None, Record] = {}
    for where, part in records:
        run_id = text(part.get("id") or part.get("run_id"))
        where, run = waiting.pop(run_id, Record(where, {}))
        run |= {field: value for field, value in part.items() if value not in (None, {})}
        if "run_type" in run and "end_time" in run and ("outputs" in run or "error" in run):
            yield Record(where, read_spans(_with_children(run), _span))
        else:
            waiting[run_id] = Record(where, run)
    for where, run in waiting.values():
        if "run_type" in run:
            yield Record(where, read_spans(_with_children(run), _span))
        else:
            yield Record(where, Unreadable("it is the end of a LangSmith run whose start is not in the file"))


def _with_children(run: dict[str, Any]) -> Iterator[dict[str, Any]]:
    run = run | {"id": run.get("id") or run.get("run_id")}
    # `dotted_order` lists the run's ancestors, from the root down, each as a time and an id.
    root = str(run.get("dotted_order") or "").partition(".")[0][-_UUID_CHARS:]
    run["trace_id"] = run.get("trace_id") or root or (None if run.get("parent_run_id") else run["id"])
    yield run
    for child in objects(run.get("child_runs")):
        yield from _with_children(child | {"trace_id": run["trace_id"], "parent_run_id": run["id"]})


def _span(run: dict[str, Any]) -> RawSpan:
    if not run["trace_id"]:
        raise Unreadable("it has no trace_id. Export the runs with that field")
    extra = as_dict(run.get("extra"))
    metadata = as_dict(extra.get("metadata") or run.get("metadata") or run.get("custom_metadata"))
    parent, error = run.get("parent_run_id"), text(run.get("error"))
    span = OtelSpanData(
        trace=id_of(run["trace_id"], 32),
        id=id_of(run["id"], 16),
        parent=id_of(parent, 16) if parent else None,
        name=text(run.get("name")) or "",
        start_ns=nanoseconds(run.get("start_time")),
        end_ns=nanoseconds(run.get("end_time")),
        failed=error is not None,
        status_message=error or "",
        attributes={
            "metadata": metadata,
            "llm.model_name": metadata.get("ls_model_name"),
            "llm.provider": metadata.get("ls_provider"),
            "llm.invocation_parameters": extra.get("invocation_params"),
            "gen_ai.tool.definitions": as_dict(extra.get("invocation_params")).get("tools"),
            "tool.id": extra.get("tool_call_id"),
            "user.id": metadata.get("user_id"),
            "session.id": metadata.get("session_id") or metadata.get("conversation_id"),
            "service.version": metadata.get("revision_id"),
        },
    )
    outputs = run.get("outputs")
    if as_dict(outputs).keys() == {"output"}:  # the SDK wraps what is not an object
        outputs = run["outputs"]["output"]
    totals = present(
        prompt_tokens=run.get("prompt_tokens"),
        completion_tokens=run.get("completion_tokens"),
        input_token_details=run.get("prompt_token_details"),
        total_cost=run.get("total_cost"),
    )
    usage = (metadata.get("usage_metadata"), run.get("token_usage"), totals)
    return function_span(span, str(run.get("run_type")).upper(), run.get("inputs"), outputs, usage)
