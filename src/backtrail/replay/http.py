"""A wrapped client's HTTP request in a replay: answered from the recording, or sent on to another model."""

import ast
import re
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from backtrail.llm.providers import DIALECTS
from backtrail.llm.streams import event_stream
from backtrail.replay.recording import Experiment, RecordedCall
from backtrail.trace.values import decode, encode

_STATUS = re.compile(r"Error code: (\d{3})(?: - (.*))?", re.DOTALL)


def recorded_response(request: Any, call: RecordedCall, streamed: bool) -> Any:
    """The library then makes its own objects, or raises its own error, as it did the first time."""
    http, status, content_type = _library(request), 200, "application/json"
    if call.output is None and call.error and (stated := _STATUS.match(call.error.message)):
        status, body = int(stated[1]), _error_body(stated[2] or "")
    elif call.output is None:
        timed_out = call.error is None or "Timeout" in call.error.type
        raise (http.ReadTimeout if timed_out else http.ConnectError)("as recorded", request=request)
    elif streamed:
        content_type, body = "text/event-stream", event_stream(call.name, decode(call.output))
    else:
        body = call.output
    headers = {"content-type": content_type, "x-should-retry": "false"}
    return http.Response(status, headers=headers, stream=http.ByteStream(body), request=request)


def redirected(request: Any, dialect: str, experiment: Experiment) -> Any:
    content, url = request.content, request.url
    if experiment.model:
        content = encode(decode(content) | {"model": experiment.model})
    if experiment.base_url:
        path = next(each.path for each in DIALECTS if each.name == dialect)
        base = experiment.base_url.rstrip("/")
        url = (base.removesuffix("/v1") if path.startswith("/v1") else base) + path
    headers = [pair for pair in request.headers.multi_items() if pair[0] not in ("content-length", "host")]
    return _library(request).Request(
        "POST", url, headers=headers, content=content, extensions=request.extensions
    )


def _library(request: Any) -> ModuleType:
    """httpx, or the fork of it that newer clients use."""
    return sys.modules[type(request).__module__.partition(".")[0]]


def _error_body(shown: str) -> bytes:
    """Anthropic's client shows the whole body in its message, and OpenAI's the message alone."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        if type(body := ast.literal_eval(shown)) is dict:
            return encode(body)
    return encode({"error": {"message": shown}})
