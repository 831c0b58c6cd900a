"""Finds the ids, dates and numbers in prose, as people write them."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Literal

from msgspec import Struct

from backtrail.months import MONTHS

Day = tuple[int | None, int | None, int]  # a year and a month, where the text gives them, and a day

_MONTHS = {
    name: number
    for names in (*MONTHS.values(), [name[:3] for name in MONTHS["en"]])
    for number, name in enumerate(names, 1)
} | {"sept": 9}
# Latin, Greek and Cyrillic. Chinese, Japanese and Thai put no space between a number and the next word.
ID_CHARS = r"0-9A-Za-z_\u00c0-\u00d6\u00d8-\u052f"
# It starts at a digit, which the engine finds fast. What stands to the left is looked at afterwards.
_TOKEN = (
    r"[0-9](?:[0-9]{0,2}(?:[ \u00a0\u202f][0-9]{3})+(?![0-9]))?"
    rf"[{ID_CHARS}]*+(?>[.,:/-][{ID_CHARS}]++)*+"
)
_END_OF_TOKEN = rf"(?![.,:/-]?[{ID_CHARS}])"
_POINT = re.compile(r"[0-9]+(?:\.[0-9]+)?|[0-9]{1,3}(?:[, \u00a0\u202f][0-9]{3})+(?:\.[0-9]+)?")
_COMMA = re.compile(r"[0-9]+,[0-9]{1,2}|[0-9]{1,3}(?:[. \u00a0\u202f][0-9]{3})+(?:,[0-9]+)?")
is_plain_number = re.compile(r"[0-9]+(?:\.[0-9]{1,2})?").fullmatch
_NO_GROUPS = str.maketrans("", "", ", \u00a0\u202f")
_SWAPPED = str.maketrans(".,", ",.")
ISO_DAY = re.compile(r"([0-9]{4})-([01][0-9])-([0-3][0-9])(?![0-9])")
_NUMERIC_DAY = re.compile(r"([0-9]{1,2})[./-]([0-9]{1,2})[./-]([0-9]{4})")
_YEAR_FIRST = re.compile(r"([0-9]{4})[./-](1[0-2]|0?[1-9])[./-]([0-3]?[0-9])")
_EAST_ASIAN_DAY = re.compile(r"(?:([0-9]{4}) ?[年년] ?)?([0-9]{1,2}) ?[月월] ?([0-9]{1,2}) ?[日号일]")
_HYPHENATED_DAY = re.compile(r"([0-9]{1,2})[/-]([A-Za-z]{3,9})[/-]([0-9]{4})")
_DAY_OF_MONTH = re.compile(r"([0-9]{1,2})(st|nd|rd|th)?")
_LIKE_A_DATE = rf"[0-9]++[./-]\w++[./-]|(?:[0-9]{{4}}|[0-9]{{1,2}}(?:[a-z]{{2}})?){_END_OF_TOKEN}"
_MAY_BE_A_DATE = re.compile(_LIKE_A_DATE).match
_MONTH_BEFORE = re.compile(r"([^\W\d_]{3,12})(?:(?<!\w{5})\.)?(?:\s|\sthe\s)?$")
_MONTH_AFTER = re.compile(r"\.?\s(?:of |de )?(?!may (?:be|have|not)\b)([^\W\d_]+)")
_YEAR_AFTER = re.compile(r"\.?,?\s(?:de )?((?:1[0-9]|20)[0-9]{2})(?![0-9])")
_RANGE = re.compile(
    r"(?<![0-9/.:-])([0-9]{1,2})(?:st|nd|rd|th)?(?: ?[–—-] ?| (?:to|and|or) )([0-9]{1,2})(?![0-9/:-])"
)
_IN_A_SUM = re.compile(r" [+×=] ")
_ESCAPE = re.compile(r"\\[nrt]")
_MOST_MENTIONS = 200
_CURRENCY = r" ?(?:[$€£₺]|(?:zł|PLN|USD|EUR|GBP|TL|TRY|dollars?|euros?)\b)"
_CURRENCY_AFTER = re.compile(_CURRENCY)
_LIKE_AN_AMOUNT = rf"(?<=[$€£₺])|[0-9]++(?:[ \u00a0\u202f][0-9]{{3}})*(?:[.,][0-9]|{_CURRENCY})"
_MEASURE = re.compile(r"[0-9.,:/x-]+(?:-?[^\W\d]{1,3}|-[a-z-]+)?")  # 10:30, 128GB, 24-hour
_LONGEST, _LONGEST_NUMBER = 80, 25


class Figure(Struct, frozen=True, gc=False):
    kind: Literal["id", "date", "amount", "number"]  # an amount has a currency or decimals
    text: str
    start: int
    end: int
    numbers: tuple[float, ...] = ()  # each way to read it: 1.250 has two
    days: tuple[Day, ...] = ()


def figures_in(text: str) -> Iterator[Figure]:
    return _figures_like("", text)


def days_in(text: str, most: int | None = None) -> set[Day]:
    """Return the first `most` dates of a text."""
    dates = (figure.days for figure in _figures_like(_LIKE_A_DATE, text) if figure.days)
    return set().union(*islice(dates, most))


def amounts_in(text: str) -> Iterator[float]:
    return (figure.numbers[0] for figure in _figures_like(_LIKE_AN_AMOUNT, text) if figure.kind == "amount")


@cache
def _tokens_like(start: str) -> re.Pattern[str]:
    """Return a pattern for the next token that starts so. It skips the others without a call into Python."""
    return re.compile(rf"(?>[^0-9]++|(?!{start}){_TOKEN})*+({_TOKEN})")


def _figures_like(start_of_token: str, text: str) -> Iterator[Figure]:
    next_token, done, end = _tokens_like(start_of_token).match, 0, 0
    while token := next_token(text, end):
        start, end = token.span(1)
        if start < done or end - start > _LONGEST:
            continue
        while start > done and text[start - 1] != " " and end - start < _LONGEST and _continues(text, start):
            start -= 1
        if figure := _figure(text, start, end):
            done = figure.end
            yield figure


def _continues(text: str, start: int) -> bool:
    before = text[start - 1]
    letter = text[start - 2] if before in "_-" and start > 1 else before
    return letter.isalpha() and is_id_char(letter)


def is_id_char(char: str) -> bool:
    return char.isalnum() and char < "\u0530"


def readings(token: str) -> tuple[float, ...]:
    if is_plain_number(token):
        return (float(token),)
    found: tuple[float, ...] = ()
    if _POINT.fullmatch(token):
        found = (float(token.translate(_NO_GROUPS)),)
    if _COMMA.fullmatch(token):
        found += (float(token.translate(_SWAPPED).translate(_NO_GROUPS)),)
    return found


def _figure(text: str, start: int, end: int) -> Figure | None:
    token = text[start:end]
    if _MAY_BE_A_DATE(token) and (date := _date(text, token, start, end)):
        return date
    if not (len(token) <= _LONGEST_NUMBER and (numbers := readings(token))):
        is_id = len(token) >= 4 and not _MEASURE.fullmatch(token)
        return Figure("id", token, start, end) if is_id else None
    if numbers[0] % 1 or (start and text[start - 1] in "$€£₺") or _CURRENCY_AFTER.match(text, end):
        return Figure("amount", token, start, end, numbers)
    if len(token) >= 6 and token.isdigit() and not _IN_A_SUM.search(text, max(start - 3, 0), end + 3):
        return Figure("id", token, start, end)
    is_bullet = text[end : end + 1] in (".", ")") and not text[max(start - 6, 0) : start].rpartition("\n")[
        2
    ].strip(" *#")
    return None if is_bullet else Figure("number", token, start, end, numbers)


def _date(text: str, token: str, start: int, end: int) -> Figure | None:
    if len(token) <= 4:
        if not text.isascii() and (found := _EAST_ASIAN_DAY.match(text, start)):
            day = (int(found[1]) if found[1] else None, int(found[2]), int(found[3]))
            return Figure("date", found[0], start, found.end(), days=(day,))
        return _spoken_date(text, token, start, end)
    if iso := ISO_DAY.match(token) or _YEAR_FIRST.fullmatch(token):
        return Figure("date", iso[0], start, end, days=((int(iso[1]), int(iso[2]), int(iso[3])),))
    if numeric := _NUMERIC_DAY.fullmatch(token):
        first, second, year = map(int, numeric.groups())
        return Figure("date", token, start, end, days=((year, second, first), (year, first, second)))
    if (named := _HYPHENATED_DAY.fullmatch(token)) and (month := _MONTHS.get(named[2].lower())):
        return Figure("date", token, start, end, days=((int(named[3]), month, int(named[1])),))
    return None


def _spoken_date(text: str, token: str, start: int, end: int) -> Figure | None:
    day = _DAY_OF_MONTH.fullmatch(token)
    if not day or not 1 <= int(day[1]) <= 31:
        return None
    month = None
    before = _MONTH_BEFORE.search(text, max(start - 16, 0), start)
    if before and before[1] != "may" and (month := _MONTHS.get(before[1].lower())):
        start = before.start()
    elif (after := _MONTH_AFTER.match(text, end)) and (month := _MONTHS.get(after[1].lower())):
        end = after.end()
    elif not day[2]:
        return None
    year = _YEAR_AFTER.match(text, end)
    end = year.end() if year else end
    return Figure(
        "date", text[start:end], start, end, days=((int(year[1]) if year else None, month, int(day[1])),)
    )


def days_numbered(text: str, number: int) -> set[Day]:
    """Return the dates with this day of the month in a text of any length. Both ends of 5–7 May count."""
    days: set[Day] = set()
    mentions = re.finditer(rf"{number}(?![0-9])(?<![1-9]{number})(?<![0-9]0{number})", text)
    for found in islice(mentions, _MOST_MENTIONS):
        near = _ESCAPE.sub(" ", text[max(found.start() - 24, 0) : found.end() + 32])
        ends = [_RANGE.sub(end, near) for end in (r"\1", r"\2")] if _RANGE.search(near) else []
        for wording in (near, *ends):
            days.update(day for day in days_in(wording) if day[2] == number)
    return days


def same_day(one: Day, other: Day) -> bool:
    return all(mine is None or its is None or mine == its for mine, its in zip(one, other, strict=True))
