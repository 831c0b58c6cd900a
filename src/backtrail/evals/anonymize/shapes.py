"""Makes stand-ins for numbers, dates and codes. Each depends on the value, and copies its spelling."""

import re
import string
from collections.abc import Callable, Iterator
from datetime import date
from importlib import import_module
from random import Random

from backtrail.privacy.canonical import spelling
from backtrail.privacy.detect.dates import LANGUAGES, parse_date
from backtrail.privacy.detect.numbers import EXTENSION, digits
from backtrail.privacy.normalized_text import fold

Chance = Callable[[str], Random]
"""Gives the same draws for the same text, and only to who holds the key."""
Edit = tuple[int, int, str]

WORD = re.compile(r"[^\W_]+")
LAST = 4  # the digits that receipts show
STANDARDS = {
    "card": ("luhn",),
    "iban": ("iban",),
    "pesel": ("pl.pesel", "tr.tckimlik"),  # a tenth of the one kind pass for the other
    "tckn": ("tr.tckimlik",),
    "ssn": ("us.ssn",),
    "tax_id": ("pl.nip", "pl.regon", "tr.vkn", "eu.vat"),
    "national_id": ("fr.nir", "es.nif", "it.codicefiscale", "pl.pesel", "tr.tckimlik"),
}
_BANK_ENDS = 12  # in a long IBAN
_TRIES = 20_000
_PREFIX = re.compile(r"[A-Z]{1,4}(?=[-/_]?\d)")
_DATE_PARTS = re.compile(r"(\d+)(st|nd|rd|th)?|[A-Za-z]{3,}")


def scrambled(word: str, chance: Chance) -> str:
    """Replace digits with digits and letters with letters. A number stays valid in JSON."""
    draw = chance(word.lower())
    while True:
        first = "0" if word[0] == "0" and len(word) > 1 else _other(word[0], draw, "123456789")
        made = first + "".join(_other(character, draw) for character in word[1:])
        if made != word:
            return made


def _other(character: str, draw: Random, digits: str = string.digits) -> str:
    if character.isdigit():
        return draw.choice(digits)
    letter = draw.choice("aeiou" if character.lower() in "aeiou" else "bcdfghklmnprstvz")
    return letter.upper() if character.isupper() else letter


def code_edits(text: str, chance: Chance, *, prefixed: bool = False) -> Iterator[Edit]:
    """Replace a code but keep a prefix such as EMP-, which only says what kind of code it is."""
    prefix = _PREFIX.match(text) if prefixed else None
    for word in WORD.finditer(text, prefix.end() if prefix else 0):
        yield *word.span(), scrambled(word[0], chance)


def amount_edits(whole: str, chance: Chance) -> Iterator[Edit]:
    """Replace the whole part of an amount, keeping its separators."""
    return _over(whole, scrambled(digits(whole), chance))


def phone_edits(text: str, chance: Chance) -> Iterator[Edit]:
    """Replace a phone number but keep its country and area codes, which decide whether it is valid."""
    extension = re.search(f"{EXTENSION}$", text)
    end = extension.start() if extension else len(text)
    number = spelling("phone", text).removeprefix("#")
    if not (number.isdigit() and len(number) > 2 * 3):
        yield from code_edits(text, chance)
        return
    draw = chance(f"phone {number}")
    yield from _over(
        text[:end], draw.choice("2345678") + "".join(draw.choices(string.digits, k=len(number) - 4))
    )
    for number_after in re.compile(r"\d+").finditer(text, end):
        yield *number_after.span(), scrambled(number_after[0], chance)


def number_edits(kind: str, text: str, chance: Chance) -> Iterator[Edit]:
    """Replace a number with one that passes and fails the same checksums."""
    number = spelling(kind, text).removeprefix("#").upper()
    if len(number) < 2 * LAST or not number.isascii() or re.search(r"\*|•|XXXX", text.upper()):
        yield from ((*run.span(), scrambled(run[0], chance)) for run in re.finditer(r"\d+|[^\W\dxX_]+", text))
        return
    draw, passed = chance(f"{kind} {number}"), _passed(kind, number)
    start, end = _kept(kind, number, chance)
    for _ in range(_TRIES):
        middle = (_other(each, draw) for each in number[len(start) : len(number) - len(end)])
        made = start + "".join(middle) + end
        if kind == "iban" and passed:
            made = made[:2] + import_module("stdnum.iban").calc_check_digits(made) + made[4:]
        if made != number and _passed(kind, made) == passed:
            break
    yield from _over(text, made)


def _kept(kind: str, number: str, chance: Chance) -> tuple[str, str]:
    """Return the start and the end that the stand-in keeps."""
    last = scrambled(number[-LAST:], chance)
    if kind == "iban":  # the country and the bank
        return number[: _BANK_ENDS if len(number) >= _BANK_ENDS + 10 else 2 * LAST], last
    if kind == "card" and len(number) >= 3 * LAST:  # the brand
        return number[:LAST], last
    if kind == "pesel" and "pl.pesel" in _passed(kind, number):  # agrees with the stand-in of the birth date
        born = birth_date(import_module("stdnum.pl.pesel").get_birth_date(number), chance)
        return f"{number[:2]}{int(number[2:4]) // 20 * 20 + born.month:02}{born.day:02}", ""
    prefix = _PREFIX.match(number) if kind == "tax_id" else None
    return prefix[0] if prefix else number[0], ""


def _passed(kind: str, number: str) -> list[str]:
    return [each for each in STANDARDS[kind] if import_module(f"stdnum.{each}").is_valid(number)]


def _over(text: str, made: str) -> Iterator[Edit]:
    """Lay new characters over the text's last letters and digits, keeping what is between them."""
    places = [place for place, character in enumerate(text) if character.isalnum()]
    pairs = list(zip(reversed(places), reversed(made), strict=False))
    return ((place, place + 1, new.lower() if text[place].islower() else new) for place, new in pairs[::-1])


def birth_date(day: date, chance: Chance) -> date:
    """Return a day of the same year, so a child stays one. A day past 12 is never read as a month."""
    draw = chance(f"born {day}")
    month = draw.choice([month for month in range(1, 13) if month != day.month])
    return date(day.year, month, draw.choice([13, 14, 15, 16, 17, 18, 19, 20, 24, 25, 26, 27, 28]))


def date_edits(text: str, day: date | None, chance: Chance) -> Iterator[Edit]:
    """Replace a date. `day` settles which part of 04/05 is the month."""
    if not (day and parse_date(fold(text))):
        yield from code_edits(text, chance)
        return
    new, parts = birth_date(day, chance), list(_DATE_PARTS.finditer(fold(text)))
    due = [(day.month, new.month), (day.day, new.day)]
    if day.day == day.month and not (parts[0][1] and len(parts[0][1]) == 4):
        due.reverse()
    for part in parts:
        if not part[1] and (month := _month(part[0], day, new)):
            due = [(day.day, new.day)] if (day.day, new.day) in due else []
            yield *part.span(), month
        elif part[1] and len(part[1]) < 3 and (pair := next((p for p in due if p[0] == int(part[1])), None)):
            due.remove(pair)
            yield *part.span(), f"{pair[1]:02}{'th' if part[2] else ''}"


def _month(word: str, old: date, new: date) -> str | None:
    for months in LANGUAGES:
        if word.lower() in (name := months[old.month - 1], name[:3]):
            return cased_like(word, months[new.month - 1][: None if word.lower() == name else 3])
    return None


def cased_like(model: str, word: str) -> str:
    return word.upper() if model.isupper() else word.lower() if model.islower() else word.capitalize()
