"""Serves feedback links. Anyone who has one may report its run, and learns nothing about that run."""

import math
import time
from base64 import b64encode
from collections import Counter
from hashlib import sha256

import msgspec
from markupsafe import Markup
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from backtrail.api.feedback import add_by_link
from backtrail.errors import BacktrailError, NotFound
from backtrail.privacy.links import PATH, is_signed
from backtrail.processing.pipeline import COMMENT_CHARS
from backtrail.server.auth import workspace_of
from backtrail.server.errors import ApiResponse, media_type
from backtrail.server.pages.assets import asset_text
from backtrail.server.pages.forms import form_of
from backtrail.server.pages.rendering import render
from backtrail.server.security import HEADERS, PublicRoute

A_RUN_A_MINUTE, ALL_A_MINUTE = 10, 600
_FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")


class Sent(msgspec.Struct):
    verdict: str | None = None
    comment: str | None = None


class RateLimit:
    """Limits reports by run, since a chat's users may share one address. It is not thread-safe."""

    def __init__(self) -> None:
        self._renewal = 0.0
        self._taken: Counter[str] = Counter()

    def take(self, run: str, now: float) -> None:
        if now >= self._renewal:
            self._renewal, self._taken = now + 60, Counter()
        if self._taken[run] >= A_RUN_A_MINUTE or self._taken.total() >= ALL_A_MINUTE:
            wait = {"Retry-After": str(math.ceil(self._renewal - now))}
            raise HTTPException(429, "Too many reports came at once. Try again in a minute.", wait)
        self._taken[run] += 1


_allowance = RateLimit()


async def report(request: Request) -> Response:
    workspace, run = workspace_of(request), request.path_params["run"]
    if not is_signed(
        run, request.path_params["signature"], await run_in_threadpool(workspace.keys.hash_secrets)
    ):
        raise NotFound("This feedback link is incomplete or was changed. Copy all of it again.")
    if request.method != "POST":  # a link preview fetches it too, so looking records nothing
        return report_page(request)
    _allowance.take(run, time.monotonic())
    sent = await _read(request)
    await run_in_threadpool(add_by_link, workspace, run, sent.verdict or "wrong", sent.comment)
    if is_posted_by_a_program(request):
        return ApiResponse({"recorded": True})
    return report_page(request, sent=True)


def report_page(request: Request, status: int = 200, *, sent: bool = False, problem: str = "") -> Response:
    """Render the form with its style inline, since a proxy may let only this path through."""
    style = asset_text("report.css")
    page = render(
        request, "report.html", status, style=Markup(style), sent=sent, problem=problem, longest=COMMENT_CHARS
    )
    allowed = f"style-src 'sha256-{b64encode(sha256(style.encode()).digest()).decode()}'"
    page.headers["content-security-policy"] = HEADERS["content-security-policy"].replace(
        "style-src 'self'", allowed
    )
    return page


def is_a_report(request: Request) -> bool:
    return bool(request.scope["path"].startswith(f"{PATH}/"))


def is_posted_by_a_program(request: Request) -> bool:
    wants_a_page = "text/html" in request.headers.get("accept", "")
    return request.method == "POST" and is_a_report(request) and not wants_a_page


async def _read(request: Request) -> Sent:
    try:
        body = await request.body()
        # curl and urllib call any body a form unless they are told otherwise.
        if media_type(request) in _FORMS and not body.lstrip().startswith(b"{"):
            return msgspec.convert(await form_of(request), Sent)
        return msgspec.json.decode(body or b"{}", type=Sent)
    except (ValueError, RecursionError):
        raise BacktrailError('Send a form, or JSON such as {"verdict": "wrong", "comment": "..."}.') from None


ROUTES: list[BaseRoute] = [PublicRoute(PATH + "/{run}/{signature}", report, methods=["GET", "POST"])]
