"""Decodes OTLP's JSON encoding, with the base64 ids, named enums and old field names found in files."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from backtrail.ingest.json_size import size_problem
from backtrail.ingest.span_data import Attributes, OtelSpanData, Unreadable, bounded, check_nesting, hex_id
from backtrail.llm.messages import repaired

T = TypeVar("T")

_ENTRY_KINDS = (2, 5, "SPAN_KIND_SERVER", "SPAN_KIND_CONSUMER")
_ERROR = (2, "STATUS_CODE_ERROR")


class _OtlpMessage(Struct, rename="camel", gc=False):
    """Base class of the messages. Every field is optional, since protobuf's JSON form allows null."""


class _AnyValue(_OtlpMessage):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    bytes_value: str | None = None
    array_value: "_Array | None" = None
    kvlist_value: "_Pairs | None" = None


class _Pair(_OtlpMessage):
    key: str = ""
    value: _AnyValue | None = None


class _Array(_OtlpMessage):
    values: list[_AnyValue] | None = None


class _Pairs(_OtlpMessage):
    values: list[_Pair] | None = None


class _Attributed(_OtlpMessage):
    name: str | None = None
    attributes: list[_Pair] | None = None


class _Status(_OtlpMessage):
    code: int | str | None = None
    message: str | None = None


class _OtlpSpan(_Attributed):
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    kind: int | str | None = None
    start_time_unix_nano: int | None = None
    end_time_unix_nano: int | None = None
    events: list[_Attributed] | None = None
    status: _Status | None = None


class _Log(_Attributed):
    trace_id: str | None = None
    span_id: str | None = None
    time_unix_nano: int | None = None
    observed_time_unix_nano: int | None = None
    event_name: str | None = None
    body: _AnyValue | None = None


class _ScopeGroup(_OtlpMessage):
    spans: list[Raw] | None = None
    log_records: list[Raw] | None = None


class _ResourceGroup(_OtlpMessage):
    resource: _Attributed | None = None
    scope_spans: list[_ScopeGroup] | None = None
    instrumentation_library_spans: list[_ScopeGroup] | None = None
    scope_logs: list[_ScopeGroup] | None = None


class _ExportRequest(_OtlpMessage):
    resource_spans: list[_ResourceGroup] | None = None
    resource_logs: list[_ResourceGroup] | None = None


# Not strict, so that integers may come as strings.
_REQUEST = msgspec.json.Decoder(_ExportRequest, strict=False)
_SPAN = msgspec.json.Decoder(_OtlpSpan, strict=False)
_LOG = msgspec.json.Decoder(_Log, strict=False)


def groups(body: bytes, *, logs: bool) -> Iterator[tuple[Attributes, Iterable[Any]]]:
    """Yield each scope's encoded spans or log records, with their resource. Raises `Unreadable`."""
    try:
        request = _decode(_REQUEST, b"{}" if not body or body.isspace() else body)
    except Unreadable as error:
        if size_problem(body):
            raise
        try:
            request = _decode(_REQUEST, repaired(body))
        except (RecursionError, ValueError):
            raise error from None
    for group in (request.resource_logs if logs else request.resource_spans) or ():
        resource = _attributes(group.resource.attributes if group.resource else None)
        for scope in group.scope_logs or group.scope_spans or group.instrumentation_library_spans or ():
            yield resource, (scope.log_records if logs else scope.spans) or ()


def span(encoded: bytes, resource: Attributes) -> OtelSpanData:
    sent = _decode(_SPAN, encoded)
    status = sent.status or _Status()
    return OtelSpanData(
        trace=hex_id(sent.trace_id, 32),
        id=hex_id(sent.span_id, 16),
        parent=hex_id(sent.parent_span_id, 16),
        name=sent.name or "",
        start_ns=sent.start_time_unix_nano or 0,
        end_ns=sent.end_time_unix_nano or 0,
        attributes=_attributes(sent.attributes),
        events=[(event.name or "", _attributes(event.attributes)) for event in bounded(sent.events or ())],
        failed=status.code in _ERROR,
        status_message=status.message or "",
        is_entry=sent.kind in _ENTRY_KINDS,
        resource=resource,
    )


def log(encoded: bytes) -> tuple[str, str, int, str, Attributes, Any]:
    """Return a log record's trace id, span id, time, event name, attributes and body."""
    sent = _decode(_LOG, encoded)
    time = sent.time_unix_nano or sent.observed_time_unix_nano or 0
    trace, span_id = hex_id(sent.trace_id, 32), hex_id(sent.span_id, 16)
    return trace, span_id, time, sent.event_name or "", _attributes(sent.attributes), _value(sent.body, 0)


def _decode(decoder: msgspec.json.Decoder[T], encoded: bytes) -> T:
    try:
        return decoder.decode(encoded)
    except msgspec.DecodeError as error:
        raise Unreadable(f"it is not OTLP JSON: {error}") from None
    except UnicodeDecodeError:
        raise Unreadable("it is not UTF-8") from None
    except RecursionError:
        raise Unreadable("it is nested too deeply") from None


def _attributes(pairs: list[_Pair] | None, depth: int = 0) -> Attributes:
    return {
        pair.key: value.string_value or _value(value, depth)
        for pair in bounded(pairs or ())
        if (value := pair.value)
    }


def _value(value: _AnyValue | None, depth: int) -> Any:
    if value is None:
        return None
    for plain in (value.int_value, value.string_value, value.double_value, value.bool_value):
        if plain is not None:
            return plain
    check_nesting(depth + 1)
    if value.array_value:
        return [_value(item, depth + 1) for item in bounded(value.array_value.values or ())]
    if value.kvlist_value:
        return _attributes(value.kvlist_value.values, depth + 1)
    return value.bytes_value
