"""Flags an answer's claim that something is absent, when a tool's reply holds it."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from backtrail.provenance.context import ModelContext
from backtrail.provenance.context_items import ContextItem
from backtrail.trace.paths import leaves
from backtrail.trace.records import Source

_NOT = r"(?: not|not|n[’']t|[’']t)"
_THING = r"((?:[^.,;:!?\n]|[.,](?=\w)){3,100}+)(?![^.,;:!\n])"
_HINT = re.compile(r"no[t ]|n[’']t|una[bv]|out of")
_CLAIMS = re.compile(
    rf"\b(?:(?:(?:could|can|did|do){_NOT}|unable to|{_NOT} able to) (?:find|locate|see)"
    rf"|(?:do|does){_NOT} (?:have|contain|include|list|show)"
    rf"|there (?:is|are|was|were)(?: currently)?(?: no|{_NOT})|(?:found|have|has) no) {_THING}"
    rf"|\b(?:the|an?|your) ([^.,;:!?\n]{{3,80}}?) (?:(?:is|are|was|were|does|do)(?: currently)?"
    rf"(?:{_NOT}(?: currently)? (?:available|in stock|found|listed|exist)"
    r"| unavailable| out of stock))(?=[.,;!]|$)"
)
_CLAUSE_END = re.compile(r" (?:but|so|because|however)\b")
_WORD = re.compile(r"[^\W_]+")
_FILLERS = re.compile(
    r"an?|any|the|this|that|your?|our|of|in|on|at|for|to|from|with|and|is|are|ha(?:s|ve)|about|under|currently"
    r"|available|stock|option|variant|version|record|information|mention|system|account|number|id|one"
)
_NEGATION = re.compile(r"\b(?:no|not|none|never|cannot|error|unavailable|unknown)\b|n[’']t\b")
_SENTENCE = re.compile(r"(?:[^.!?\n]|\.(?=\w)){1,400}")
_MOST_CLAIMS, _MOST_REPLIES, _MOST_ROWS, _MOST_FIELDS = 3, 12, 300, 40


def trace_absences(text: str, lowered: str, context: ModelContext) -> Iterator[tuple[int, Source]]:
    """Yield each contradicted claim with its position. Every word of it must be in one record or sentence."""
    if not (_HINT.search(lowered) and context.replies):
        return
    for claim in islice(_CLAIMS.finditer(lowered), _MOST_CLAIMS):
        group = 1 if claim[1] else 2
        start, thing = claim.start(group), _CLAUSE_END.split(claim[group])[0]
        wanted = {word for word in _words(thing) if not _FILLERS.fullmatch(word)}
        for reply in context.replies[:_MOST_REPLIES] if wanted else ():
            if _holds(reply, wanted):
                value, detail = text[start : start + len(thing)], f"{reply.tool or 'a tool'} had returned it"
                yield start, Source(None, value, "tool", reply.tool, reply.call, detail, "denied")
                break


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") if len(word) > 4 else word for word in _WORD.findall(text.lower())}


def _holds(reply: ContextItem, wanted: set[str]) -> bool:
    named = _words(reply.tool or "")
    if not all(word in reply.text for word in wanted - named):
        return False
    if type(reply.content) is str:
        sentences = (found[0] for found in islice(_SENTENCE.finditer(reply.text), _MOST_ROWS))
        return len(wanted) > 1 and any(
            wanted <= _words(one) and not _NEGATION.search(one) for one in sentences
        )
    rows = ((row, found.owner, found.name) for found in reply.collections for row in found.items)
    return _describes(_own_fields(reply.content), wanted, named) or any(
        _describes(_own_fields(owner) + list(islice(leaves(row), _MOST_FIELDS)), wanted, named | _words(name))
        for row, owner, name in islice(rows, _MOST_ROWS)
    )


def _own_fields(record: Any) -> list[tuple[str, Any]]:
    fields = islice(record.items(), _MOST_FIELDS) if type(record) is dict else ()
    return [(key, value) for key, value in fields if type(value) not in (dict, list) or not value]


def _describes(fields: list[tuple[str, Any]], wanted: set[str], named: set[str]) -> bool:
    """Return whether a record has all the words. A false, zero or empty field may bear the claim out."""
    values = " ".join(str(value) for _, value in fields).lower()
    if any(value in (False, []) for _, value in fields) or _NEGATION.search(values):
        return False
    held = _words(values)
    return bool(wanted & held) and wanted <= held | named | _words(" ".join(key for key, _ in fields))
