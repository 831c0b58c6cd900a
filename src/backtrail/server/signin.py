"""Signs a browser in by a link or a pasted token, and out again."""

import re

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from backtrail.errors import Denied
from backtrail.server import sessions
from backtrail.server.auth import cookie_name, identify, require, site_of, token_holder, workspace_of
from backtrail.server.errors import ApiResponse, NotSignedIn

# Browsers read `//host` and `/\host` as other sites, and drop tabs and line breaks before they look.
_OWN_PAGE = re.compile(r"/(?![/\\])[^\x00-\x20]*")


def follow_link(request: Request) -> Response:
    caller = sessions.holder(workspace_of(request), "links", request.query_params.get("code", ""))
    request.scope["next"] = page = request.query_params.get("next", "/")
    if caller is None and (signed_in := identify(request)):
        return _landing(signed_in, page)
    if caller is None:
        raise NotSignedIn(
            "This sign-in link is incomplete or has expired. `backtrail open` prints a new one."
        )
    return start_session(request, caller, page)


async def submit_token(request: Request) -> Response:
    async with request.form() as form:
        token, page = str(form.get("token", "")), str(form.get("next", ""))
    request.scope["next"] = page
    caller = await run_in_threadpool(token_holder, workspace_of(request), token)
    return await run_in_threadpool(start_session, request, caller, page)


def start_session(request: Request, caller: sessions.Caller, page: str) -> Response:
    if caller.role == "writer":
        raise Denied("A writer token cannot read. Sign in with a reader, auditor or admin token.")
    response, secret = _landing(caller, page), sessions.issue(workspace_of(request), "sessions", caller)
    set_cookie(request, response, cookie_name(request), secret, int(caller.session_life.total_seconds()))
    return response


def _landing(caller: sessions.Caller, page: str) -> Response:
    if page == "/" or not _OWN_PAGE.fullmatch(page):
        page = "/" if caller.may("reader") else "/audit"
    return RedirectResponse(page, 303)


def set_cookie(
    request: Request, response: Response, name: str, value: str, seconds: int, path: str = "/"
) -> None:
    response.set_cookie(
        name,
        value,
        max_age=seconds,
        path=path,
        httponly=True,
        samesite="lax",  # so that a link to a run, pasted into a chat, opens signed in
        secure=(site_of(request).public_url or "").startswith("https:"),
    )


def sign_out(request: Request) -> Response:
    if session := request.cookies.get(cookie_name(request)):
        sessions.withdraw(workspace_of(request), "sessions", session)
    response = RedirectResponse("/", 303)
    response.delete_cookie(cookie_name(request))
    return response


def new_link_code(request: Request) -> Response:
    """Issue a link's code for `backtrail open` on another machine."""
    return ApiResponse(sessions.issue_link_code(workspace_of(request), require(request, "reader", "auditor")))


ROUTES = [
    Route("/signin", follow_link),
    Route("/signin", submit_token, methods=["POST"]),
    Route("/signout", sign_out, methods=["POST"]),
    Route("/v1/links", new_link_code, methods=["POST"]),
]
