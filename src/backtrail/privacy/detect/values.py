"""Checks whether a value is what its label says."""

import re

from backtrail.privacy.detect.context import is_about_person, names_a_thing
from backtrail.privacy.detect.labels import NEAR, Label
from backtrail.privacy.detect.lexicon import WordClass, look_up
from backtrail.privacy.detect.match import SECRET, Match, Pattern
from backtrail.privacy.detect.names import is_person
from backtrail.privacy.normalized_text import MASKED

LONGEST_DOUBTFUL = 160  # of a value that must look the part
_NO_VALUE = re.compile(
    r"(?i:null|none|true|false|n/a|unknown|undefined|str|string|int|brak|yok|required)|"
    r"NaN|NaT|(?i:not[ _](?:provided|available|set|required|found)|same-origin)"
    r"|\$?\{+ ?(?![\w.]{0,80}\d[A-Za-z]{1,9}\d)[\w.]+ ?\}+"  # a variable, unless its name looks generated
    rf"|<[A-Z_ ]+>|(?:(?i:bearer|basic) )?[ -/:-@\[-`{{-~\s{MASKED}]*"
).fullmatch
# With only a first capital, a column's type may be a name: Date.
_COLUMN_TYPE = re.compile(
    r"\b(?![A-Z][a-z]++\b)(?i:(?:tiny|medium|long)?text|citext|n?(?:var)?char2?|character(?: varying)?|bytea"
    r"|(?:var)?binary|blob|int(?:eger)?|bigint|boolean|timestamp|uuid|jsonb?|date)\b(?:\(\w+\))?"
)
# What an "authorization" of a payment, a "token" of a wallet or the "credentials" of a request often holds.
_IS_A_STATUS = re.compile(
    r"(?i:approved|authori[sz]ed|granted|pending|denied|declined|rejected|revoked|expired|missing|invalid"
    r"|valid|active|include|omit)"
).fullmatch
_IS_A_TICKER = re.compile("[A-Z]{3,4}").fullmatch
_IS_A_COUNT = re.compile(r"\d{1,4}").fullmatch
_COMPLAINT = Pattern(
    r"(?i)\b(?:required|invalid|incorrect|missing|(?:not|a) valid|(?:too|must|should|already) \w+|at least"
    r"|(?:can ?not|can't|may not|does not|do not|doesn't) (?:be|match))\b"
)
_AMONG_ERRORS = Pattern(r"""(?s)[:=] ?\[[^\[\]]*$|(?i:error|violation)\w*\\*["']?[:=] ?[\[{]""")
_ERRORS_REACH = 500  # characters
_NEIGHBOURS = 120
_LOOKS_LIKE = NEAR | {
    SECRET: Pattern(r"(?=\S*\d)(?=\S*[A-Za-z])\S{8,}"),
    "email": Pattern(r"[^\s@]+@\S+"),
    "address": Pattern(r"(?=.*\d)(?=.*[A-Za-z]{3}).{1,80} .{1,80}"),
}


def value_of(label: Label, plain: str, start: int, end: int) -> list[Match]:
    """Return the text between these positions as a match, if it fits the label."""
    text = plain[start:end]
    value = text.strip(" \t\n")
    if not (label.sure or _looks_like(label, value, plain, start)):
        return []
    if _NO_VALUE(value) and not (label.kind == "private" and value.lower() in ("true", "false")):
        return []
    if label.kind in ("email", "phone") and _IS_A_COUNT(value):  # as of tickets by channel
        return []
    if _COLUMN_TYPE.fullmatch(value) and _describes_a_table(plain, start, end):
        return []
    if label.sure and label.kind != "private" and _is_validation_error(value, plain, start):
        return []
    if label.is_ambiguous and (_IS_A_STATUS(value) or _IS_A_TICKER(value)):
        return []
    if label.kind == SECRET and "logprob" in plain[end : end + 24]:  # a model's token
        return []
    start += text.index(value[0])
    return [Match(start, start + len(value), label.kind, part=label.part)]


def _is_validation_error(value: str, plain: str, at: int) -> bool:
    """Return whether it is a form's complaint about the field, as in {"password": ["Too short."]}."""
    if (
        "@" in value
        or len(value) > LONGEST_DOUBTFUL
        or not (value[0].isalpha() and _COMPLAINT.regex.search(value))
    ):
        return False
    words = (word.strip(".,:;!()").partition("'")[0] for word in value.lower().split())
    return all(len(word) < 4 or WordClass.ENGLISH in look_up(word) for word in words) and bool(
        _AMONG_ERRORS.regex.search(plain, max(at - _ERRORS_REACH, 0), at)
    )


def _describes_a_table(plain: str, start: int, end: int) -> bool:
    """Return whether a value that is spelled like a column's type has other types for neighbours."""
    around = f"{plain[max(start - _NEIGHBOURS, 0) : start]} {plain[end : end + _NEIGHBOURS]}"
    return bool(_COLUMN_TYPE.search(around)) or not plain[start:end].isalpha()


def _looks_like(label: Label, value: str, plain: str, at: int) -> bool:
    if len(value) > LONGEST_DOUBTFUL:
        return False
    if label.kind != "name":
        return label.kind in _LOOKS_LIKE and bool(_LOOKS_LIKE[label.kind].regex.fullmatch(value))
    if "_" in value or not is_person(value, expected=True):
        return False
    if (
        value.isascii()
        and value.islower()
        and not is_person(value.title() if label.about_person else value, expected=False)
    ):
        return False
    if label.about_person:
        return True
    return not names_a_thing(plain, at) and (is_person(value, expected=False) or is_about_person(plain, at))
