"""Turns errors into responses: a page, JSON or protobuf, whichever the caller reads."""

import logging
import time
from functools import lru_cache
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from backtrail.errors import BacktrailError, Denied, Overloaded, StoreUnavailable
from backtrail.remote.statuses import STATUSES
from backtrail.remote.wire import AUDIT_PATH, BATCHES_PATH, REFUSED_BY

PROTOBUF = "application/x-protobuf"
RETRY_AFTER_SECONDS = 1

log = logging.getLogger("backtrail.server")


class NotSignedIn(Denied):
    """The caller showed no valid token or cookie."""


class ApiResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


@lru_cache(maxsize=16)
def _warn_once(message: str, minute: int) -> None:
    log.warning("%s", message)


def respond_to(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, NotSignedIn):
        status, message, headers = 401, str(error), {"WWW-Authenticate": "Bearer"}
    elif isinstance(error, Overloaded):
        status, message = 503, str(error)
    elif isinstance(error, StoreUnavailable):  # its own text names paths and hosts
        _warn_once(str(error), minute=int(time.time() / 60))
        status, message = 503, "The store is busy or out of reach. Try again; the server's log says why."
    elif isinstance(error, BacktrailError):
        status, message = next(STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES), str(error)
    else:
        status, message = 500, "The server failed. Its log says where."
    if status == 503:
        headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    response = _render(request, status, message)
    response.headers.update(headers)
    return response


def _render(request: Request, status: int, message: str) -> Response:
    path = request.scope["path"]
    if not path.startswith(("/v1/", "/api/", "/metrics", "/healthz")):
        page: Response = request.app.state.error_page(
            request, status, message
        )  # the pages import this module
        return page
    # OTLP asks for a google.rpc.Status in the request's encoding. Our other clients read the same.
    if media_type(request) == PROTOBUF:
        from google.rpc.status_pb2 import Status

        return Response(Status(message=message).SerializeToString(), status, media_type=PROTOBUF)
    source = {"source": REFUSED_BY} if path in (BATCHES_PATH, AUDIT_PATH) else {}
    return ApiResponse({"message": message} | source, status)
