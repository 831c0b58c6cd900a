"""Identifies the caller of a request, and checks their role."""

from collections.abc import Awaitable, Callable
from functools import wraps
from inspect import iscoroutinefunction
from typing import cast

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from backtrail.api.audit import asker
from backtrail.api.registry import Role
from backtrail.api.tokens import grants
from backtrail.errors import Denied
from backtrail.privacy.tokens import fingerprint
from backtrail.server.errors import NotSignedIn
from backtrail.server.sessions import Caller, holder
from backtrail.server.site import Site
from backtrail.workspace import Workspace

Endpoint = Callable[[Request], Response] | Callable[[Request], Awaitable[Response]]

_LOCAL_WRITER = Caller("this machine", "writer")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for")


def workspace_of(request: Request) -> Workspace:
    return cast(Workspace, request.app.state.workspace)


def site_of(request: Request) -> Site:
    return cast(Site, request.app.state.site)


def caller_of(request: Request) -> Caller | None:
    """Return the caller that a guard identified, even if it then refused them."""
    return cast(Caller | None, request.scope.get("user"))


def cookie_name(request: Request) -> str:
    """Name the cookie after the port: two servers on one machine must not sign each other out."""
    site = site_of(request)
    return "backtrail" if site.public_url else f"backtrail_{site.port}"


def token_holder(workspace: Workspace, token: str) -> Caller:
    key = fingerprint(token.strip().partition(".")[0])
    if not (grant := grants(workspace).get(key)):
        raise NotSignedIn("That token is unknown or revoked. `backtrail token create` makes a new one.")
    return Caller(grant.name, grant.role, key)


def identify(request: Request) -> Caller | None:
    """Identify the caller by token or cookie. It reads the store, so call it in a thread."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    caller: Caller | None = None
    if scheme.lower() == "bearer":
        caller = token_holder(workspace_of(request), token)
    elif session := request.cookies.get(cookie_name(request)):
        caller = holder(workspace_of(request), "sessions", session)
    request.scope["user"] = caller
    asker.set(caller.name if caller else None)
    return caller


def require(request: Request, *roles: Role) -> Caller:
    """Return the caller, or raise unless they have one of these roles."""
    caller = identify(request)
    proxied = any(header in request.headers for header in _PROXY_HEADERS)
    if caller is None and "writer" in roles and site_of(request).private and not proxied:
        return _LOCAL_WRITER
    if caller is None:
        raise NotSignedIn(
            "Sign in with the link that `backtrail open` prints, or send a token as "
            "`Authorization: Bearer TOKEN` (for the SDK and commands, set BACKTRAIL_TOKEN)."
        )
    if any(map(caller.may, roles)):
        return caller
    if caller.person:
        raise Denied(
            f"This needs the {roles[0]} role. Ask an admin to give it to {caller.name} in [auth.roles]."
        )
    raise Denied(
        f"This needs the {roles[0]} role, and the token {caller.name} has the {caller.role} role. "
        f"`backtrail token create NAME --role {roles[0]}` makes one."
    )


def needs(*roles: Role) -> Callable[[Endpoint], Endpoint]:
    """Guard an endpoint. A plain function runs in a thread, as Starlette would run it."""

    def guard(endpoint: Endpoint) -> Endpoint:
        def checked(request: Request) -> Response:
            require(request, *roles)
            return cast(Response, endpoint(request))

        async def checked_async(request: Request) -> Response:
            caller = await run_in_threadpool(require, request, *roles)
            asker.set(caller.name)  # what a thread sets does not reach this task
            return await cast(Awaitable[Response], endpoint(request))

        guarded: Endpoint = checked_async if iscoroutinefunction(endpoint) else checked
        return cast(Endpoint, wraps(endpoint)(guarded))

    return guard
