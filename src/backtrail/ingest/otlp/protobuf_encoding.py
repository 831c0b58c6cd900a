"""OTLP's binary encoding."""

import base64
from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from backtrail.ingest.span_data import Attributes, OtelSpanData, Unreadable, bounded, check_nesting

_ENTRIES = (Span.SPAN_KIND_SERVER, Span.SPAN_KIND_CONSUMER)
_ERROR = Status.STATUS_CODE_ERROR


def _envelope_type() -> Any:
    """A message whose fields 1 and 2 are left as bytes, which fits every level above a span or log record.

    Spans are then parsed one at a time: a bad one fails alone, and they can be counted before they take
    up memory.
    """
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="envelope.proto", syntax="proto3")
    envelope = file.message_type.add(name="Envelope")
    for number, name in enumerate(("first", "second"), 1):
        envelope.field.add(name=name, number=number, type=field.TYPE_BYTES, label=field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Envelope"))


_Envelope = _envelope_type()


def has_more_fields_than(most: int, body: bytes) -> bool:
    """Counts short fields, the ones that swell when parsed, by their lengths: text has no such bytes."""
    return len(body) > 2 * most and len(body) - len(body.translate(None, bytes(range(9)))) > most


def groups(body: bytes) -> Iterator[tuple[Attributes, Any]]:
    """Each scope's encoded spans or log records, with their resource. Raises `Unreadable`."""
    try:
        for encoded in _Envelope.FromString(body).first:
            holder = _Envelope.FromString(encoded)
            resource = _attributes(Resource.FromString(b"".join(holder.first)).attributes)
            for scope in holder.second or [b""]:
                yield resource, _Envelope.FromString(scope).second
    except DecodeError:
        raise Unreadable("it is not an OTLP protobuf message") from None


def span(encoded: bytes, resource: Attributes) -> OtelSpanData:
    try:
        sent = Span.FromString(encoded)
    except DecodeError:
        raise Unreadable("it is not valid protobuf") from None
    status, events = sent.status, sent.events
    return OtelSpanData(
        trace=sent.trace_id.hex(),
        id=sent.span_id.hex(),
        parent=sent.parent_span_id.hex(),
        name=sent.name,
        start_ns=sent.start_time_unix_nano,
        end_ns=sent.end_time_unix_nano,
        attributes=_attributes(sent.attributes),
        events=[(event.name, _attributes(event.attributes)) for event in bounded(events)] if events else [],
        failed=status.code == _ERROR,
        status_message=status.message,
        is_entry=sent.kind in _ENTRIES,
        resource=resource,
    )


def log(encoded: bytes) -> tuple[str, str, int, str, Attributes, Any]:
    """Trace id, span id, time, event name, attributes and body."""
    try:
        sent = LogRecord.FromString(encoded)
    except DecodeError:
        raise Unreadable("it is not valid protobuf") from None
    time = sent.time_unix_nano or sent.observed_time_unix_nano
    body = _value(sent.body, 0)
    return sent.trace_id.hex(), sent.span_id.hex(), time, sent.event_name, _attributes(sent.attributes), body


def _attributes(pairs: Any, depth: int = 0) -> Attributes:
    return {pair.key: (value := pair.value).string_value or _value(value, depth) for pair in bounded(pairs)}


def _value(value: AnyValue, depth: int) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        check_nesting(depth + 1)
        return [_value(item, depth + 1) for item in bounded(value.array_value.values)]
    if kind == "kvlist_value":
        check_nesting(depth + 1)
        return _attributes(value.kvlist_value.values, depth + 1)
    if kind == "bytes_value":
        return base64.b64encode(value.bytes_value).decode()
    return getattr(value, kind) if kind else None
