"""Checks a count in an answer, such as “12 available sizes”, against the lists in the replies."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from backtrail.provenance.context import ModelContext
from backtrail.provenance.context_items import Collection, ContextItem
from backtrail.trace.paths import last_key, leaves
from backtrail.trace.records import Source

_SPELT = "two three four five six seven eight nine ten eleven twelve"
WORDS = {word: count for count, word in enumerate(_SPELT.split(), 2)}
_PLURAL = re.compile(r"\** ((?:[a-z][a-z-]* ){0,3}?)([a-z-]{2,}[^\Wsui]s)\b")
_NUMBER_OF = re.compile(rf"number of{_PLURAL.pattern}[a-z *-]{{0,40}}(?: is|:)[ *]*$")
_NO_ADJECTIVE = re.compile(r"\b(?:of|to|and|or|for|in|is|are|per|with|from|at|on|the|that|as)\b")
_UNITS = {
    "second",
    "minute",
    "hour",
    "day",
    "week",
    "month",
    "year",
    "time",
    "dollar",
    "cent",
    "digit",
    "night",
}
_ASSERTS = re.compile(
    r"\b(?:there (?:are|were)|ha(?:ve|s)|found|offers?|here are|see|contains?|shows?|comes? in)"
    r"\b[^,:]{0,25}$"
)
_HEDGES = re.compile(
    r"\b(?:up to|at most|at least|than|maximum|first|last|top"
    r"|other|remaining|these|those|if|only)\b[^,:]{0,25}$"
)
_NARROWS = re.compile(
    r"(?: available)?\**(?::|,? (?:that|which|with|for|to|left|\w+ing|after|before|under)\b)"
)
_SENTENCE_END = re.compile(r"[.!?]\s|\n")
_NUMBERED = re.compile(r"^\**([0-9]{1,3})\. ", re.MULTILINE)
_OPENS = re.compile(r"(?:t?here are(?: the)?|i found|(?:we|you) have) ")
_ENUMERATIONS = [re.compile(rf"^{mark}", re.MULTILINE) for mark in (r"\**[0-9]+\. ", "[-•*] ", "#+ ")]
_PLAIN = {"different", "distinct", "total", "separate", "possible", "available"}
_REPLIES = 12
_MOST_ITEMS = 200  # of a longer list, only the length is known


class Claim(NamedTuple):
    number: int
    noun: str  # in the singular
    adjectives: list[str]
    before: str  # the start of its sentence
    sentence: str
    after: str  # what follows the noun


def trace_count(count: int, text: str, start: int, end: int, context: ModelContext) -> Source | None:
    """Return a count's source, or None if it is not a count or someone stated it. `text` is in lower case."""
    claim = _claim(count, text, start, end)
    if claim is None:
        return None
    value = text[start:end]
    if (shown := _items_shown(claim, text[end:])) and shown != count:
        return Source(None, value, "nowhere", detail=f"it goes on to list {shown}", doubt="miscounted")
    options = [(item, found, _counts(found, claim)) for item, found in _counted(claim, context)]
    for item, collection, counts in options:
        if count in counts:
            return Source(None, value, "tool", item.tool, item.call, f"the number of {collection.name}")
    fetched = sum(claim.noun in (item.tool or "").lower() for item in context.replies)
    across = {fetched, sum(counts[0] for *_, counts in options)}
    if not context.replies or count in across or _HEDGES.search(claim.before) or _is_given(claim, context):
        return None
    if options:
        # Of several lists, it may mean a part of any that is long enough.
        item, collection, (expected, *_) = max(options, key=lambda option: option[2][0] > count)
        is_whole = expected == len(collection.items)
        if not (is_whole and count < expected and _may_be_some(claim, item, collection)):
            detail = f"{item.tool or 'a tool'} listed {expected}"
            detail += "" if collection.name == item.tool else f" {collection.name}"
            detail += "" if is_whole else f" like that, of {len(collection.items)} in all"
            return Source(None, value, "nowhere", item.tool, item.call, detail, "miscounted")
    if any(count == len(marks.findall(text, end)) for marks in _ENUMERATIONS):
        return None
    return Source(None, value, "nowhere", detail="a count that no reply gives", doubt="loose")


def _items_shown(claim: Claim, following: str) -> int:
    """Return the length of the numbered list that "there are three options:" introduces, or 0."""
    intro, _, rest = following.partition("\n")
    marks = [int(mark) for mark in _NUMBERED.findall(rest)]
    is_one_list = _NUMBERED.match(rest.lstrip()) and marks == list(range(1, len(marks) + 1))
    is_intro = (
        intro.rstrip().endswith(":") and not _SENTENCE_END.search(intro) and _OPENS.fullmatch(claim.before)
    )
    return len(marks) if is_one_list and is_intro and " some " not in intro else 0


def _may_be_some(claim: Claim, item: ContextItem, collection: Collection) -> bool:
    """Return whether the claim may mean only part of the list, so that a lower count is not wrong."""
    if len(collection.items) > _MOST_ITEMS or _NARROWS.match(claim.after) or not _asserts(claim):
        return True
    is_named = claim.noun[:4] in collection.name.lower() or any(_named_in(claim.sentence, collection.owner))
    return not is_named or any(word not in _PLAIN and word not in item.text for word in claim.adjectives)


def _asserts(claim: Claim) -> bool:
    return bool(_ASSERTS.search(claim.before)) or "number of" in claim.before or "available" in claim.sentence


def _claim(count: int, text: str, start: int, end: int) -> Claim | None:
    plural = _PLURAL.match(text, end)
    if not plural and "number of" not in text[max(start - 100, 0) : start]:
        return None
    before = _SENTENCE_END.split(text[max(start - 200, 0) : start])[-1]
    plural = plural or _NUMBER_OF.search(before)
    if not plural or _NO_ADJECTIVE.search(plural[1]) or (noun := plural[2][:-1]) in _UNITS:
        return None
    after = text[plural.end() : plural.end() + 40] if plural.string is text else ""
    sentence = before + _SENTENCE_END.split(text[start : end + 200])[0]
    return Claim(count, noun, plural[1].split(), before, sentence, after)


def _counted(claim: Claim, context: ModelContext) -> list[tuple[ContextItem, Collection]]:
    """Return the lists that the claim may be about: by their name, their owner's name, or as the latest."""
    lists = [(item, found) for item in context.replies[:_REPLIES] for found in item.collections]
    stem = claim.noun.removesuffix("ie").removesuffix("e")
    if named := [(item, found) for item, found in lists if stem in found.name.lower()]:
        return [(item, found) for item, found in named if item in context.fresh_replies] or named
    if not _asserts(claim):
        return []
    tables = [(item, found) for item, found in lists if found.items and type(found.items[0]) in (dict, list)]
    owned = [(item, found) for item, found in tables if any(_named_in(claim.sentence, found.owner))]
    return owned or [(item, found) for item, found in tables if item in context.fresh_replies]


def _traits(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record's scalar fields, including nested ones such as `options.colour`."""
    is_table = any(type(value) is dict and dict in map(type, value.values()) for value in record.values())
    own = {
        field: value
        for field, value in record.items()
        if type(value) not in (list, dict if is_table else list)
    }
    return dict(leaves(own))


def _named_in(sentence: str, record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the fields that the sentence mentions: a boolean by its key, a string by its value."""
    for field, value in _traits(record).items():
        if type(value) is bool and last_key(field).lower().removeprefix("is_").replace("_", " ") in sentence:
            yield field, True
        elif type(value) is str and 2 < len(value) < 40 and value.lower() in sentence:
            yield field, value


def _counts(collection: Collection, claim: Claim) -> list[int]:
    """Return the counts that would be correct, the likeliest first."""
    if len(collection.items) > _MOST_ITEMS:
        return [len(collection.items)]
    records = [_traits(item) for item in collection.items if type(item) is dict]
    named = {pair for record in records for pair in _named_in(claim.sentence, record)}
    each = [sum(record.get(field) == value for record in records) for field, value in named]
    flags = [field for field, value in named if value is True]
    if not flags:
        unnamed = {field for record in records for field, value in record.items() if type(value) is bool}
        each += [sum(record.get(field) is True for record in records) for field in unnamed]
    elif re.search(r"\b(?:not|un[a-z]+|out of|total)\b", claim.sentence):
        each += [len(records) - count for count in each] + [len(records)]
    together = sum(all(record.get(field) == value for field, value in named) for record in records)
    return [together, *each] if flags else [len(collection.items), *([together] if named else ()), *each]


def _is_given(claim: Claim, context: ModelContext) -> bool:
    """Return whether someone stated the count, or a field of that name holds it."""
    spellings = "|".join(
        [str(claim.number), *(word for word, count in WORDS.items() if count == claim.number)]
    )
    stem = claim.noun[:4]
    for item in context.near:
        if stem in item.text:
            said = rf"\b(?:{spellings}) (?:[a-z-]+ ){{0,3}}{re.escape(stem)}"
            held = rf'(?:{re.escape(stem)}|count|total|quantity)\w*":{claim.number}\b'
            if re.search(held if type(item.content) is not str else said, item.text):
                return True
    return False
