"""Parses and spells birth dates in the formats that people use."""

import re
from datetime import date

_ENGLISH = "january february march april may june july august september october november december"
_POLISH = "stycznia lutego marca kwietnia maja czerwca lipca sierpnia wrzesnia pazdziernika listopada grudnia"
_TURKISH = "ocak subat mart nisan mayis haziran temmuz agustos eylul ekim kasim aralik"
LANGUAGES = [months.split() for months in (_ENGLISH, _POLISH, _TURKISH)]
_MONTHS = {name[:3]: number for months in LANGUAGES for number, name in enumerate(months, 1)}
_MONTH = f"(?i:{'|'.join(_MONTHS)})[A-Za-z]{{0,9}}\\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"

DATE = (
    r"(?:\d{4}[-./]\d\d?[-./]\d\d?|\d\d?[-./]\d\d?[-./]\d\d(?:\d\d)?"
    rf"|{_DAY}[ -](?:of )?{_MONTH},?[ -]\d{{4}}|{_MONTH} {_DAY},? \d{{4}})(?!\d)"
)


def parse_date(text: str) -> date | None:
    """Parse a folded text, reading the day before the month unless that is impossible."""
    numbers = [int(number) for number in re.findall(r"\d{1,4}", text[:40])]
    words = re.findall(r"(?<![a-z0-9])[a-z]{3}", text[:40].lower())
    month = next((_MONTHS[word] for word in words if word in _MONTHS), None)
    if month and len(numbers) == 2:
        numbers = [max(numbers), month, min(numbers)]
    if len(numbers) < 3:
        return None
    year, month, day = numbers[:3] if numbers[0] > 31 else numbers[2::-1]
    try:
        return date(year, month, day) if month <= 12 else date(year, day, month)
    except ValueError:
        return None


def spellings(day: date) -> list[str]:
    """Return the usual spellings of a date, in lower case."""
    english = LANGUAGES[0][day.month - 1]
    ordinal = {1: "st", 2: "nd", 3: "rd"}.get(day.day % 10 if day.day // 10 != 1 else 0, "th")
    numeric = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"]
    days = {str(day.day), f"{day.day:02}", f"{day.day}{ordinal}"}
    return [
        *map(day.strftime, numeric),
        f"{day.month}/{day.day}/{day.year}",
        f"{day.day}{ordinal} of {english} {day.year}",
        *(f"{month} {number}, {day.year}" for month in {english, english[:3]} for number in days),
        *(f"{number} {english} {day.year}" for number in days),
        *(f"{day.day} {months[day.month - 1]} {day.year}" for months in LANGUAGES[1:]),
    ]
