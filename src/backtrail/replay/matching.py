"""Compares a recorded value with a new one. A pseudonym, which stands for a credential, matches any text."""

from collections.abc import Iterator
from typing import Any

from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.trace.values import decode


def alike(recorded: Any, new: Any) -> bool:
    if type(recorded) is dict and type(new) is dict:
        return recorded.keys() == new.keys() and all(alike(part, new[key]) for key, part in recorded.items())
    if type(recorded) is list and type(new) is list:
        return len(recorded) == len(new) and all(map(alike, recorded, new))
    if recorded == new:
        return (type(recorded) is bool) == (type(new) is bool)
    if type(recorded) is not str or "<" not in recorded:
        return False
    if type(new) is not str:
        return bool(PSEUDONYM.fullmatch(recorded))
    literals = _literals(recorded)
    found = sum(1 for _ in hidden_in(recorded, new))
    return found == len(literals) - 1 > 0 and new.endswith(literals[-1])


def alike_json(recorded: bytes | None, new: bytes | None) -> bool:
    return recorded == new or alike(decode(recorded or b"null"), decode(new or b"null"))


def masked_alike(recorded: Any, new: Any) -> Any:
    """Return the new value, with each recorded text that has a pseudonym in place of a text that fits it."""
    if type(recorded) is dict and type(new) is dict:
        return {key: masked_alike(recorded.get(key), part) for key, part in new.items()}
    if type(recorded) is list and type(new) is list and len(recorded) == len(new):
        return list(map(masked_alike, recorded, new))
    return recorded if type(recorded) is str and alike(recorded, new) else new


def hidden_in(masked: str, whole: str) -> Iterator[str]:
    """Yield the text that each pseudonym stands for, as far as the two texts agree."""
    first, *literals = _literals(masked)
    if not whole.startswith(first):
        return
    start = len(first)
    for place, literal in enumerate(literals, 1):
        at_end = not literal and place == len(literals)
        end = len(whole) if at_end else whole.find(literal, start + 1)
        if end <= start:
            return
        yield whole[start:end]
        start = end + len(literal)


def _literals(masked: str) -> list[str]:
    return PSEUDONYM.split(masked)[:: PSEUDONYM.groups + 1]
