"""Flags ids that have a source, but the wrong one."""

import re
from collections.abc import Sequence
from typing import Any

from backtrail.llm.messages import as_text
from backtrail.provenance.context import ModelContext
from backtrail.provenance.context_items import ContextItem
from backtrail.trace.paths import last_key, leaves
from backtrail.trace.records import Doubt, Source

_WORD = re.compile(r"[\w-]{4,80}")
_TRAIT = re.compile(r"(?!.*[0-9]{4})(?!.*[0-9]:[0-9]).{1,30}")  # no id, date or time
_MOST_VARIANTS = 50
_SHAPE = str.maketrans(
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ", "X" * 10 + "a" * 26 + "X" * 26, "#"
)


def flag_ids(ids: Sequence[Source], context: ModelContext) -> None:
    for source in ids:
        if source.doubt:
            continue
        if owner := _other_owner(source, ids, context):
            source.doubt, source.detail = "other_record", owner
        elif (
            clash := _discussed_instead(source, ids, context)
            or _described_otherwise(source, ids, context)
            or _unexamined(source, context)
        ):
            source.doubt, source.detail = clash


def _needle(source: Source) -> str:
    return source.value.lower().lstrip("#")


def _other_owner(part: Source, ids: Sequence[Source], context: ModelContext) -> str | None:
    """Explain the mismatch if the call names one record, and a part that only another record has."""
    for whole in ids:
        own = [item for item in context.replies if whole is not part and _asked_for(item, whole)]
        if not own or _needle(part) == _needle(whole):
            continue
        holding = [item for item in context.near if item.origin != "nowhere" and item.holds(_needle(part))]
        if holding and all(item.tool == own[0].tool and not _asked_for(item, whole) for item in holding):
            return f"{own[0].tool} showed it for another {last_key(whole.argument or '')} than {whole.value}"
    return None


def _asked_for(item: ContextItem, source: Source) -> bool:
    return type(item.asked) is dict and len(item.asked) == 1 and source.value in item.asked.values()


def _described_otherwise(
    source: Source, ids: Sequence[Source], context: ModelContext
) -> tuple[Doubt, str] | None:
    """Flag an id from a list of variants if the latest messages describe another variant."""
    items = (item for item in context.replies if source.origin == "tool" and _needle(source) in item.text)
    lists = (
        [row for row in found.items[:_MOST_VARIANTS] if type(row) is dict]
        for item in items
        for found in item.collections
    )
    variants = next((rows for rows in lists if any(source.value in row.values() for row in rows)), [])
    said = context.said(2)
    if len(variants) < 2 or any(_needle(source) in item.text for item in said):
        return None

    def fits(variant: dict[str, Any]) -> bool:
        traits = [
            value.lower() for _, value in leaves(variant) if type(value) is str and _TRAIT.fullmatch(value)
        ]
        return len(traits) > 1 and all(any(item.holds(trait) for item in said) for trait in traits)

    chosen = [variant for variant in variants if any(other.value in variant.values() for other in ids)]
    if any(fits(variant) for variant in chosen) or not any(map(fits, variants)):
        return None
    return "not_discussed", "what had just been said describes another entry of the same list"


def _unexamined(source: Source, context: ModelContext) -> tuple[Doubt, str] | None:
    """Flag an id that only appeared in a list, while other records of its type were looked up."""
    looked_up = [
        item.asked[source.argument]
        for item in context.replies
        if type(item.asked) is dict and item.asked.keys() == {source.argument}
    ]
    if not looked_up or source.origin != "tool" or source.value in looked_up:
        return None
    if any(item.origin != "tool" and _needle(source) in item.text for item in context.near):
        return None
    return "unexamined", "nobody had named it, and the agent had looked up only others"


def _discussed_instead(
    source: Source, ids: Sequence[Source], context: ModelContext
) -> tuple[Doubt, str] | None:
    """Flag an id if the user or the agent last named another of its type, which no call has used since."""
    needle, shape = _needle(source), source.value.translate(_SHAPE)
    used = {_needle(other) for other in ids}
    for item in context.said(4):
        if needle in item.text or needle.rpartition("_")[2] in item.text:
            return None
        named = [word for word in _WORD.findall(item.content) if word.translate(_SHAPE) == shape]
        rivals = {
            word for word in named if word.lower() not in used and _same_sort(word, source, item, context)
        }
        if len(rivals) > 2 and item.origin != "user":  # a list of options, which settles nothing
            return None
        if rivals:
            since = context.near[context.near.index(item) :]
            if any(rival in as_text(later.asked) for later in since if later.asked for rival in rivals):
                return None
            who = "the user" if item.origin == "user" else "the agent"
            known = [
                rival
                for rival in sorted(rivals)
                if any(f'{rival.lower()}"' in r.text for r in context.replies)
            ]
            detail = f"{who} had just named {known[0] if len(rivals) == 1 and known else 'another'}"
            is_new = not any(rival in as_text(reply.asked) for reply in context.replies for rival in rivals)
            return "passed_over" if is_new and item.origin == "user" else "not_discussed", detail
    return None


def _same_sort(word: str, source: Source, said: ContextItem, context: ModelContext) -> bool:
    """Return whether two ids have one type: a reply holds both under one key, or the user gave this one."""
    if not (word.isupper() or any(map(str.isdigit, word))):
        return False
    keys = [_keys_holding(value, context) for value in (word, source.value.lstrip("#"))]
    return bool(keys[0] & keys[1]) or (said.origin == "user" and not keys[0] and not word.isalpha())


def _keys_holding(word: str, context: ModelContext) -> set[str]:
    spellings = (word, f"#{word}")
    return {
        key
        for item in context.replies
        if word.lower() in item.text
        for record in item.records
        for key, value in record.items()
        if value in spellings or (type(value) is list and any(spelling in value for spelling in spellings))
    }
