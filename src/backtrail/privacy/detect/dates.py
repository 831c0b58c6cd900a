"""Parses and spells birth dates in the formats that people use."""

import re
from datetime import date

from backtrail.months import MONTHS
from backtrail.privacy.normalized_text import fold

_FOLDED = {language: list(map(fold, names)) for language, names in MONTHS.items()}
LANGUAGES = [_FOLDED[language] for language in ("en", "pl", "tr")]  # those whose dates are parsed
_NUMERIC = "%Y-%m-%d %Y/%m/%d %d.%m.%Y %d/%m/%Y %m/%d/%Y %d-%m-%Y %m-%d-%Y %d.%m.%y %d/%m/%y %m/%d/%y"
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
    month = {language: names[day.month - 1] for language, names in _FOLDED.items()}
    english, short = month["en"], month["en"][:3]
    ordinal = {1: "st", 2: "nd", 3: "rd"}.get(day.day % 10 if day.day // 10 != 1 else 0, "th")
    days = {str(day.day), f"{day.day:02}", f"{day.day}{ordinal}"}
    before_the_year = [
        *(f"{day.day}{ordinal} of {english}{comma} " for comma in ("", ",")),
        *(f"{name} {number}, " for name in {english, short, f"{short}."} for number in days),
        *(f"{number} {name} " for name in {english, short} for number in days),
        *(f"{day.day} {month[language]} " for language in ("pl", "tr", "fr")),
        f"{day.day}. {month['de']} ",
        f"{day.day} de {month['es']} de ",
        f"{day.day:02}-{short}-",
        *(f"{day.day}{mark}{day.month}{mark}" for mark in "/.-"),
        *(f"{day.month}{mark}{day.day}{mark}" for mark in "/-"),
    ]
    short_years = (f"{day.month}/{day.day}/{day:%y}", f"{day.day}/{day.month}/{day:%y}")
    numeric = [*day.strftime(_NUMERIC).split(), *short_years]
    return numeric + [f"{start}{day.year}" for start in before_the_year]
