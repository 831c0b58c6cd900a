"""Answers a wrapped client's HTTP request in a replay: from the recording, or from a live model."""

import ast
import inspect
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from backtrail.llm.addresses import at_base_url, is_bedrock_stream, with_model
from backtrail.llm.providers import MESSAGES
from backtrail.llm.requests import refused_by, without
from backtrail.llm.streams import bedrock_stream, event_stream
from backtrail.replay.clock import real_clock
from backtrail.replay.live_calls import Forker, LiveResult
from backtrail.replay.recording import Experiment, Outcome, RecordedCall
from backtrail.sdk.interceptor import AUTHORIZE
from backtrail.trace.raw import RawSpan
from backtrail.trace.values import decode, encode

_STATUS = re.compile(r"Error code: (\d{3})(?: - (.*))?", re.DOTALL)
_ENCODING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")
# Anthropic's client puts its own error in place of the transport's while the body is read.
_WRAPPED_ERRORS = {"APIConnectionError": "ReadError", "APITimeoutError": "ReadTimeout"}

Function = Callable[..., Any]
Headers = list[tuple[str, str]]
Head = tuple[int, Headers]


def recorded_response(request: Any, call: RecordedCall, streamed: bool) -> Any:
    """Return the recorded response. The library then builds its objects or raises, as it did before."""
    http, status, content_type = _library(request), 200, "application/json"
    failure = _transport_error(request, call)
    if call.output is None and call.error and (stated := _STATUS.match(call.error.message)):
        status, body = int(stated[1]), _error_body(stated[2] or "")
    elif call.output is None:
        timed_out = call.error is None or "Timeout" in call.error.type
        raise (http.ReadTimeout if timed_out else http.ConnectError)("as recorded", request=request)
    elif is_bedrock_stream(str(request.url)):
        content_type, body = "application/vnd.amazon.eventstream", bedrock_stream(decode(call.output))
    elif streamed:
        content_type = "text/event-stream"
        body = event_stream(call.name, decode(call.output), broken_off=bool(failure))
    else:
        body = call.output
    headers = {"content-type": content_type, "x-should-retry": "false"}

    class RecordedBody(http.ByteStream):  # type: ignore[misc,name-defined]
        def __iter__(self) -> Iterator[bytes]:
            yield body
            if failure:
                raise failure

        async def __aiter__(self) -> AsyncIterator[bytes]:
            for piece in self:
                yield piece

    return http.Response(status, headers=headers, stream=RecordedBody(body), request=request)


def _transport_error(request: Any, call: RecordedCall) -> Exception | None:
    """Return the error with which the connection failed in the recorded call, if it did."""
    if not call.error:
        return None
    http, name, message = _library(request), call.error.type, call.error.message
    if name in _WRAPPED_ERRORS:
        name, message = _WRAPPED_ERRORS[name], message.partition(" failed: ")[2]
    kind = getattr(http, name, None)
    if not (isinstance(kind, type) and issubclass(kind, http.TransportError)):
        return None
    failure: Exception = kind(message, request=request)
    return failure


def redirected(request: Any, span: RawSpan, experiment: Experiment, outcome: Outcome) -> Any:
    """Return the request for the experiment's model, instructions and address."""
    content, url, api = request.content, str(request.url), span.name
    if experiment.instructions and (body := decode(content)) != (
        other := _reworded(body, experiment.instructions)
    ):
        content = encode(other)
        outcome.edited.append(span.id)
    if experiment.model:
        url, content = with_model(url, content, experiment.model)
        if api != MESSAGES.name and (refused := refused_by(experiment.model, body := decode(content))):
            content = encode(without(body, refused))
            outcome.leave_out(experiment.model, refused)
    if experiment.base_url:
        url = at_base_url(url, api, experiment.base_url)
    headers = [pair for pair in request.headers.multi_items() if pair[0] not in ("content-length", "host")]
    return _library(request).Request(
        "POST", url, headers=headers, content=content, extensions=request.extensions
    )


def _reworded(part: Any, passages: Sequence[tuple[str, str]], is_system: bool = False) -> Any:
    """Return a request's body with these passages of its system prompt replaced."""
    if type(part) is list:
        return [_reworded(each, passages, is_system) for each in part]
    if type(part) is dict:
        is_system = is_system or part.get("role") in ("system", "developer")
        return {
            key: _reworded(each, passages, is_system or key in ("system", "instructions"))
            for key, each in part.items()
        }
    for old, new in passages if is_system and type(part) is str else ():
        if not (old in new and new in part):  # or it is the longer wording already
            part = part.replace(old, new)
    return part


def send_live(outside: Forker, send: Function, request: Any, stream: bool = False, **options: Any) -> Any:
    """Send a request outside the sandbox. Returns the response, or a coroutine if `send` is async."""
    if inspect.iscoroutinefunction(send):
        return _send_async(outside, send, request, stream, options)

    def fetch() -> Any:
        with real_clock():
            if prepare := request.extensions.pop(AUTHORIZE, None):
                prepare(request)
        return send(request, stream=True, **options)

    def exchange() -> Iterator[Head | bytes]:
        response = fetch()
        yield _head(response.status_code, response.headers.multi_items())
        yield from response.iter_bytes()

    if outside.is_fork:
        response = fetch()
    else:
        result = outside.start(exchange)
        result.receive()
        response = _response(request, result.receive()[1], result)
    if not stream:
        response.read()
    return response


async def _send_async(outside: Forker, send: Function, request: Any, stream: bool, options: Any) -> Any:
    async def fetch() -> Any:
        with real_clock():
            if prepare := request.extensions.pop(AUTHORIZE, None):
                await prepare(request)
        return await send(request, stream=True, **options)

    async def exchange() -> AsyncIterator[Head | bytes]:
        response = await fetch()
        yield _head(response.status_code, response.headers.multi_items())
        async for piece in response.aiter_bytes():
            yield piece

    if outside.is_fork:
        response = await fetch()
    else:
        result = outside.start(exchange)
        await result.receive_async()
        response = _response(request, (await result.receive_async())[1], result)
    if not stream:
        await response.aread()
    return response


def _head(status: int, headers: Headers) -> Head:
    """The body is passed on decoded, so the headers that describe its encoding are left out."""
    return status, [(name, value) for name, value in headers if name.lower() not in _ENCODING_HEADERS]


def _response(request: Any, head: Head, result: LiveResult) -> Any:
    http = _library(request)

    class Body(http.SyncByteStream, http.AsyncByteStream):  # type: ignore[misc,name-defined]
        __iter__, __aiter__, close = map(staticmethod, (result.items, result.items_async, result.close))

        async def aclose(self) -> None:
            result.close()

    return http.Response(head[0], headers=head[1], stream=Body(), request=request)


def _library(request: Any) -> ModuleType:
    """Return httpx, or the fork of it that newer clients use."""
    return sys.modules[type(request).__module__.partition(".")[0]]


def _error_body(shown: str) -> bytes:
    """Anthropic's client shows the whole body in its message, and OpenAI's only the message."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        if type(body := ast.literal_eval(shown)) is dict:
            return encode(body)
    return encode({"error": {"message": shown}})
