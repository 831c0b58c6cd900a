"""Issues the secrets that expire: the code in a sign-in link, and a browser's session cookie.

They are kept in the store, so any server accepts them. They are not signed with the hash secret, because
every writer holds that.
"""

from datetime import datetime, timedelta
from typing import Literal
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from backtrail.api.registry import Role
from backtrail.api.tokens import grants
from backtrail.privacy.tokens import fingerprint, new_secret
from backtrail.trace.times import now
from backtrail.workspace import Workspace

Namespace = Literal["links", "sessions"]

LINK_LIFE = timedelta(hours=1)
SESSION_LIFE = timedelta(days=14)
PERSONAL_SESSION_LIFE = timedelta(hours=12)  # then the provider is asked again


class Caller(Struct, frozen=True):
    name: str
    role: Role
    token: str | None = None  # its fingerprint; revoking the token ends the caller's sessions
    more_roles: tuple[Role, ...] = ()
    person: bool = False  # signed in through the provider

    def may(self, role: Role) -> bool:
        return self.role in (role, "admin") or role in self.more_roles

    @property
    def session_life(self) -> timedelta:
        return PERSONAL_SESSION_LIFE if self.person else SESSION_LIFE


OWNER = Caller("owner", "admin")
"""Whoever can open the store itself."""


class _Session(Struct):
    caller: Caller
    expires: datetime


_decode = msgspec.json.Decoder(_Session).decode


def issue(workspace: Workspace, namespace: Namespace, caller: Caller) -> str:
    for key, document in workspace.store.kv_items(namespace).items():
        if _decode(document).expires < now():
            workspace.store.kv_put(namespace, key, None)
    secret, life = new_secret(), LINK_LIFE if namespace == "links" else caller.session_life
    workspace.store.kv_put(
        namespace, fingerprint(secret), msgspec.json.encode(_Session(caller, now() + life))
    )
    return secret


def holder(workspace: Workspace, namespace: Namespace, secret: str) -> Caller | None:
    if not (document := workspace.store.kv_items(namespace).get(fingerprint(secret))):
        return None
    found = _decode(document)
    revoked = found.caller.token and found.caller.token not in grants(workspace)
    return None if revoked or found.expires < now() else found.caller


def withdraw(workspace: Workspace, namespace: Namespace, secret: str) -> None:
    workspace.store.kv_put(namespace, fingerprint(secret), None)


def sign_in_link(workspace: Workspace, base: str, page: str = "/") -> str:
    """Return a link that signs in the holder of the workspace's token or, without a server, its owner.

    Where people sign in through a provider, it is the plain address of the page.
    """
    settings, base = workspace.settings, base.rstrip("/")
    if settings.url:
        reply = workspace.link.post("/v1/links", b"", {}, seconds=10)
        code = msgspec.json.decode(reply, type=str | None)
    else:
        code = issue_link_code(workspace, OWNER)
    if not code:
        return base + page
    query = {"code": code} if page == "/" else {"code": code, "next": page}
    return f"{base}/signin?{urlencode(query, safe='/')}"


def issue_link_code(workspace: Workspace, caller: Caller) -> str | None:
    return None if workspace.settings.auth else issue(workspace, "links", caller)
