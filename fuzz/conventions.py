"""Fuzzes OTLP and the conventions: python -m fuzz.conventions -max_total_time=30"""

import sys
from contextlib import suppress

import atheris
import msgspec

with atheris.instrument_imports(include=["backtrail"]):
    from backtrail.errors import BacktrailError
    from backtrail.ingest.mapping import to_raw
    from backtrail.ingest.otlp.requests import read_logs, read_traces
    from backtrail.ingest.span_data import OtelSpanData, Unreadable
    from backtrail.llm.messages import read_message, read_reply
    from backtrail.trace.records import SpanFields
    from backtrail.trace.values import decode, snapshot
    from fuzz.documents import members, word, words_in

WORDS = words_in("ingest/conventions/*.py", "llm/messages/*.py", "ingest/failures.py")
MARKS = [{}, {"backtrail.kind": "model"}, {"backtrail.kind": "run"}, {"openinference.span.kind": "LLM"}]
MARKS += [
    {"gen_ai.operation.name": "execute_tool"},
    {"traceloop.span.kind": "tool"},
    {"llm.request.type": "chat"},
]


def check(data):
    """Any request is read or refused, and any attributes give a span whose fields have their types."""
    for read in (read_traces, read_logs):
        for json in (True, False):
            with suppress(BacktrailError):
                read(data, json=json)
    source = atheris.FuzzedDataProvider(data)

    def attributes():
        return decode(snapshot(members(source, WORDS))[0])

    observed = OtelSpanData(
        trace="a" * 32,
        id="b" * 16,
        failed=source.ConsumeBool(),
        attributes=source.PickValueInList(MARKS) | attributes(),
        events=[(word(source, WORDS), attributes()) for _ in range(source.ConsumeIntInRange(0, 2))],
        resource=attributes(),
    )
    with suppress(Unreadable):
        span = to_raw(observed)
        msgspec.convert(span, SpanFields, from_attributes=True)
        for message in span.input if type(span.input) is list else ():
            read_message(decode(message))
        read_reply(decode(span.output or b"null"))


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
