"""Whether a value is what its label says."""

import re

from backtrail.privacy.detect.finding import SECRET, Finding, Pattern
from backtrail.privacy.detect.labels import NEAR, PEOPLE, Label
from backtrail.privacy.detect.names import is_person
from backtrail.privacy.view import MASKED

_NO_VALUE = re.compile(
    r"(?i:null|none|true|false|n/a|unknown|undefined|str|string|int|brak|yok|required)|\$?\{+ ?[\w.]+ ?\}+"
    rf"|(?:(?i:bearer|basic) )?[ -/:-@\[-`{{-~\s{MASKED}]*"
).fullmatch
_PERSON = rf"(?i:{PEOPLE.replace('*', '')}|user|member|profile|people)"
_ABOUT_PERSON = Pattern(
    rf"(?i:mail|phone|telefon|birth|\bdob\b|pesel|surname|nazwisko|\bage\b|gender|{_PERSON}_?id)"
    rf"""\w{{0,20}}\\*["']? ?[:=]|{_PERSON}\w{{0,20}}(?:\(|\\*["']?: ?\[?\{{)"""
)
_ABOUT_THING = Pattern(
    r"""\b(?i:sku|price|cena|fiyat|arguments|args|input|parameters|product\w*|items?|tools?|function)"""
    r"""\\*["']? ?[:=(]"""
)
_LOOKS_LIKE = NEAR | {
    SECRET: Pattern(r"(?=\S*\d)(?=\S*[A-Za-z])\S{8,}"),
    "email": Pattern(r"[^\s@]+@\S+"),
    "address": Pattern(r"(?=.*\d)(?=.*[A-Za-z]{3}).{1,80} .{1,80}"),
}
_RECORD_REACH = 160
_PARENT_KEY = 24


def value_of(label: Label, plain: str, start: int, end: int) -> list[Finding]:
    """The text between these positions as a finding, if it is one under this label."""
    text = plain[start:end]
    value = text.strip(" \t\n")
    if not (label.sure or _looks_like(label, value, plain, start)) or _NO_VALUE(value):
        return []
    start += text.index(value[0])
    return [Finding(start, start + len(value), label.kind, part=label.part)]


def _looks_like(label: Label, value: str, plain: str, at: int) -> bool:
    if len(value) > 160:
        return False
    if label.kind != "name":
        return bool(_LOOKS_LIKE[label.kind].regex.fullmatch(value))
    if "_" in value or not is_person(value, expected=True):
        return False
    if label.about_person:
        return not value.islower() or is_person(value, expected=False)
    record = _record_around(plain, at)
    if _ABOUT_THING.regex.search(record):
        return False
    return is_person(value, expected=False) or bool(_ABOUT_PERSON.regex.search(record))


def _record_around(plain: str, at: int) -> str:
    """The fields beside a value, and the key of the object that holds them."""
    before = plain[max(at - _RECORD_REACH, 0) : at].rpartition("}")[2]
    after = plain[at : at + _RECORD_REACH].partition("}")[0].partition("{")[0]
    return before[max(before.rfind("{") - _PARENT_KEY, 0) :] + after
