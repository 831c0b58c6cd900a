"""People's names in running text: capitalised words weighed by the lexicon, and words after a cue."""

import re
import string
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

from backtrail.privacy.detect.context import names_a_thing
from backtrail.privacy.detect.finding import Detector, Finding, Pattern, split, word_set
from backtrail.privacy.detect.lexicon import Is, look_up
from backtrail.privacy.view import View, quoted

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
    there all everyone again world sp sa inc ltd llc gmbh pesel nip regon iban tel ul nr jest sie czy
    ale dane data dzien witam prosze polska
    polski polskie polskiej merhaba ve bir bu
""")
_STARTS_A_PLACE = word_set("""
    san santa sao los las new fort port saint st lake mount rio hong sri
""")
_SURNAME_ENDING = re.compile(
    r"(?:[scz]k(?:i|a|iego|iej|iemu|im)|(?:wicz|czyk|czuk|iak|iuk)(?:a|owi|i?em)?|oglu|enko|[oe]va|escu)$"
)
_CAMEL_CASE = re.compile(r"(?!Ma?c|D[aeiu][A-Z]|L[ae][A-Z]|Van|Fitz)[A-Z]*[a-z]{3,}[A-Z]").match
_WORD = r"[A-Z](?:'[A-Z])?[A-Za-z]{1,24}+(?:-[A-Z][A-Za-z]{1,24}+){0,2}(?![\w@\x01])"
_PARTICLE = rf"(?=[a-z]{{2,5}}+[ -][A-Zdl])(?:{'|'.join(sorted(PARTICLES))})[ -]"
_JOIN = rf" (?:[A-Z]\. ?|[A-Z] |{_PARTICLE}){{0,2}}"
RUN = rf"{_WORD}(?:{_JOIN}{_WORD}){{0,7}}"
# The same where every capital is A: `re` finds a literal five times as fast. A lone acronym is no match.
_RUNS = re.compile(
    rf"A(?<![\w@\x01].)(?:\. ?(?:A\. ?)?A(?=[a-z]))?(?=[a-z']|A++[ -]A){RUN.removeprefix('[A-Z]')}".encode()
).finditer
_CAPITALS_ALIKE = bytes.maketrans(string.ascii_uppercase.encode(), b"A" * 26)
_WORDS = re.compile(_WORD, re.ASCII)
_INITIALS_BEFORE = re.compile(r"(?<![\w.])(?:[A-Z]\. ?){1,2}$").search
_MID_SENTENCE = re.compile(r"(?<=[a-z] )|(?<=[a-z], )\w+(?![\w ])").match
_IN_CODE_OR_DATE = re.compile(r"(?<=[/+.])\w|\w+[/+(=]|\w+\.[A-Za-z]|Jan\.? \d|(?<=\d.)Jan\b").match
_NOT_IN_A_NAME = re.compile(r"[\d_/:@]|[a-z]\.[a-z]").search
_TITLED = re.compile(rf"(?i:{'|'.join(sorted(TITLES))})\.? |[A-Z]\. ").match
_COMMON = Is.COMMON_GIVEN | Is.COMMON_SURNAME
_LISTED = Is.GIVEN | Is.SURNAME
_NAME = 6  # what two neighbouring words must weigh together
_SURELY_GIVEN = 5
_MOST_WORDS = 4


class Word(NamedTuple):
    first: int  # weight as the first word of a name
    later: int  # and as a later one
    flags: Is

    @property
    def ordinary(self) -> bool:
        return bool(self.flags & (Is.ENGLISH | Is.POLISH | Is.POLISH_STEM))


class Name(NamedTuple):
    start: int
    end: int
    first: Word
    alone: bool  # one word, so its surroundings have a say


@lru_cache(maxsize=16384)
def weigh(word: str) -> Word:
    lower = word.lower().rpartition("'")[2]
    if "-" in lower:
        parts = [weigh(part) for part in word.split("-")]
        return Word(
            min(part.first for part in parts[:2]),
            max(part.later for part in parts),
            parts[0].flags & parts[-1].flags,
        )
    if lower in _NEVER or _CAMEL_CASE(word):
        return Word(0, 0, Is.ENGLISH)
    flags = look_up(lower)
    first, later = _as_first(flags), _as_later(flags)
    if _SURNAME_ENDING.search(lower) and Is.ENGLISH not in flags:
        later = max(later, 3)
    if word.isupper() and (len(word) <= 3 or not flags & _LISTED):  # likelier an acronym
        first, later = (first if Is.COMMON_GIVEN in flags and len(word) > 2 else 0), min(later, 2)
    return Word(0 if lower in _STARTS_A_PLACE else first, later, flags)


@cache
def _as_first(flags: Is) -> int:
    doubtful = flags & (Is.ENGLISH | Is.PLACE)
    if Is.COMMON_GIVEN in flags:
        return 3 if doubtful else _SURELY_GIVEN
    if Is.GIVEN in flags:
        return 2 if doubtful else 3 if Is.POLISH in flags else 4
    if Is.COMMON_SURNAME in flags:
        return 2 if doubtful else 3
    if doubtful or flags & ~Is.POLISH == Is.PROPER:
        return 0
    return 2 if flags & (Is.POLISH | Is.POLISH_STEM) else 3


@cache
def _as_later(flags: Is) -> int:
    doubtful = flags & (Is.ENGLISH | Is.PLACE)
    if flags & _COMMON:
        return 3 if doubtful else 4
    if flags & _LISTED:
        return 2 if doubtful else 3 if Is.POLISH in flags else 4
    return 1 if doubtful else 2 if flags else 3


@lru_cache(maxsize=8192)
def names_in(run: str) -> tuple[Name, ...]:
    """The names in a run of capitalised words."""
    found = list(_WORDS.finditer(run))
    words = [weigh(word[0]) for word in found]
    names = []
    at = 0
    while at < len(words):
        count = _length_of_name(words[at:])
        start = found[at].start()
        initials = _INITIALS_BEFORE(run, 0, start)
        if at and found[at - 1][0].lower() in _STARTS_A_PLACE:
            count = 0
        elif count or (initials and words[at].later >= 3):
            end = found[at + max(count, 1) - 1].end()
            names.append(Name(initials.start() if initials else start, end, words[at], alone=False))
        elif _stands_alone(found[at][0], words[at], len(words) == 1):
            names.append(Name(start, found[at].end(), words[at], alone=True))
        at += count or 1
    return tuple(names)


def _is_pair(words: list[Word]) -> bool:
    return len(words) > 1 and words[0].first + words[1].later >= _NAME and words[1].later > 0


def _length_of_name(words: list[Word]) -> int:
    if not _is_pair(words):
        return 0
    if _is_pair(words[1:]) and words[1].first > words[0].first and words[0].ordinary:
        return 0  # in "Klient Jan Nowak" the name starts later
    count = 2
    while count < min(len(words), _MOST_WORDS):
        after_given = Is.COMMON_GIVEN in words[count - 1].flags
        next_person = not after_given and Is.COMMON_GIVEN in words[count].flags and _is_pair(words[count:])
        if next_person or words[count].later < (2 if after_given else 3):
            break
        count += 1
    return count


def _stands_alone(text: str, word: Word, only_word: bool) -> bool:
    if text.isupper() or len(text) < 3 or Is.PLACE in word.flags or not word.later:
        return False
    if Is.COMMON_GIVEN in word.flags:
        return only_word or not word.ordinary
    if word.ordinary:
        return only_word and Is.COMMON_SURNAME in word.flags and Is.ENGLISH not in word.flags
    listed = word.flags & _LISTED and Is.PROPER not in word.flags and len(text) > 3
    return Is.COMMON_SURNAME in word.flags or bool(only_word and (listed or _SURNAME_ENDING.search(text)))


def _runs(plain: str) -> Iterator[re.Match[bytes]]:
    return _RUNS(plain.encode("latin-1").translate(_CAPITALS_ALIKE))


def capitalised_names(view: View) -> list[Finding]:
    plain = view.plain
    return [
        Finding(run.start() + name.start, run.start() + name.end, "name")
        for run in _runs(plain)
        for name in names_in(plain[run.start() : run.end()])
        if _is_used_as_name(plain, run.start() + name.start, name)
    ]


def _is_used_as_name(plain: str, start: int, name: Name) -> bool:
    if name.alone:
        common = name.first.flags & _COMMON and not name.first.ordinary
        if _IN_CODE_OR_DATE(plain, start) or not (common or _MID_SENTENCE(plain, start)):
            return False
    return (name.first.first == _SURELY_GIVEN and not name.alone) or not names_a_thing(plain, start)


def is_person(text: str, *, expected: bool) -> bool:
    """Whether a whole value is a name. `expected` says that its context is about a person."""
    if len(text) > 100 or _NOT_IN_A_NAME(text):
        return False
    if not text.isascii():  # a script without capitals: the lexicon cannot tell
        return expected or len(text) <= 4 or " " in text
    words = [word for word in re.findall(r"[A-Za-z][\w'-]+", text) if word.lower() not in NO_NAMES]
    weights = [weigh(word.title() if word.islower() or word.isupper() else word) for word in words]
    if not 0 < len(words) <= 6:
        return False
    if expected:
        return any(word.later >= 2 for word in weights) or (len(words) > 1 and text.istitle())
    if any(map(str.islower, words)):
        listed = all(word.flags & _LISTED for word in weights)
        return listed and (_is_pair(weights) or (len(words) == 1 and weights[0].first == _SURELY_GIVEN))
    if len(words) == 1:
        return Is.COMMON_GIVEN in weights[0].flags or weights[0].later >= 4 or bool(_TITLED(text))
    # The key speaks for it, so less weight will do than in running text.
    pairs = (*pairwise(weights), (weights[-1], weights[0]))
    return any(one.first + other.later >= _NAME - 1 and one.first > 2 for one, other in pairs) or _is_pair(
        weights
    )


def name_like(text: str) -> list[str]:
    """Capitalised words that may be a name, though nothing showed it: for a person to look over."""
    view = View(quoted(text))
    spans = (run.span() for run in _runs(view.plain))
    runs = (run for run in spans if any(map(_is_doubtful, _WORDS.findall(view.plain, *run))))
    return list(dict.fromkeys(view.text[start:end] for start, end in runs))


def _is_doubtful(text: str) -> bool:
    word = weigh(text)
    return word.later >= 3 and not word.ordinary and Is.PLACE not in word.flags


def _after_cue(triggers: str, weight: int) -> Detector:
    """The capitalised words after a cue are a name if the first weighs this much."""
    lazy = Pattern(
        rf"[.,:!]?\s{{1,6}}(?:(?i:{'|'.join(sorted(TITLES))})\.? ){{0,4}}+((?:[A-Z]\. ?){{0,2}}{RUN})"
    )

    def detect(view: View, at: int, end: int) -> Iterable[Finding]:
        found = lazy.regex.match(view.plain, end)
        if not found or (weight == 1 and view.plain[end] in ",:!") or view.plain[at - 2 : at - 1].isdigit():
            return ()
        last = None
        for count, word in enumerate(_WORDS.finditer(view.plain, *found.span(1))):
            if count == _MOST_WORDS or weigh(word[0]).later < (min(weight, 2) if count else weight):
                break
            last = word
        return (Finding(found.start(1), last.end(), "name"),) if last else ()

    return Detector([f" {cue} " for cue in split(triggers)], detect)


_LOWER_CASE_NAME = Pattern(r" ([a-z]{2,24}+)(?: ([a-z-]{2,24}+))?\b")
_BEFORE_TITLE = Pattern(rf"\b{_WORD}(?= (?:Bey|Hanim))")


def _typed_in_lower_case(view: View, at: int, end: int) -> Iterable[Finding]:
    found = _LOWER_CASE_NAME.regex.match(view.plain, end)
    if not found or weigh(found[1]).first < 3:
        return ()
    both = found[2] and weigh(found[2]).later >= 3
    return (Finding(found.start(1), found.end(2 if both else 1), "name"),)


def _before_title(view: View, at: int, end: int) -> Iterable[Finding]:
    words = list(_BEFORE_TITLE.regex.finditer(view.plain, max(at - 30, 0), end))
    return [Finding(*word.span(), "name") for word in words[-1:] if weigh(word[0]).later]


_INTRODUCTIONS = (
    "my name is|my name s|his name is|her name is|first name is|last name is|surname is|full name is|"
    "nazywam sie|nazywa sie|na imie|na nazwisko|benim adim|adim|ismim|soyadim"
)
DETECTORS = [
    _after_cue(f"{_INTRODUCTIONS}|mr|mrs|dr|prof|pan|pani|pana|panu|panem|panie|sayin|herr|frau|mme", 1),
    _after_cue(
        "ms|miss|dear|hi|hello|hey|thanks|thank you|regards|sincerely|cheers|i am|i m|this is|signed by|"
        "czesc|witaj|pozdrawiam|powazaniem|jestem|mowi|merhaba|sevgili|saygilarimla",
        3,
    ),
    Detector([f" {cue} " for cue in split(_INTRODUCTIONS)], _typed_in_lower_case),
    Detector([" bey", " hanim"], _before_title),
]
