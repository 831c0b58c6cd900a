"""Serves style sheets and scripts. Their URLs change with their content, so browsers may cache them."""

from functools import cache
from hashlib import sha256
from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.server.security import PublicRoute

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@cache
def _contents() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}


@cache
def asset_url(name: str) -> str:
    return f"/static/{name}?{sha256(_contents()[name]).hexdigest()[:10]}"


def asset_text(name: str) -> str:
    return _contents()[name].decode()


def _served(name: str, keep: str) -> Response:
    if name not in _contents():
        raise HTTPException(404)
    return Response(
        _contents()[name], headers={"cache-control": keep}, media_type=_TYPES[name.split(".")[-1]]
    )


async def asset(request: Request) -> Response:
    return _served(request.path_params["name"], "max-age=31536000, immutable")


async def button_script(request: Request) -> Response:
    """Serve the feedback button's script at a fixed URL, since other sites link to it."""
    return _served("feedback.js", "max-age=3600")


ROUTES: list[BaseRoute] = [Route("/static/{name}", asset), PublicRoute("/feedback.js", button_script)]
