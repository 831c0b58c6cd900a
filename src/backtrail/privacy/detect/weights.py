"""Weighs how likely a capitalised word is part of a name. Two neighbours that add up to 6 make a name."""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from backtrail.privacy.detect.lexicon import SUPPLEMENTARY, WordClass, look_up
from backtrail.privacy.detect.match import word_set

PARTICLES = word_set("""
    van von der den de del della da di dos du la le bin ibn al el ter
""")
TITLES = word_set("""
    mr mrs ms miss mx dr prof sir madam pan pani pana panu panem panie panstwo mgr inz mec sayin bay
    bayan bey hanim herr frau mme sra
""")
NO_NAMES = TITLES | PARTICLES
_NEVER = TITLES | word_set("""
    i a an the and or of to in on at is it if as my we you your he she they this that for from with
    please thank thanks hi hello hey dear yes no not ok sorry team support customer user agent assistant
    there all everyone again world sp sa co corp plc ag nv spa inc ltd
    corporation incorporated industries holdings foundation islands
    llc gmbh pesel nip regon iban tel ul nr jest sie czy ale dane data dzien witam prosze polska
    polski polskie polskiej merhaba ve bir bu mein passwort kennwort
""")
# Everyday words of software that no dictionary lists, and that "say", "tell" and "write" things.
_SOFTWARE = word_set("""
    config configs conf env readme changelog stderr stdout stdin traceback stacktrace syslog logfile
    dockerfile makefile lockfile webhook repo linter backend frontend middleware runbook endpoint timestamp
    metadata auth json yaml toml nginx kubectl mypy pytest eslint npm sudo systemd crontab async
""")
# Words for "saint", "town", "upper" and the like, with which no person's name starts.
ONLY_IN_PLACES = word_set("""
    sao puerto punta cite vila sidi oued ouled agios agia pano quinta casal rancho cerro colonia playa
    sankt sint dolni horni stare nowe nueva nuevo ciudad
""")
STARTS_A_PLACE = ONLY_IN_PLACES | word_set(
    "san santa santo los las new fort port saint st lake mount rio hong sri"
)
SURNAME_ENDING = re.compile(
    r"(?:[scz]k(?:i|a|iego|iej|iemu|im)|(?:wicz|czyk|czuk|iak|iuk)(?:a|owi|i?em)?|oglu|enko|[oe]va|escu)$"
)
# These also end English words and towns, so they count only for a word that no list knows.
FOREIGN_SURNAME_ENDING = re.compile(
    r".{3}(?:sson|ssen|dottir|[oe]v|[vnclr]ic|ez|berg|strom|[qk]vist|mann|akis|poulos|yan|shvili|dze|nen|sen|"
    r"mura|sawa|moto|yama|kawa|shima|hiko|guchi)$"
)
_CAMEL_CASE = re.compile(r"(?!Ma?c|D[aeiu][A-Z]|L[ae][A-Z]|Van|Fitz)[A-Z]*[a-z]{3,}[A-Z]").match
LISTED = WordClass.GIVEN | WordClass.SURNAME
COMMON = WordClass.COMMON_GIVEN | WordClass.COMMON_SURNAME
SURELY_GIVEN = 5
_POLISH = WordClass.POLISH | WordClass.POLISH_STEM
_ORDINARY = WordClass.ENGLISH | _POLISH
_IN_ENGLISH = {
    WordClass.GIVEN_IN_ENGLISH: WordClass.GIVEN,
    WordClass.COMMON_GIVEN_IN_ENGLISH: WordClass.COMMON_GIVEN,
    WordClass.SURNAME_IN_ENGLISH: WordClass.SURNAME,
}


class Word(NamedTuple):
    first: int  # weight as the first word of a name
    later: int  # and as a later one
    flags: WordClass
    ordinary: bool  # it is also an English or a Polish word
    thing: bool = False  # it is also a town, a brand or a language


@lru_cache(maxsize=16384)
def weigh(word: str, in_english: bool = False) -> Word:
    """Weigh a word. In an English text, that it is also a Polish word says nothing against it."""
    lower = word.lower().rpartition("'")[2]
    if "-" in lower:
        parts = [weigh(part, in_english) for part in word.split("-")]
        shared = parts[0].flags & parts[-1].flags
        return Word(
            min(part.first for part in parts[:2]),
            max(part.later for part in parts),
            shared,
            bool(shared & _ORDINARY),
            parts[0].thing and parts[-1].thing,
        )
    if lower in _NEVER or lower in _SOFTWARE or _CAMEL_CASE(word):
        return Word(0, 0, WordClass.ENGLISH, True)
    listed = look_up(lower)
    flags = _in_language(listed, in_english)
    first, later = _as_first(flags), _as_later(flags)
    if SURNAME_ENDING.search(lower) and WordClass.ENGLISH not in flags:
        later = max(later, 3)
    if word.isupper() and (len(word) <= 3 or not flags & LISTED):  # likelier an acronym
        first, later = (first if WordClass.COMMON_GIVEN in flags and len(word) > 2 else 0), min(later, 2)
    first = 0 if lower in STARTS_A_PLACE else first
    return Word(first, later, flags, bool(flags & _ORDINARY), WordClass.THING in listed)


@cache
def _in_language(flags: WordClass, in_english: bool) -> WordClass:
    if not in_english:
        return flags & ~SUPPLEMENTARY
    for in_registers, meaning in _IN_ENGLISH.items():
        if in_registers in flags:
            flags |= meaning
    return flags & ~(SUPPLEMENTARY | _POLISH)


@cache
def _as_first(flags: WordClass) -> int:
    doubtful = flags & (WordClass.ENGLISH | WordClass.PLACE)
    if WordClass.COMMON_GIVEN in flags:
        return (
            3
            if doubtful or flags & (WordClass.POLISH | WordClass.DECLINED) == WordClass.POLISH
            else SURELY_GIVEN
        )
    if WordClass.GIVEN in flags:
        return 2 if doubtful else 3 if WordClass.POLISH in flags else 4
    if WordClass.COMMON_SURNAME in flags:
        return 2 if doubtful else 3
    if doubtful or flags & ~WordClass.POLISH == WordClass.PROPER:
        return 0
    return 2 if flags & (WordClass.POLISH | WordClass.POLISH_STEM) else 3


@cache
def _as_later(flags: WordClass) -> int:
    doubtful = flags & (WordClass.ENGLISH | WordClass.PLACE)
    if flags & COMMON:
        return 3 if doubtful else 4
    if flags & LISTED:
        return 2 if doubtful else 3 if WordClass.POLISH in flags else 4
    return 1 if doubtful else 2 if flags else 3
