"""Creates, lists and revokes tokens. The store keeps only their fingerprints."""

from datetime import datetime

import msgspec
from msgspec import Struct

from backtrail.api.registry import Role, operation
from backtrail.errors import BacktrailError, NotFound
from backtrail.privacy.tokens import Token, fingerprint, new_secret
from backtrail.trace.times import now
from backtrail.workspace import Workspace

NAMESPACE = "tokens"
MAX_NAME = 64


class Grant(Struct):
    """What a token stands for, or a person who has signed in through the provider."""

    name: str
    role: Role
    created_at: datetime
    person: bool = False


class NewToken(Struct):
    token: str
    auth: str  # the part for stock exporters
    name: str
    role: Role


def grants(workspace: Workspace) -> dict[str, Grant]:
    """Return the grants by fingerprint. They are never cached, so revoking works at once on every server."""
    stored = workspace.store.kv_items(NAMESPACE)
    return {key: msgspec.json.decode(value, type=Grant) for key, value in stored.items()}


@operation("admin", changes=True)
def create_token(workspace: Workspace, name: str, role: Role) -> NewToken:
    if not name.strip() or len(name) > MAX_NAME or not name.isprintable():
        raise BacktrailError(
            f"A token's name is 1 to {MAX_NAME} printable characters, such as support-agent."
        )
    if any(grant.name == name for grant in grants(workspace).values()):
        raise BacktrailError(f"A token named {name} exists. Choose another name, or revoke that one first.")
    token = Token(new_secret(), workspace.keys.for_writer() if role in ("writer", "admin") else None)
    workspace.store.kv_put(NAMESPACE, fingerprint(token.auth), msgspec.json.encode(Grant(name, role, now())))
    return NewToken(token.spelt(), token.auth, name, role)


def register_person(workspace: Workspace, name: str, role: Role) -> str:
    """Return the key of a person's grant. It is listed and revoked like a token, but no token fits it."""
    own = (key for key, grant in grants(workspace).items() if grant.person and grant.name == name)
    key = next(own, None) or fingerprint(new_secret())
    workspace.store.kv_put(NAMESPACE, key, msgspec.json.encode(Grant(name, role, now(), person=True)))
    return key


@operation("admin")
def tokens(workspace: Workspace) -> list[Grant]:
    return sorted(grants(workspace).values(), key=lambda grant: grant.created_at)


@operation("admin", changes=True)
def revoke_token(workspace: Workspace, name: str) -> Grant:
    named = {key: grant for key, grant in grants(workspace).items() if grant.name == name}
    if not named:
        raise NotFound(f"No token is named {name}. `backtrail token list` shows those that exist.")
    for key in named:
        workspace.store.kv_put(NAMESPACE, key, None)
    return named.popitem()[1]
