import base64
import json

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from backtrail.errors import BacktrailError, TooLarge
from backtrail.ingest.otlp import requests
from backtrail.ingest.otlp.requests import read_logs, read_traces
from tests.ingest.reading import TRACE, calls, otlp_request, otlp_span, otlp_value, receive

MODEL = {
    "gen_ai.operation.name": "chat",
    "gen_ai.usage.input_tokens": 7,
    "flag": True,
    "share": 0.5,
    "list": ["a"],
}


def as_protobuf(*spans):
    ids = ("traceId", "spanId", "parentSpanId")
    spans = [
        span | {key: base64.b64encode(bytes.fromhex(span[key])).decode() for key in ids} for span in spans
    ]
    return ParseDict(json.loads(otlp_request(*spans)), ExportTraceServiceRequest()).SerializeToString()


def nested(depth):
    return [nested(depth - 1)] if depth else "leaf"


def test_both_encodings_give_the_same_spans():
    span = otlp_span(2, MODEL, error="boom")
    loose = span | {
        "traceId": TRACE.upper(),
        "startTimeUnixNano": int(span["startTimeUnixNano"]),
        "new": {},
        "kind": None,
    }
    loose["attributes"] = json.loads(json.dumps(span["attributes"]).replace(": 7", ': "7"'))
    (read,) = read_traces(as_protobuf(span), json=False).spans
    assert (read.tokens_in, read.status, read.duration_s) == (7, "error", 0.5)
    assert read_traces(otlp_request(loose), json=True).spans == [read]


@pytest.mark.parametrize(("body", "json"), [(b"", False), (b"", True), (b"{}", True)])
def test_an_empty_request(body, json):
    assert read_traces(body, json=json) == read_logs(body, json=json) == requests.Received()


@pytest.mark.parametrize(
    "bad", [{"traceId": "00" * 16}, {"spanId": "abcd"}, otlp_span(3, {"deep": nested(21)})]
)
@pytest.mark.parametrize("encode", [otlp_request, as_protobuf])
def test_one_bad_span_is_a_partial_success(bad, encode):
    received = read_traces(encode(otlp_span(2) | bad, otlp_span(1)), json=encode is otlp_request)
    assert (len(received.spans), received.rejected) == (1, 1)
    assert "left out" in received.why


def test_a_span_with_too_many_events_is_left_out():
    assert read_traces(as_protobuf(otlp_span(1, events=[("", {})] * 50_001)), json=False).rejected == 1


def test_half_a_surrogate_pair_costs_no_span():
    """JavaScript cuts strings by UTF-16 units."""
    received = read_traces(otlp_request(otlp_span(1, {"note": "cut \ud83d"}), otlp_span(2)), json=True)
    assert len(received.spans) == 2


@pytest.mark.parametrize(
    ("body", "json"),
    [(b"\n\xff", False), (b"{", True), (b"[]", True), (b'{"a":' + b"[" * 10**5, True)],
    ids=["protobuf", "cut", "array", "deep"],
)
def test_a_malformed_request(body, json):
    with pytest.raises(BacktrailError, match="cannot be read"):
        read_traces(body, json=json)


def test_too_many_spans_are_refused_before_they_are_read():
    for body, is_json in [
        (b"\n\x00" * (requests.MAX_SPANS + 1), False),
        (otlp_request(*[{}] * 2_000_001), True),
    ]:
        with pytest.raises(TooLarge):
            read_traces(body, json=is_json)


def test_commas_in_text_are_not_counted_as_values():
    spans = [otlp_span(number, {"note": 'a\\",' * 10_000}) for number in range(1, 202)]
    assert len(read_traces(otlp_request(*spans), json=True).spans) == 201


def test_a_span_past_the_size_limit_is_left_out(monkeypatch):
    monkeypatch.setattr(requests, "MAX_TEXT", 2**20)
    received = read_traces(as_protobuf(otlp_span(1), otlp_span(2, {"note": "x" * 2**20})), json=False)
    assert (len(received.spans), received.why) == (1, "a span was left out: it is larger than 1 MiB")


def test_a_calls_log_records_may_be_split_over_requests_and_sent_twice(workspace):
    def send(*records):
        logged = [
            {"traceId": TRACE, "spanId": f"{span:016x}", "eventName": name, "body": otlp_value(body)}
            for span, name, body in records
        ]
        request = {
            "resourceLogs": [{"scopeLogs": [{"logRecords": [*logged, {"body": otlp_value("hello")}]}]}]
        }
        received = read_logs(json.dumps(request).encode(), json=True)
        assert received.rejected == 0
        workspace.pipeline.write(received.spans)

    ask = {"tool_calls": [{"id": "c", "function": {"name": "find", "arguments": "{}"}}]}
    question = (2, "gen_ai.user.message", {"content": "Where?"})
    rest = [(2, "gen_ai.choice", {"message": ask}), (3, "gen_ai.assistant.message", ask)]
    rest.append((3, "gen_ai.tool.message", {"id": "c", "content": "sent"}))
    for records in ([question], rest, rest):
        send(*records)
    run = receive(workspace, otlp_span(1), otlp_span(2, MODEL), otlp_span(3, MODEL))
    assert (run.turns, run.tokens_in, run.question) == (2, 14, "Where?")
    assert [(call.name, call.output.preview) for call in calls(workspace)] == [("find", "sent")]
