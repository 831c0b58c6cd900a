"""Records one call of a provider's client, from its first attempt to the end of its reply."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from backtrail.integrations.clients.response_capture import capture_response
from backtrail.integrations.framework_run import note_turn, take_chat_span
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
    def __init__(self, client: Any, api: ProviderApi, body: Any) -> None:
        self.active: ActiveSpan | None = None
        self.retry_reason = _NO_REPLY  # why the last attempt failed
        self._client = client
        self._api = api
        self._model = _text(as_dict(body).get("model"))  # some clouds move it from the body to the address
        self._outer = current.get()

    def start_attempt(self, request: Any) -> None:
        """Open the span, or count a retry. Raises `Braked` if the run's limits forbid the call."""
        if self.active:
            annotations.retry(self.retry_reason)
            self.retry_reason = _NO_REPLY
            return
        try:
            current.set(self._outer)
            active = model_span(self._api.name, parent_span() or take_chat_span())
            self._describe(active, _split(_without_surrogates(request.content)))
            active.open()
            note_turn(active)
        except Braked:
            raise
        except Exception as error:
            guard.on_error(error)
        else:
            self.active = active
            self._outer = current.get()
            current.set(active)

    @guard.suppress_internal_errors
    def read_response(self, response: Any, *, streamed: bool) -> None:
        """Arrange for the span to end once the caller has read a successful response."""
        active = self.active
        if active is None or not response.is_success:
            return
        self.active = None
        current.set(self._outer)
        if streamed:
            on_end = partial(_end_stream, active, self._api, self._client._make_sse_decoder())
        else:
            on_end = partial(_end_whole, active)
        capture_response(response, on_end)

    def end_request(self, error: BaseException | None) -> None:
        if active := self.active:
            current.set(self._outer)
            active.fail(error) if error else active.finish()

    def _describe(self, active: ActiveSpan, body: dict[str, msgspec.Raw]) -> None:
        span, api = active.span, self._api
        span.instrumentation = "wrap"
        span.model = span.requested_model = self._model
        span.provider_url = str(self._client.base_url)
        given = bytes(body.pop(api.context, b"null"))
        messages = [given[1:-1].strip()] if given.startswith(b"[") else [_message("user", given)]
        messages.insert(0, _message("system", bytes(body.pop(api.system, b"null"))))
        span.input = b"[%b]" % b",".join(filter(None, messages))
        span.request = encode(body)


def _text(value: Any) -> str | None:
    return value if type(value) is str and value else None


def _message(role: str, content: bytes) -> bytes:
    return b"" if content == b"null" else encode({"role": role, "content": msgspec.Raw(content)})


def _without_surrogates(data: bytes) -> bytes:
    """Escape any half of a surrogate pair, which providers accept and our decoder does not."""
    return snapshot(json.loads(data))[0] if b"\\ud" in data else data


@guard.suppress_internal_errors
def _end_whole(active: ActiveSpan, pieces: list[bytes], error: BaseException | None) -> None:
    data = b"".join(pieces)
    try:
        response = decode(_without_surrogates(data))
    except ValueError:
        response = data.decode(errors="replace") or None
    else:
        error = None  # all of it was read
    _end(active, response, error)


@guard.suppress_internal_errors
def _end_stream(
    active: ActiveSpan, api: ProviderApi, decoder: Any, pieces: list[bytes], error: BaseException | None
) -> None:
    events = list(_events(decoder, pieces))
    response, complete = api.assemble(events)
    last = events[-1] if events else {}
    if last.get("error") or last.get("type") == "error":
        response["error"] = last.get("error") or last
    is_done = b"".join(pieces[-2:]).rstrip().endswith(b"[DONE]")
    if isinstance(error, GeneratorExit) and (complete or response.get("error") or is_done):
        error = None  # the caller had nothing left to read
    _end(active, response if events else None, error)


def _events(decoder: Any, pieces: list[bytes]) -> Iterator[dict[str, Any]]:
    for event in decoder.iter_bytes(iter([b"".join(pieces)])):
        try:
            yield as_dict(decode(_without_surrogates(event.data.encode())))
        except ValueError:  # `[DONE]`, or half an event
            continue


def _end(active: ActiveSpan, response: Any, error: BaseException | None) -> None:
    span, fields = active.span, as_dict(response)
    span.model = _text(fields.get("model")) or span.model
    span.response_id = _text(fields.get("id"))
    request = span.request if isinstance(span.request, bytes) else b""
    set_usage(span, fields, decode(request) if b'"service_tier"' in request else None)
    if (
        active.parent and (outer := active.parent.span).kind == "model"
    ):  # a `@model` function around this call
        outer.provider_url, outer.billing = span.provider_url, span.billing
    if response is not None:
        span.output = encode(response)
    if error:
        active.fail(error)
    elif failure := fields.get("error"):  # sent with status 200
        span.error = Failure("APIError", str(as_dict(failure).get("message") or failure))
        active.end("error")
    else:
        active.end("ok")
