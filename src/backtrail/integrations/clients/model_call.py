"""One model call of a wrapped client, from its first attempt to the end of its reply."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from backtrail.ingest.conventions.attributes import text
from backtrail.integrations.clients.response_capture import capture_response
from backtrail.llm.providers import ProviderApi
from backtrail.llm.usage import set_usage
from backtrail.sdk import annotations, guard
from backtrail.sdk.calls import model_span
from backtrail.sdk.exceptions import Braked
from backtrail.sdk.span import ActiveSpan, current, parent_span
from backtrail.trace.records import Failure
from backtrail.trace.values import as_dict, decode, encode, snapshot

_NO_REPLY = "no reply"
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ModelCall:
    def __init__(self, client: Any, dialect: ProviderApi, asked: Any) -> None:
        self.frame: ActiveSpan | None = None
        self.setback = _NO_REPLY  # why the last attempt failed
        self._client = client
        self._dialect = dialect
        self._model = text(as_dict(asked).get("model"))  # some clouds move it from the body to the address
        self._outer = current.get()

    def attempt(self, request: Any) -> None:
        """Raises `Braked` where the run's limits forbid the call."""
        if self.frame:
            annotations.retry(self.setback)
            self.setback = _NO_REPLY
            return
        try:
            current.set(self._outer)
            frame = model_span(self._dialect.name, parent_span())
            self._describe(frame, _split(_valid(request.content)))
            frame.open()
        except Braked:
            raise
        except Exception as error:
            guard.on_error(error)
        else:
            self.frame = frame
            self._outer = current.get()
            current.set(frame)

    @guard.suppress_internal_errors
    def answered(self, handed: dict[str, Any]) -> None:
        response, frame = handed["response"], self.frame
        if frame is None or not response.is_success:
            return
        self.frame = None
        current.set(self._outer)
        if handed["stream"]:
            ending = partial(_end_stream, frame, self._dialect, self._client._make_sse_decoder())
        else:
            ending = partial(_end_whole, frame)
        capture_response(response, ending)

    def leave(self, error: BaseException | None) -> None:
        if frame := self.frame:
            current.set(self._outer)
            frame.fail(error) if error else frame.finish()

    def _describe(self, frame: ActiveSpan, body: dict[str, msgspec.Raw]) -> None:
        span, dialect = frame.span, self._dialect
        span.instrumentation = "wrap"
        span.model = span.requested_model = self._model
        span.provider_url = str(self._client.base_url)
        given = bytes(body.pop(dialect.context, b"null"))
        messages = [given[1:-1].strip()] if given.startswith(b"[") else [_message("user", given)]
        messages.insert(0, _message("system", bytes(body.pop(dialect.system, b"null"))))
        span.input = b"[%b]" % b",".join(filter(None, messages))
        span.request = encode(body)


def _message(role: str, content: bytes) -> bytes:
    return b"" if content == b"null" else encode({"role": role, "content": msgspec.Raw(content)})


def _valid(data: bytes) -> bytes:
    """Half of a surrogate pair is JSON to a provider, but not to our decoder."""
    return snapshot(json.loads(data))[0] if b"\\ud" in data else data


@guard.suppress_internal_errors
def _end_whole(frame: ActiveSpan, pieces: list[bytes], error: BaseException | None) -> None:
    data = b"".join(pieces)
    try:
        response = decode(_valid(data))
    except ValueError:
        response = data.decode(errors="replace") or None
    else:
        error = None  # all of it was read
    _end(frame, response, error)


@guard.suppress_internal_errors
def _end_stream(
    frame: ActiveSpan, dialect: ProviderApi, decoder: Any, pieces: list[bytes], error: BaseException | None
) -> None:
    events = list(_events(decoder, pieces))
    response, complete = dialect.assemble(events)
    last = events[-1] if events else {}
    if last.get("error") or last.get("type") == "error":
        response["error"] = last.get("error") or last
    said_done = b"".join(pieces[-2:]).rstrip().endswith(b"[DONE]")
    if isinstance(error, GeneratorExit) and (complete or response.get("error") or said_done):
        error = None  # the caller had nothing left to read
    _end(frame, response if events else None, error)


def _events(decoder: Any, pieces: list[bytes]) -> Iterator[dict[str, Any]]:
    for event in decoder.iter_bytes(iter([b"".join(pieces)])):
        try:
            yield as_dict(decode(_valid(event.data.encode())))
        except ValueError:  # `[DONE]`, or half an event
            continue


def _end(frame: ActiveSpan, response: Any, error: BaseException | None) -> None:
    span, stated = frame.span, as_dict(response)
    span.model = text(stated.get("model")) or span.model
    span.response_id = text(stated.get("id"))
    request = span.request if isinstance(span.request, bytes) else b""
    set_usage(span, stated, decode(request) if b'"service_tier"' in request else None)
    if frame.parent and (outer := frame.parent.span).kind == "model":  # a `@model` function around this call
        outer.provider_url, outer.billing = span.provider_url, span.billing
    if response is not None:
        span.output = encode(response)
    if error:
        frame.fail(error)
    elif failure := stated.get("error"):  # sent with status 200
        span.error = Failure("APIError", str(as_dict(failure).get("message") or failure))
        frame.end("error")
    else:
        frame.end("ok")
