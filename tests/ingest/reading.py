"""What the intake tests share."""

import io
import json

from backtrail.ingest.files.importer import Importer
from backtrail.ingest.otlp.requests import read_traces
from backtrail.trace.tree import build_tree

TRACE = "7c02a91f" * 4


def import_bytes(workspace, content, agent=None):
    importer = Importer(workspace, agent)
    importer.read(io.BufferedReader(io.BytesIO(content)), "file", "agent")
    return importer.result


def import_json(workspace, document):
    return import_bytes(workspace, json.dumps(document).encode())


def summary(workspace, run=TRACE):
    stored = workspace.store.run(run)
    return stored and stored.summary


def tree(workspace, run=TRACE):
    return build_tree(workspace.store.spans(run))


def calls(workspace, run=TRACE):
    return [span for span in tree(workspace, run) if span.kind == "tool"]


def otlp_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": otlp_attributes(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [otlp_value(item) for item in value]}}
    return {
        {str: "stringValue", int: "intValue", float: "doubleValue", bool: "boolValue"}[type(value)]: value
    }


def otlp_attributes(attributes):
    return [{"key": key, "value": otlp_value(value)} for key, value in attributes.items()]


def otlp_span(number, attributes=None, *, parent=1, name="span", events=(), error=None, **fields):
    """Span 1 is the root, and the others follow each other a second apart."""
    start = 1_790_000_000 + number
    return {
        "traceId": TRACE,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if number != parent else "",
        "name": name,
        "startTimeUnixNano": f"{start}000000000",
        "endTimeUnixNano": f"{start + 100 * (number == 1)}500000000",
        "attributes": otlp_attributes(attributes or {}),
        "events": [{"name": event, "attributes": otlp_attributes(values)} for event, values in events],
        "status": {} if error is None else {"code": 2, "message": error},
        **fields,
    }


def otlp_request(*spans, resource=None):
    holder = {"resource": {"attributes": otlp_attributes(resource or {})}, "scopeSpans": [{"spans": spans}]}
    return json.dumps({"resourceSpans": [holder]}).encode()


def receive(workspace, *spans, resource=None):
    received = read_traces(otlp_request(*spans, resource=resource), json=True)
    assert received.rejected == 0, received.why
    workspace.pipeline.write(received.spans)
    return summary(workspace)
