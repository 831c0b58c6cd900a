"""Reads strings, lists and objects in Python reprs, and in JSON at any depth of escaping."""

import re
from collections.abc import Iterator

from msgspec import structs

from backtrail.privacy.detect.labels import NEUTRAL_WORDS, Label, Labels
from backtrail.privacy.detect.match import SECRET, Match
from backtrail.privacy.detect.values import value_of
from backtrail.privacy.normalized_text import NormalizedText

_TOKEN = re.compile(
    r"""(\\*+["'])|([\[{(])|([\]})])|(-?\d[\w.+-]*+|(?:[Tt]rue|[Ff]alse)\b)|[A-Za-z_]\w*+|\\++"""
).search
_IS_KEY = re.compile(r" ?[:=]").match
_UP_TO_QUOTE = re.compile(r'(?>[^"\\]++|\\++(?!"))*+(\\*+")').match
_END_OF_SINGLE_QUOTED = re.compile(
    r"""'(?![A-Za-z]|'\w|(?<=\w'')\d)|(?<!\\)"|$"""
).search  # SQL doubles a quote
_LONGEST_SINGLE_QUOTED = 4096
_DEEPEST = 16
_HOLD_OTHER_THINGS_TOO = ("email", "phone", "card", "iban")
_IS_ABOUT_A_CREDENTIAL = re.compile(
    r"(?i)name(?:space)?|scopes?|region|host(?:name)?|port|database|db_?name|aud(?:ience)?|iss(?:uer)?|version"
    r"|domain|(?:token|grant)_?type|(?:project|tenant)_?id|expir\w+|exp|iat|[a-z]+ed_?at"
).fullmatch
_PARTS_OF_A_NAME = {
    **dict.fromkeys(("first", "given"), Label("name", part="first")),
    **dict.fromkeys(("last", "family"), Label("name", part="last")),
    **dict.fromkeys(("middle", "full"), Label("name")),
}


def end_of_string(plain: str, at: int, quote: str) -> tuple[int, int]:
    """Return where the content and the closing quote end. A truncated string ends with the one around it."""
    if quote[-1] == "'":
        found = _END_OF_SINGLE_QUOTED(plain, at, at + _LONGEST_SINGLE_QUOTED)
        return found.span() if found else (at, at)
    # Each level of nesting doubles a quote's length: " then \" then \\\".
    while found := _UP_TO_QUOTE(plain, at):
        at, length = found.end(), len(found[1])
        if length % (2 * len(quote)):
            return at - (length & -length), at
    return len(plain), len(plain)


def contained(view: NormalizedText, at: int, label: Label, labels: Labels, depth: int) -> Iterator[Match]:
    """Yield the values in the list or object at `at`, whose quotes are at least `depth` long."""
    plain = view.plain
    holders: list[Label | None] = []
    current: Label | None = label
    while (token := _TOKEN(plain, at)) and len(holders) < _DEEPEST:
        quote, opening, closing, number = token.groups()
        start, at = token.span()
        view.reached[label] = end = at
        if quote:
            if quote[-1] == '"' and len(quote) < depth:
                return
            start = at
            end, at = end_of_string(plain, start, quote)
        if opening:
            holders.append(current)
        elif closing:
            current = holders.pop()
            if not holders:
                return
        elif holders and _IS_KEY(plain, at):
            current = _inherited(holders[-1], label, plain[start:end][:80], labels)
        elif current and (quote or number):
            yield from value_of(current, plain, start, end)


def _inherited(holder: Label | None, outermost: Label, key: str, labels: Labels) -> Label | None:
    """Return the label that a field inherits from its object, unless it has another label of its own."""
    own = labels.of(key)
    if own == outermost:
        return own
    if not holder or (own and own.sure):
        return None
    if holder.kind == "private":
        return holder
    if key.lower() in NEUTRAL_WORDS or holder.about_person:
        return None
    if holder.kind == SECRET and _IS_ABOUT_A_CREDENTIAL(key):
        return None
    if holder.is_ambiguous and key.lower() in ("code", "reason", "result"):  # as of a declined payment
        return holder.doubted()
    if holder.kind == "name":
        return _PARTS_OF_A_NAME.get(key.lower(), holder)
    return structs.replace(holder, sure=False) if holder.kind in _HOLD_OTHER_THINGS_TOO else holder
