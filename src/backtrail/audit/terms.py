"""Makes the hashes by which `why` and `forget` find an audit entry."""

import re
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import islice
from typing import Any

from backtrail.llm.messages import parse_embedded_json

_SHOWN_DIGITS = 10  # of a handle, in its pseudonym
_LONGEST_ID = 200
_WORD = re.compile(r"\w+(?:[-.]\w+)*")
_HARD_TO_GUESS = re.compile(r"(?=.*[\d@#_-])(?=.*\D|.{9})\S{6,}")
_ID_LIKE = re.compile(r"\d|^[A-Z]{5}|[_-]")


def key_term(key: str) -> str:
    """Hash an idempotency key with no secret, so that it finds its call even if the keys are lost."""
    return _term(key, b"")


def handle_terms(handles: Iterable[str]) -> set[str]:
    return {term for handle in handles for term in (handle, handle[:_SHOWN_DIGITS])}


def user_terms(handles: Iterable[str]) -> set[str]:
    """Hash the user that a call was made for. `forget` looks for these terms, and `why` does not."""
    return {_term(handle[:_SHOWN_DIGITS], b"user") for handle in handles}


def id_terms(masked: Any, secret: bytes, limit: int, *, confidential: bool = False) -> set[str]:
    """Hash a decoded value's short strings, its numbers and the id-like words in its text.

    Of a confidential value only long ids are taken, or `why` could confirm a guess at an amount or a phrase.
    """
    ids = (text for text in _ids(masked) if not confidential or _HARD_TO_GUESS.fullmatch(text))
    return {_term(text, secret) for text in islice(ids, limit)}


def query_terms(text: str, handles: Iterable[str], secrets: Iterable[bytes]) -> list[str]:
    return [key_term(text), *handles, *(_term(text, secret) for secret in secrets)]


def _ids(value: Any) -> Iterator[str]:
    """Yield ids level by level, since the one that matters most is near the top."""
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
