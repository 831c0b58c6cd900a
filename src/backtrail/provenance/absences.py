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
_STOPS = r",;:!\n，。；：！"
_THING = rf"((?>[^.?？{_STOPS}]|[.,](?=\w)){{3,100}}+)(?![^.{_STOPS}])"
_SUBJECT = rf"([^.?？{_STOPS}]{{3,80}}?)"
# For each language: what any claim in it contains, and its claims, whose one group is the missing thing.
_LANGUAGES = [
    (
        ("no ", "not", "n't", "n’t", "unab", "unav", "out of"),
        rf"\b(?:(?:(?:could|can|did|do){_NOT}|unable to|{_NOT} able to) (?:find|locate|see)"
        rf"|(?:do|does){_NOT} (?:have|contain|include|list|show)"
        rf"|there (?:is|are|was|were)(?: currently)?(?: no|{_NOT})|(?:found|have|has) no) {_THING}"
        rf"|\b(?:the|an?|your) {_SUBJECT} (?:(?:is|are|was|were|does|do)(?: currently)?"
        rf"(?:{_NOT}(?: currently)? (?:available|in stock|found|listed|exist)"
        r"| unavailable| out of stock))(?=[.,;!]|$)",
    ),
    (
        ("nie ",),
        rf"\bnie (?:znalaz\w+|znale\w+|widz\w+|mamy?|ma|(?:mog\w+|udało(?: mi)? się) znaleźć) {_THING}",
    ),
    (
        ("nicht ", "kein"),
        rf"\b(?:k[oa]nnt?e?n?|haben?) {_SUBJECT} nicht (?:finden|gefunden)"
        rf"|\b(?:es gibt|gibt es|finden?)(?: leider)? keine?n? {_THING}",
    ),
    ((" pas ",), rf"\b(?:pas (?:pu )?trouv\w+|ne trouv\w+ pas|n[’']y a pas) {_THING}"),
    (("no ",), rf"\bno (?:(?:he|hemos|pude|puedo|se) )?(?:enc(?:o|ue)ntr\w+|hay) {_THING}"),
    (("bula", "bulun"), rf"(?:^|(?<=[.,!\n] )){_SUBJECT} bul(?:un)?am[aı]\w+"),
    (("没", "未", "不到", "无法"), rf"(?:(?:没有?|未能?|无法)(?:找到|查到|查询到|发现)|[找查]不到){_THING}"),
]
_CLAIMS = [(hints, re.compile(pattern)) for hints, pattern in _LANGUAGES]
_CLAUSE_END = re.compile(r" (?:but|so|because|however|ale|aber|mais|pero)\b")
_HAN = r"\u4e00-\u9fff"
_WORD = re.compile(rf"[^\W_{_HAN}]+|[{_HAN}]+")
_ID = re.compile(r"(?=[a-z_-]*[0-9])[a-z0-9_-]{5,}")
_HAN_FILLERS = re.compile("关于|有关|相关|任何|信息|记录|[的您你该]")
_FILLERS = re.compile(
    r"an?|any|the|this|that|your?|our|of|in|on|at|for|to|from|with|and|is|are|ha(?:s|ve)|about|under|currently"
    r"|available|stock|option|variant|version|record|information|mention|system|account|number|id|one"
    r"|ich|wir|leider|d(?:er|ie|as|en)|ihren?|[dl]e|la|el|votre|su|ning[uú]na?|żadne\w+|numer\w*|numaralı|nr|o|w"
)
_NEGATION = re.compile(
    r"\b(?:no|not|none|never|cannot|error|unavailable|unknown|nie|nicht|kein\w*|pas|yok)\b|n[’']t\b|[没未无不]"
)
_STOCK = re.compile("avail|stock|quantity|qty|count|left|remain|inventory|seat|found|total$", re.IGNORECASE)
_SENTENCE = re.compile(r"(?:[^.!?\n。！？]|\.(?=\w)){1,400}")
_MOST_CLAIMS, _MOST_REPLIES, _MOST_ROWS, _MOST_FIELDS = 3, 12, 300, 40


def trace_absences(text: str, lowered: str, context: ModelContext) -> Iterator[tuple[int, Source]]:
    """Yield each contradicted claim with its position. Every word of it must be in one record or sentence."""
    if not context.replies:
        return
    claims = (
        (claim, pattern is _CLAIMS[0][1])
        for hints, pattern in _CLAIMS
        if any(map(lowered.__contains__, hints))
        for claim in pattern.finditer(lowered)
    )
    for claim, is_english in islice(claims, _MOST_CLAIMS):
        group = claim.lastindex or 0
        start, thing = claim.start(group), _CLAUSE_END.split(claim[group])[0]
        wanted = {word for word in _words(_HAN_FILLERS.sub(" ", thing)) if not _FILLERS.fullmatch(word)}
        if not is_english:
            wanted = _without_noun(wanted, thing)
        for reply in context.replies[:_MOST_REPLIES] if wanted else ():
            if _holds(reply, wanted):
                value, detail = text[start : start + len(thing)], f"{reply.tool or 'a tool'} had returned it"
                yield start, Source(None, value, "tool", reply.tool, reply.call, detail, "denied")
                break


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") if len(word) > 4 else word for word in _WORD.findall(text.lower())}


def _found_in(text: str, wanted: set[str]) -> set[str]:
    """Return the wanted words that the text has. Chinese puts no space between words."""
    return wanted & _words(text) | {word for word in wanted if word >= "\u4e00" and word in text}


def _without_noun(wanted: set[str], thing: str) -> set[str]:
    """Reduce "order A-1001" to its id, since a reply's fields are seldom named in the answer's language."""
    ids = {word for found in _ID.findall(thing) for word in _words(found)}
    return ids if ids and len(wanted - ids) <= 1 else wanted


def _holds(reply: ContextItem, wanted: set[str]) -> bool:
    named = _words(reply.tool or "")
    if not all(word in reply.text for word in wanted - named):
        return False
    if type(reply.content) is str:
        sentences = (found[0] for found in islice(_SENTENCE.finditer(reply.text), _MOST_ROWS))
        return len(wanted) > 1 and any(
            wanted == _found_in(one, wanted) and not _NEGATION.search(one) for one in sentences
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
    # Most records have a zero or a "no" somewhere. It counts if its field is about stock or about the claim.
    fields = [
        (key, value)
        for key, value in fields
        if value is False or value not in (0, "no") or _STOCK.search(key) or wanted & _words(key)
    ]
    values = " ".join(str(value) for _, value in fields).lower()
    if any(value in (False, []) for _, value in fields) or _NEGATION.search(values):
        return False
    held = _found_in(values, wanted)
    return bool(held) and wanted <= held | named | _words(" ".join(key for key, _ in fields))
