"""Secrets that expire: the code in a sign-in link, and the cookie that it is exchanged for.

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

Shelf = Literal["links", "sessions"]

LINK_LIFE = timedelta(hours=1)
SESSION_LIFE = timedelta(days=14)


class Caller(Struct, frozen=True):
    name: str
    role: Role
    token: str | None = None  # its fingerprint; revoking the token ends the caller's passes

    def may(self, role: Role) -> bool:
        return self.role in (role, "admin")


OWNER = Caller("owner", "admin")
"""Whoever can open the store itself."""


class _Session(Struct):
    caller: Caller
    expires: datetime


_decode = msgspec.json.Decoder(_Session).decode


def issue(workspace: Workspace, shelf: Shelf, caller: Caller) -> str:
    for key, document in workspace.store.kv_items(shelf).items():
        if _decode(document).expires < now():
            workspace.store.kv_put(shelf, key, None)
    secret, life = new_secret(), LINK_LIFE if shelf == "links" else SESSION_LIFE
    workspace.store.kv_put(shelf, fingerprint(secret), msgspec.json.encode(_Session(caller, now() + life)))
    return secret


def holder(workspace: Workspace, shelf: Shelf, secret: str) -> Caller | None:
    if not (document := workspace.store.kv_items(shelf).get(fingerprint(secret))):
        return None
    found = _decode(document)
    revoked = found.caller.token and found.caller.token not in grants(workspace)
    return None if revoked or found.expires < now() else found.caller


def withdraw(workspace: Workspace, shelf: Shelf, secret: str) -> None:
    workspace.store.kv_put(shelf, fingerprint(secret), None)


def sign_in_link(base: str, code: str, page: str = "/") -> str:
    query = {"code": code} if page == "/" else {"code": code, "next": page}
    return f"{base.rstrip('/')}/signin?{urlencode(query, safe='/')}"


def link_code(workspace: Workspace) -> str:
    """For the holder of the workspace's token or, with no server named, for the owner of its store."""
    if not workspace.settings.url:
        return issue(workspace, "links", OWNER)
    return msgspec.json.decode(workspace.link.post("/v1/links", b"", {}, seconds=10), type=str)
