"""Tells whether a stored record mentions a person, or another value that someone looks for."""

import re
from collections.abc import Sequence

from backtrail.privacy.canonical import words_of
from backtrail.privacy.detect.lexicon import WordClass, look_up
from backtrail.privacy.pseudonyms import SHOWN
from backtrail.trace.values import encode

_NOT_A_PERSON = (
    "total|amount|price|cost|balance|fee|quantity|qty|count|size|tokens|year|duration"
    "|order|invoice|ticket|booking|product|item|sku"
)
_BEFORE_ANOTHER_NUMBER = re.compile(
    rf"(?:(?:(?<![A-Za-z])|(?=[A-Z][a-z]))(?i:(?:{_NOT_A_PERSON})s?"
    r"""(?:[\[{\\"': _]{0,9}(?:ids?|no|nr|number|cents|ms))?)[\[\\"':=#/. ]{0,6}|[$€£]|\d[/.]"""
    r'|"argument":[^,]+,"value":")$'  # a source, which only repeats a number from its call
).search
_IN_A_CODE = re.compile(r"/\d").match
_LONGEST_KEY, _DISTINCTIVE_DIGITS = 100, 8


class Person:
    """Matches a personal value in each form that is stored: readable, as a pseudonym or as an audit term."""

    def __init__(
        self,
        value: str,
        handles: Sequence[str],
        terms: Sequence[str],
        numbers: Sequence[str],
        is_for_erasing: bool,
    ) -> None:
        """`numbers` are its hashes as a record number, which a part of a longer one has too.

        `is_for_erasing` leaves out the matches that are probably about something other than a person.
        """
        self.value, self.handles, self.terms, self.numbers = value, handles, terms, numbers
        digits = "|".join(handle[:SHOWN] for handle in handles) or "(?!)"
        self._masked = re.compile(rf":(?:{digits})>")
        self._readable, self._hint = _readable_forms(value), "".join(value.split()[:1]).lower()
        self._is_for_erasing = is_for_erasing

    def is_in(self, record: object) -> bool:
        text = encode(record).decode()
        return bool(self._masked.search(text)) or self.is_readable_in(text)

    def is_part_of(self, session: str | None) -> bool:
        """Return whether a session's id has all the words of the value, as "jdoe-17" has."""
        return bool(session and {*words_of(session)} >= {*words_of(self.value)} != set())

    def is_readable_in(self, text: str) -> bool:
        found = self._readable.finditer(text) if self._hint in text.lower() else ()
        return any(not (self._is_for_erasing and _is_by_chance(each)) for each in found)


def _readable_forms(value: str) -> re.Pattern[str]:
    before, written, after = r"[\w-]", re.escape(value), r"\.?[\w-]" if "@" in value else r"[\w-]|\.\d"
    if len(words := value.split()) > 1 and "".join(words).isalpha():  # a name, also as in anna-nowak-12.pdf
        before, written, after = r"[^\W_]", "[ ._-]".join(words), r"[^\W\d_]"
        written = rf"(?!{' '.join(words)}-[^\W\d_]){written}"  # Anna Nowak-Lis is someone else
    joined = r"(?<!\w[.+])" * ("@" in value)  # kim.lee@ is not lee@
    return re.compile(rf"(?:(?<!{before}){joined}|(?<=\\[nrt])){written}(?!{after})", re.IGNORECASE)


def _is_by_chance(found: re.Match[str]) -> bool:
    """Return whether a match is an ordinary word, an amount or a record's number, which may equal a user."""
    text, (start, end) = found.string, found.span()
    if not found[0].isdigit():
        return found[0].islower() and WordClass.ENGLISH in look_up(found[0])
    return end - start < _DISTINCTIVE_DIGITS and bool(
        _BEFORE_ANOTHER_NUMBER(text, max(start - _LONGEST_KEY, 0), start) or _IN_A_CODE(text, end)
    )
