"""Limits the size of request bodies. Starlette's own middleware is newer than most FastAPI projects allow."""

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

OWN_LIMIT = "backtrail.own_body_limit"
"""A route that enforces a limit of its own sets this key in the request's scope."""


class BodyLimitMiddleware:
    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self._app = app
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_bytes and not scope.get(OWN_LIMIT):
                raise HTTPException(413, f"The request's body is larger than {self._max_bytes:,} bytes.")
            return message

        await self._app(scope, receive_within_limit, send)
