"""Spells the codes, amounts and dates of a confidential text as an answer may repeat them."""

import re

from backtrail.months import MONTHS
from backtrail.privacy.detect.numbers import digits

_AMOUNTS = re.compile(
    r"(?<![\w.,])(?=\d)(\d{1,3}(?:([,. '])\d{3})(?>\2\d{3})*+|\d++)(?:[.,](\d\d?))?(?![.,]?\d)", re.ASCII
).findall
_JOINED_CODES = re.compile(r"(?<![\w/-])[A-Za-z0-9]++(?>[/_-][A-Za-z0-9]++)++", re.ASCII).findall
_IS_A_CODE = re.compile(r"(?!\d\d?[/-]\w++[/-]|(?:19|20)\d\d[/-]\d\d)(?=.{7}).*\d{3}").match  # and no date
_A_DAY = re.compile(r'"(\d{4})-(0[1-9]|1[0-2])-(\d\d)"').fullmatch
is_a_year = re.compile(r"(?:19|20)\d\d").fullmatch
_FEWEST_DIGITS, _MOST_DIGITS = 5, 35  # of an amount. One that is a whole field may have a digit less


def figure_spellings(plain: str) -> set[str]:
    """Return the spellings of a normalised snapshot's figures that take several words, as 2,750,000 does."""
    spellings = set(filter(_IS_A_CODE, _JOINED_CODES(plain)))
    for grouped, _, cents in _AMOUNTS(plain):
        whole = digits(grouped)
        is_field = len(whole) == _FEWEST_DIGITS - 1 and plain.strip('"') == grouped and not is_a_year(whole)
        ends = [""] if is_field or len(whole) >= _FEWEST_DIGITS else []
        if cents and len(whole + cents) >= _FEWEST_DIGITS:
            ends += [f".{cents}", f".{cents:0<2}"]
        if len(whole) <= _MOST_DIGITS:
            spellings.update(amount + end for amount in (whole, f"{int(whole):,}") for end in ends)
    if day := _A_DAY(plain):
        month = MONTHS["en"][int(day[2]) - 1]
        spellings |= {f"{month} {int(day[3])} {day[1]}", f"{int(day[3])} {month} {day[1]}"}
    return spellings
