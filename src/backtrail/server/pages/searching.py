"""Keeps searches out of URLs: one may be a customer's address, so it is posted and then encrypted."""

import hmac
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from typing import Any

from cryptography.fernet import Fernet, InvalidToken

from backtrail.api.search import bare_addresses
from backtrail.api.syntax import MAX_QUERY_CHARS, parse_query
from backtrail.errors import BacktrailError, TooLarge
from backtrail.privacy.known_values import KnownValues
from backtrail.server.pages.rendering import parameters, url
from backtrail.workspace import Workspace


def address_of(workspace: Workspace, path: str, form: Mapping[str, Any], *filters: str) -> str:
    """Return the URL that shows a submitted search with its filters."""
    words = parameters(form, "search").get("search", "")
    if len(words) > MAX_QUERY_CHARS:
        raise TooLarge(f"A search has at most {MAX_QUERY_CHARS} characters. Shorten it.")
    ticket = _cipher(workspace).encrypt(words.encode()).decode() if words else None
    return url(path, parameters(form, *filters), find=ticket)


def searched(workspace: Workspace, query: Mapping[str, str]) -> str | None:
    try:
        return _cipher(workspace).decrypt(query["find"].encode()).decode() if query.get("find") else None
    except InvalidToken:
        raise BacktrailError(
            "This search link is incomplete, or was made with other keys. Search again."
        ) from None


def echoed(workspace: Workspace, words: str | None) -> str:
    """Mask a search for the search box. A pseudonym finds the same runs as its value."""
    return workspace.masker.text(words, KnownValues())[0] if words else ""


def echoed_query(workspace: Workspace, query: str) -> str:
    """Mask a query's values one by one, so that the result is still a query that finds the same runs."""
    terms = parse_query(query)
    words = " ".join(str(term) for term in terms if not (term.field or term.negated))
    others = [
        str(term._replace(value=echoed(workspace, term.value if term.field else bare_addresses(term.value))))
        for term in terms
        if term.field or term.negated
    ]
    return " ".join(filter(None, (echoed(workspace, bare_addresses(words)), *others)))


def _cipher(workspace: Workspace) -> Fernet:
    return Fernet(urlsafe_b64encode(hmac.digest(workspace.keys.hash_secret, b"search links", "sha256")))
