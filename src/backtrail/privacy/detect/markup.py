"""Finds the value that belongs to a key in XML or HTML: in an element, an attribute or the next cell."""

import re

from backtrail.privacy.detect.labels import Labels
from backtrail.privacy.detect.match import Match, Pattern
from backtrail.privacy.detect.tables import column_in_html
from backtrail.privacy.detect.values import value_of
from backtrail.privacy.normalized_text import NormalizedText

_LONGEST_TAG = 300
_QUOTE = r"""\\*+["']"""
_TEXT = r"""(?:<!\[CDATA\[(?P<data>(?>[^\]"]|\](?!\]>)|(?<=\\)"){1,4096}+)|(?P<text>[^<>"]{1,4096}+)(?=</))"""
_TAG = Pattern(rf"<(?:[\w.-]++:)?([A-Za-z][\w.-]*+)((?>\s++[\w:.-]++(?:={_QUOTE}[^<>\"']*+[\"'])?)*+)\s*+/?>")
_ATTRIBUTE = Pattern(rf"([\w:.-]++)={_QUOTE}([^<>\"'\\]*+)")
_CONTENT = Pattern(rf"\s*+{_TEXT}")
# A key that is an element's text, with its value in the next element or after its colon.
_KEY_THEN_VALUE = Pattern(
    r"(?P<key>[\w. -]{1,60}+)(?P<colon>:)?\s*+(?></[\w:]++>\s*+){1,3}+(?P<late>:)?"
    rf"(?P<opened>(?>\s*+<[A-Za-z][^<>]{{0,200}}+>){{0,4}}+)\s*+(?:{_TEXT}|(?P<rest>[^<>\"\\\n]{{1,200}}+))"
)
_OPENS_A_VALUE = re.compile(r"<(?i:td|dd|value|string)\b").search
_NAMING = ("name", "key", "id", "type", "class", "itemprop", "autocomplete")
_HOLDING = ("value", "content")
_SAY_WHAT_TO_ENTER = ("label", "button", "option", "a", "th", "legend", "title", "param")


def marked_up(view: NormalizedText, at: int, labels: Labels) -> list[Match] | None:
    """Return the values of the key at `at`, or None if it is not a key in markup."""
    plain = view.plain
    start = plain.rfind("<", max(at - _LONGEST_TAG, 0), at)
    tag = _TAG.regex.match(plain, start) if start >= 0 else None
    if not tag:
        return None
    if at < tag.end():
        return _of_tag(plain, tag, at, labels)
    pair = _KEY_THEN_VALUE.regex.match(plain, tag.end())
    if not pair or at >= pair.end("key"):
        return None
    if (column := column_in_html(view, at, labels)) is not None:
        return column
    is_pair = pair["colon"] or pair["late"] or _OPENS_A_VALUE(pair["opened"])
    label = labels.of(pair["key"]) if is_pair and tag[1] != "label" else None
    return value_of(label, plain, *max(map(pair.span, ("data", "text", "rest")))) if label else None


def _of_tag(plain: str, tag: re.Match[str], at: int, labels: Labels) -> list[Match] | None:
    attributes = list(_ATTRIBUTE.regex.finditer(plain, *tag.span(2)))
    naming = [each[2] for each in attributes if each.start(2) <= at < each.end() and each[1] in _NAMING]
    if not (naming or at < tag.end(1)) or not (label := labels.of(naming[0] if naming else tag[1])):
        return None
    if any(each[1] == "type" and each[2] in ("submit", "button", "radio", "checkbox") for each in attributes):
        return []
    spans = [each.span(2) for each in attributes if each[1].lower() in _HOLDING]
    content = tag[1].lower() not in _SAY_WHAT_TO_ENTER and _CONTENT.regex.match(plain, tag.end())
    if content and not tag[0].endswith("/>"):
        spans.append(max(content.span("data"), content.span("text")))
    if naming and not any(each[1] in ("name", "key") for each in attributes):
        label = label.doubted()  # a class or an id may only say what a message is about
    return [match for span in spans for match in value_of(label, plain, *span)]
