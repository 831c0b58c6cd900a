"""The hashes by which `why` and `forget` find an audit entry."""

import re
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import islice
from typing import Any

from backtrail.llm.messages import parse_embedded_json

_SHOWN_DIGITS = 10  # of a handle, in its pseudonym
_LONGEST_ID = 200
_WORD = re.compile(r"\w+(?:[-.]\w+)*")
_ID_LIKE = re.compile(r"\d|^[A-Z]{5}|[_-]")


def key_term(key: str) -> str:
    """Made with no secret, so an idempotency key finds its call even where the keys are lost."""
    return _term(key, b"")


def handle_terms(handles: Iterable[str]) -> set[str]:
    return {term for handle in handles for term in (handle, handle[:_SHOWN_DIGITS])}


def user_terms(handles: Iterable[str]) -> set[str]:
    """Apart from the others: `forget` looks for the user that a call was made for, and `why` does not."""
    return {_term(handle[:_SHOWN_DIGITS], b"user") for handle in handles}


def id_terms(masked: Any, secret: bytes, limit: int) -> set[str]:
    """For a decoded value's short strings, its numbers and the id-like words in its text."""
    return {_term(text, secret) for text in islice(_ids(masked), limit)}


def query_terms(text: str, handles: Iterable[str], secrets: Iterable[bytes]) -> list[str]:
    return [key_term(text), *handles, *(_term(text, secret) for secret in secrets)]


def _ids(value: Any) -> Iterator[str]:
    """Level by level: the id of what was made is near the top, and must not fall to the limit."""
    waiting = [value]
    for part in map(parse_embedded_json, waiting):
        if isinstance(part, dict | list):
            waiting += part.values() if isinstance(part, dict) else part
        elif type(part) is int:
            yield str(part)
        elif isinstance(part, str):
            if 0 < len(part) <= _LONGEST_ID:
                yield part
            unusual = [chunk for chunk in part.split() if not chunk.isalpha() or chunk.isupper()]
            words = (found[0] for found in _WORD.finditer(" ".join(unusual)))
            yield from (word for word in words if len(word) > 2 and word != part and _ID_LIKE.search(word))


def _term(text: str, secret: bytes) -> str:
    spelt = text.strip().strip("<>").casefold().encode(errors="replace")
    return blake2b(spelt, key=secret, digest_size=8, person=b"audit term").hexdigest()
