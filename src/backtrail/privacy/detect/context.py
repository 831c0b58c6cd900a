"""Tells whether the record around a value is about a person or a thing."""

from backtrail.privacy.detect.match import Pattern

PEOPLE = (
    "customer|client|passenger|patient|recipient|sender|owner|holder|cardholder|guest|employee|beneficiary|"
    "payee|payer|person|applicant|buyer|traveler|traveller|tenant|student|spouse|contact|"
    "klient*|pasazer*|pacjent*|pracownik*|odbiorc*|nadawc*|wlasciciel*|wnioskodawc*|osob*|"
    "musteri*|yolcu*|alici*|gonderen|hasta|kisi*"
)
_PERSON = rf"(?i:{PEOPLE.replace('*', '')}|user|member|profile|people)"
_THING = r"(?i:produ[ck]t|item|towar|urun|tool|function|model|brand|hotel|company|agent)"
_SIGN = r"""\\*["']? ?[:=]"""
_HOLDS = r"""\w{0,20}(?:\(|\\*["']?: ?\[?\{)"""
_OF_PERSON = Pattern(
    rf"(?i:mail|phone|telefon|birth|\bdob\b|pesel|surname|nazwisko|\bage\b|gender|{_PERSON}_?id)\w{{0,20}}{_SIGN}"
    rf"|{_PERSON}{_HOLDS}"
)
_OF_THING = Pattern(rf"\b(?i:sku|cena|fiyat|price|arguments|args|parameters){_SIGN}|{_THING}{_HOLDS}")
_KEY_OF_A_NAME = Pattern(rf"""(?:({_THING})(?i:_?name)?|\b(?:name|nazwa|title)){_SIGN} ?\\*["'][\w .-]*$""")
_REACH = 160
_PARENT_KEY = 24


def is_about_person(plain: str, at: int) -> bool:
    return bool(_OF_PERSON.regex.search(_record_around(plain, at)))


def names_a_thing(plain: str, at: int) -> bool:
    """Return whether the text at `at` is in the name of a product or a tool."""
    key = _KEY_OF_A_NAME.regex.search(plain, max(at - 60, 0), at)
    return bool(key and (key[1] or _OF_THING.regex.search(_record_around(plain, at))))


def _record_around(plain: str, at: int) -> str:
    """Return the fields beside a value, and the key of the object that holds them."""
    before = plain[max(at - _REACH, 0) : at].rpartition("}")[2]
    after = plain[at : at + _REACH].partition("}")[0].partition("{")[0]
    return before[max(before.rfind("{") - _PARENT_KEY, 0) :] + after
