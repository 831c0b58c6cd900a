"""Gives each value one canonical spelling, so that equal values get equal pseudonyms.

The spelling does not include the kind, because a search gives a raw value without saying what kind it is.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from anyascii import anyascii

from backtrail.privacy.detect.dates import parse_date
from backtrail.privacy.detect.inflection import declensions
from backtrail.privacy.detect.lexicon import WordClass, look_up
from backtrail.privacy.detect.match import SECRET, word_set
from backtrail.privacy.detect.numbers import digits, national_number
from backtrail.privacy.detect.weights import NO_NAMES, TITLES
from backtrail.privacy.normalized_text import fold

NUMBERS = word_set("""
    pesel tckn ssn tax_id passport national_id vin plate iban card
""")

_WORDS = re.compile(r"[^\W_]+").findall
_HYPHENATED = re.compile(r"(?<= )[^\W_]++(?>-[^\W_]++)++").findall  # Nowak-Lis is not Nowak
_SCHEME = re.compile(r"^(?i:bearer|basic|token) +")
_PHONE = re.compile(r"(\(?\+?[\d ().-]{6,30}?)(?: ?(?:x|ext\.?|wew\.?) ?\d{1,5})?").fullmatch
_CODE = re.compile(r"(?=.*\d)[A-Za-z0-9 ./-]{5,50}").fullmatch
# Two users may differ only in the order of their words, in a separator, or in the case of a short code.
_EXACT_USER = re.compile(
    r"[^\W\d_]++(?>[._-][^\W\d_]++)++|(?P<code>(?=.*\d)(?=.*[a-z])(?=.+[A-Z])[A-Za-z0-9]{4,10})"
).fullmatch
_LONGEST_NATIONAL = 10


def words_of(text: str) -> list[str]:
    """Split a text into words without case or accents. Caseless scripts stay: many words sound alike."""
    return _WORDS((text if text.isascii() else "".join(map(_simplified, text))).lower())


@lru_cache(maxsize=4096)
def _simplified(character: str) -> str:
    caseless = character.isalpha() and character.lower() == character.upper()
    return character if caseless else anyascii(character)


def spelling(kind: str, text: str) -> str:
    if kind == SECRET:
        return _SCHEME.sub("", text)
    text = text.removesuffix(".0") if text[:-2].isdigit() else text  # a data frame made it a float
    if kind == "email" and "@" in text:
        return anyascii(text).lower()
    if kind == "phone" and (phone := _PHONE(fold(text))):
        return "#" + _national(phone[1])
    if kind == "birth_date" and (day := parse_date(fold(text))):
        return day.isoformat()
    if kind == "user" and (exact := _EXACT_USER(text)):
        return "@" + (text if exact["code"] else text.lower())
    words = words_of(text)
    if kind in NUMBERS:
        number = "".join(words)
        return "#pl" + number if kind == "iban" and len(number) == 26 and number.isdigit() else "#" + number
    if all(map(str.isalpha, words)):  # a name reads the same from either end
        words = sorted([word for word in words if word not in TITLES] or words)
    return " ".join(words) or text


def _national(phone: str) -> str:
    number = digits(phone)
    abroad = "+" in phone or number.startswith("00") or (len(number) > _LONGEST_NATIONAL and number[0] != "0")
    return ((abroad and national_number(phone)) or number).lstrip("0")


def parts_of_name(text: str) -> Iterator[str]:
    """Yield the other spellings that a name is indexed under: each word, and the name without its middle."""
    written = words_of(text)
    words = [word for word in written if len(word) > 1 and word not in NO_NAMES]
    if len(words) <= 6:
        yield from words
        if len(written) > 2:
            halves = {word for joined in _HYPHENATED(text) for word in words_of(joined)}
            pairs = ((words[0], word) for word in words[1:][-2:] if word not in halves)
            yield from (" ".join(sorted(pair)) for pair in pairs)


def spellings_to_search(raw: str) -> Iterator[str]:
    """Yield every spelling under which a typed value may have been hashed, whatever its kind."""
    plain = fold(raw)
    yield from (spelling(kind, raw) for kind in ("private", "user", SECRET, "email", "phone", "birth_date"))
    if _CODE(plain):
        yield from (spelling(kind, raw) for kind in ("iban", "card"))
    words = [word for word in words_of(raw) if word not in TITLES]
    if 0 < len(words) <= 4 and all(map(str.isalpha, words)):
        yield from (" ".join(sorted(name)) for name in _declined(words))
        if " " in raw:  # a full name, which a file's name may write as one word
            yield from ("".join(words), "".join(words[::-1]))


def _declined(words: list[str]) -> Iterator[list[str]]:
    """Yield the Polish cases of a name, except those that spell another name (Anna and Anne Smith)."""
    for case in zip(*map(declensions, words), strict=True):
        changed = [form for form, word in zip(case, words, strict=True) if form != word]
        if len(changed) > 1 or not any(map(_is_another_name, changed)):
            yield list(case)
        # A woman's surname changes only if it ends in -a.
        woman = [form if word.endswith("a") else word for form, word in zip(case, words, strict=True)]
        if not any(_is_another_name(form) for form in woman if form not in words):
            yield woman


def _is_another_name(form: str) -> bool:
    return WordClass.DECLINED not in look_up(form) and bool(
        look_up(form) & (WordClass.GIVEN | WordClass.SURNAME)
    )
