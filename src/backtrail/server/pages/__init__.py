"""The pages, rendered on the server."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute

ROUTES: list[BaseRoute] = []


def error_page(request: Request, status: int, message: str) -> Response:
    return PlainTextResponse(message, status)
