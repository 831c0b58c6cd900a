"""Chooses the stand-in for each kind of detected value."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from random import Random

from backtrail.evals.anonymize import shapes
from backtrail.evals.anonymize.names import Names, folded
from backtrail.evals.anonymize.shapes import WORD, Chance, Edit, cased_like
from backtrail.privacy.canonical import spelling
from backtrail.privacy.detect.dates import DATE, parse_date
from backtrail.privacy.detect.match import word_set
from backtrail.privacy.detect.weights import NO_NAMES
from backtrail.privacy.normalized_text import fold
from backtrail.privacy.scan import DetectedValue

NO_SHAPE = ("secret", "confidential", "path", "host")
_STREET_WORDS = word_set("""
    street st road rd avenue ave lane ln drive way court place square boulevard blvd suite apt apartment
    flat unit floor box po north south east west ul ulica al aleja os pl m lok mah mahallesi cad caddesi
    sok sokak no kat daire
""")
_UNPREFIXED = ("private", "passport", "vehicle")
_AMOUNT = re.compile(
    r"(?:[$€£]|[A-Z]{3} )?([1-9]\d{0,2}(?:[,. ]\d{3})+|[1-9]\d{3,}|[1-9]\d+(?=[.,]\d))"
    r"(?:[.,]\d\d?)?(?: [A-Z]{3})?"
).fullmatch
_IS_A_DATE = re.compile(DATE).fullmatch
_DAY_OR_MONTH_FIRST = re.compile(r"\d\d?[-./]\d\d?[-./]").match  # another spelling must settle which
_MAIL_DOMAIN = "example.com"


class Generators:
    def __init__(self, found: Sequence[DetectedValue], seed: Callable[[str], str]) -> None:
        """`found` is all that the case holds, so that its stand-ins agree with each other."""
        self.chance: Chance = lambda text: Random(seed(text))
        # One value may be found by its key here, by its shape there, and as merely private elsewhere.
        self._kinds = {each.pseudonym: each.kind for each in found if each.kind not in ("private", *NO_SHAPE)}
        words = (word for each in found if each.kind == "name" for word in WORD.findall(each.text))
        self.names = Names((word for word in map(folded, words) if word not in NO_NAMES), self.chance)
        self._days: dict[str, date | None] = {}
        for each in sorted(found, key=lambda each: bool(_DAY_OR_MONTH_FIRST(each.text))):
            if each.kind == "birth_date" or (each.kind == "private" and _IS_A_DATE(fold(each.text))):
                self._days.setdefault(each.pseudonym, parse_date(fold(each.text)))

    def edits(self, found: DetectedValue) -> list[Edit]:
        """Return the edits to `found.text`. What lies between them, such as spacing and escapes, stays."""
        kind, text = self._kinds.get(found.pseudonym, found.kind), found.text
        if kind == "private" and all(word in self.names for word in WORD.findall(text)):
            kind = "name"
        if kind == "private" and (amount := _AMOUNT(text)):  # the same digits, however they are grouped
            at = amount.start(1)
            return [
                (at + start, at + end, new) for start, end, new in shapes.amount_edits(amount[1], self.chance)
            ]
        if kind == "private" and _IS_A_DATE(fold(text)):
            kind = "birth_date"
        if kind in shapes.STANDARDS:
            return list(shapes.number_edits(kind, text, self.chance))
        if kind == "birth_date":
            return list(
                shapes.date_edits(
                    text, self._days.get(found.pseudonym) or parse_date(fold(text)), self.chance
                )
            )
        if kind == "ip":
            return [(0, len(text), _ip_address(text, self.chance(spelling(kind, text))))]
        if kind == "phone":
            return list(shapes.phone_edits(text, self.chance))
        if kind == "email" and "@" in text:
            return list(self._email(text))
        if kind in ("name", "address"):
            return list(self._words(text, NO_NAMES if kind == "name" else _STREET_WORDS))
        return list(shapes.code_edits(text, self.chance, prefixed=kind not in _UNPREFIXED))

    def _email(self, text: str) -> Iterator[Edit]:
        local, _, domain = text.rpartition("@")
        words = [
            self.names.of(word) for word in re.findall(r"[^\W\d_]{2,}", local.lower()) if word in self.names
        ]
        number = self.chance(spelling("email", text)).randrange(10**5, 10**6)
        made = f"{'.'.join(words[:2]) or 'user'}{number}"
        yield 0, len(local), cased_like(local, made)
        yield len(local) + 1, len(text), cased_like(domain, _MAIL_DOMAIN)

    def _words(self, text: str, kept: frozenset[str]) -> Iterator[Edit]:
        for word in WORD.finditer(text):
            is_region = kept is _STREET_WORDS and word[0].isalpha() and word[0].isupper() and len(word[0]) < 4
            is_suffix = (
                word[0].islower() and text[word.start() - 1 : word.start()] in ("'", "’") and len(word[0]) < 5
            )
            is_prefix = len(word[0]) == 1 and text[word.end() : word.end() + 1] in ("'", "’")  # O'Brien
            if not (is_region or is_suffix or is_prefix or folded(word[0]) in kept):
                made = self.names.of(word[0]) if word[0].isalpha() else shapes.scrambled(word[0], self.chance)
                yield *word.span(), made


def _ip_address(original: str, chance: Random) -> str:
    """Return an address of the same version, from the ranges that are reserved for documentation."""
    if ":" in original:
        return f"2001:db8::{chance.randrange(1, 2**16):x}"
    return f"{chance.choice(['192.0.2', '198.51.100', '203.0.113'])}.{chance.randrange(1, 255)}"
