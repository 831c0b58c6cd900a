"""Signs people in through an OpenID Connect provider, with the authorization code flow and PKCE."""

import base64
import hmac
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx2
import msgspec
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Route

from backtrail.api.tokens import register_person
from backtrail.errors import Denied
from backtrail.server.auth import cookie_name, site_of, workspace_of
from backtrail.server.errors import NotSignedIn
from backtrail.server.sessions import Caller
from backtrail.server.signin import set_cookie, start_session
from backtrail.settings import Auth

START, CALLBACK = "/signin/start", "/signin/callback"
SECRET_VARIABLE = "BACKTRAIL_CLIENT_SECRET"
_ATTEMPT_SECONDS = 600
_PROVIDER_SECONDS = 10


class _Attempt(msgspec.Struct):
    """A sign-in that has begun. It waits in the browser's cookie, so any server can finish it."""

    state: str
    nonce: str
    code_verifier: str
    page: str


class Provider:
    def __init__(self, settings: Auth) -> None:
        self._settings = settings
        secret = os.environ.get(SECRET_VARIABLE, "").strip() or None
        self._client: Any = OAuth().register(
            "provider",
            client_id=settings.client_id,
            client_secret=secret,
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(("openid", *settings.scopes))),
                "code_challenge_method": "S256",
                "timeout": _PROVIDER_SECONDS,
            },
        )

    @property
    def routes(self) -> list[BaseRoute]:
        return [Route(START, self._start), Route(CALLBACK, self._finish)]

    async def _start(self, request: Request) -> Response:
        base = _base_url(request)
        if "moved" not in request.query_params and request.url.netloc != httpx2.URL(base).netloc.decode():
            # The provider sends the browser back to the public address, so the cookie must be set there.
            return RedirectResponse(f"{base}{START}?moved=1&{request.url.query}", 303)
        with self._provider_errors():
            stated = (await self._client.load_server_metadata()).get("issuer", "")
            begun = await self._client.create_authorization_url(base + CALLBACK)
        if stated.rstrip("/") != self._settings.issuer.rstrip("/"):
            raise HTTPException(502, f"The provider calls itself {stated}. Set `issuer` in [auth] to that.")
        page = request.query_params.get("next", "/")[:2000]
        attempt = msgspec.json.encode(_Attempt(begun["state"], begun["nonce"], begun["code_verifier"], page))
        response = RedirectResponse(begun["url"], 303)
        name = _attempt_cookie(request, begun["state"])
        set_cookie(request, response, name, base64.b16encode(attempt).decode(), _ATTEMPT_SECONDS, CALLBACK)
        return response

    async def _finish(self, request: Request) -> Response:
        attempt = _read_attempt(request)
        request.scope["next"] = attempt.page
        if "code" not in request.query_params:
            reason = request.query_params.get("error_description") or request.query_params.get("error")
            raise NotSignedIn(f"The provider did not sign you in: {reason or 'it gave no reason'}.")
        with self._provider_errors():
            claims = await self._claims(request, attempt)
        caller = await run_in_threadpool(self._caller, request, claims)
        response = await run_in_threadpool(start_session, request, caller, attempt.page)
        response.delete_cookie(_attempt_cookie(request, attempt.state), CALLBACK)
        return response

    async def _claims(self, request: Request, attempt: _Attempt) -> Mapping[str, Any]:
        """Exchange the code for a verified ID token. Many providers give the address only on request."""
        token = await self._client.fetch_access_token(
            _base_url(request) + CALLBACK,
            code=request.query_params["code"],
            code_verifier=attempt.code_verifier,
        )
        claims: Mapping[str, Any] | None = await self._client.parse_id_token(token, attempt.nonce)
        if claims is None:
            raise NotSignedIn("The provider sent no ID token. Allow this client the scope `openid` there.")
        is_complete = "email_verified" in claims and self._settings.groups_claim in claims
        if is_complete or "userinfo_endpoint" not in self._client.server_metadata:
            return claims
        return {**await self._client.userinfo(token=token | {"userinfo": claims}), **claims}

    def _caller(self, request: Request, claims: Mapping[str, Any]) -> Caller:
        # Anyone can type someone else's address into a profile, so only a verified one counts.
        address = claims.get("email") if claims.get("email_verified") in (True, "true") else None
        listed = claims.get(self._settings.groups_claim) or []
        groups = [str(group) for group in (listed if isinstance(listed, list) else [listed])]
        nickname = claims.get("preferred_username") or claims.get("email") or claims.get("name")
        name = str(address).lower() if address else f"{nickname or 'user'} ({claims['sub']})"
        if not (roles := self._settings.roles_of(name if address else None, groups)):
            unverified = (
                " The provider has not verified this address." if claims.get("email") and not address else ""
            )
            raise Denied(
                f"You signed in as {name}, who has no role here.{unverified} "
                "Ask an admin to add your address or one of your groups to [auth.roles]."
            )
        grant = register_person(workspace_of(request), name, roles[0])
        return Caller(name, roles[0], grant, tuple(roles[1:]), person=True)

    @contextmanager
    def _provider_errors(self) -> Iterator[None]:
        try:
            yield
        except AuthlibBaseError as error:
            raise NotSignedIn(
                f"The provider's answer was refused ({error}). Sign in again. If this repeats, check "
                f"`client_id` in [auth], and {SECRET_VARIABLE}."
            ) from error
        except (httpx2.HTTPError, ValueError, RuntimeError) as error:
            raise HTTPException(
                502,
                f"The sign-in provider at {self._settings.issuer} did not answer as expected "
                f"({type(error).__name__}). Try again, or check `issuer` in [auth].",
            ) from error


def _base_url(request: Request) -> str:
    return (site_of(request).public_url or str(request.base_url)).rstrip("/")


def _attempt_cookie(request: Request, state: str) -> str:
    """Name the cookie after the attempt, so that two tabs can sign in at once."""
    return f"{cookie_name(request)}_{state[:12]}"


def _read_attempt(request: Request) -> _Attempt:
    state = request.query_params.get("state", "")
    try:
        cookie = base64.b16decode(request.cookies.get(_attempt_cookie(request, state), ""))
        attempt = msgspec.json.decode(cookie, type=_Attempt)
    except ValueError:
        attempt = None
    if not (attempt and hmac.compare_digest(attempt.state.encode(), state.encode())):
        raise NotSignedIn("This sign-in took over ten minutes, or began in another browser. Sign in again.")
    return attempt
