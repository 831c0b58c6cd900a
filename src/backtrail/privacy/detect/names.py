"""People's names in running text: capitalised words weighed by the lexicon."""

import re
import string
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from backtrail.privacy.detect.context import names_a_thing
from backtrail.privacy.detect.lexicon import WordClass
from backtrail.privacy.detect.match import Match
from backtrail.privacy.detect.weights import (
    COMMON,
    LISTED,
    NO_NAMES,
    PARTICLES,
    STARTS_A_PLACE,
    SURELY_GIVEN,
    SURNAME_ENDING,
    TITLES,
    Word,
    weigh,
)
from backtrail.privacy.normalized_text import NormalizedText, quoted

WORD = r"[A-Z](?:'[A-Z])?[A-Za-z]{1,24}+(?:-[A-Z][A-Za-z]{1,24}+){0,2}(?![\w@\x01])"
_PARTICLE = rf"(?=[a-z]{{2,5}}+[ -][A-Zdl])(?:{'|'.join(sorted(PARTICLES))})[ -]"
_JOIN = rf" (?:[A-Z]\. ?|[A-Z] |{_PARTICLE}){{0,2}}"
RUN = rf"{WORD}(?:{_JOIN}{WORD}){{0,7}}"
# The same where every capital is A, since `re` finds a literal fastest. Each match costs a look-up, so a
# lone acronym is none, and nor is the "The" or "If" that opens a sentence.
_RUNS = re.compile(
    (
        rf"A(?!(?:[a-z]|he) (?!{_PARTICLE})[a-z])(?<![\w@\x01].)(?:\. ?(?:A\. ?)?A(?=[a-z]))?"
        rf"(?=[a-z']|A++[ -]A){RUN.removeprefix('[A-Z]')}"
    ).encode()
).finditer
_CAPITALS_ALIKE = bytes.maketrans(string.ascii_uppercase.encode(), b"A" * 26)
WORDS = re.compile(WORD, re.ASCII)
_INITIALS_BEFORE = re.compile(r"(?<![\w.])(?:[A-Z]\. ?){1,2}$").search
_MID_SENTENCE = re.compile(r"(?<=[a-z] )|(?<=[a-z], )\w+(?![\w ])").match
_IN_CODE_OR_DATE = re.compile(r"(?<=[/+.])\w|\w+[/+(=]|\w+\.[A-Za-z]|Jan\.? \d|(?<=\d.)Jan\b").match
_NOT_IN_A_NAME = re.compile(r"[\d_/:@]|[a-z]\.[a-z]").search
_TITLED = re.compile(rf"(?i:{'|'.join(sorted(TITLES))})\.? |[A-Z]\. ").match
_SYLLABLE = re.compile(r"-([a-z]{2,5})\b").match
_BEFORE_COMMA = re.compile(r"\b([A-Z][a-z]{2,24}), $").search
_NAME = 6  # what two neighbouring words must weigh together
MOST_WORDS = 4


class Name(NamedTuple):
    start: int
    end: int
    first: Word
    alone: bool  # one word, so its surroundings have a say


@lru_cache(maxsize=8192)
def names_in(run: str) -> tuple[Name, ...]:
    """The names in a run of capitalised words."""
    found = list(WORDS.finditer(run))
    words = [weigh(word[0]) for word in found]
    names = []
    at = 0
    while at < len(words):
        count = _length_of_name(words[at:])
        start = found[at].start()
        initials = _INITIALS_BEFORE(run, 0, start)
        if at and found[at - 1][0].lower() in STARTS_A_PLACE:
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
    if (
        _is_pair(words[1:])
        and words[0].ordinary
        and WordClass.COMMON_GIVEN in words[1].flags & ~words[0].flags
    ):
        return 0  # in "Klient Jan Nowak" the name starts later
    count = 2
    while count < min(len(words), MOST_WORDS):
        after_given = WordClass.COMMON_GIVEN in words[count - 1].flags
        next_person = (
            not after_given and WordClass.COMMON_GIVEN in words[count].flags and _is_pair(words[count:])
        )
        if next_person or words[count].later < (2 if after_given else 3):
            break
        count += 1
    return count


def _stands_alone(text: str, word: Word, only_word: bool) -> bool:
    is_place = WordClass.PLACE in word.flags or text.lower() in STARTS_A_PLACE
    if is_place or text.isupper() or len(text) < 3 or not word.later:
        return False
    if WordClass.COMMON_GIVEN in word.flags:
        return only_word or not word.ordinary
    if word.ordinary:
        return only_word and WordClass.COMMON_SURNAME in word.flags and WordClass.ENGLISH not in word.flags
    listed = word.flags & LISTED and WordClass.PROPER not in word.flags and len(text) > 3
    return WordClass.COMMON_SURNAME in word.flags or bool(
        only_word and (listed or SURNAME_ENDING.search(text))
    )


def _runs(plain: str) -> Iterator[re.Match[bytes]]:
    return _RUNS(plain.encode("latin-1").translate(_CAPITALS_ALIKE))


def capitalised_names(view: NormalizedText) -> list[Match]:
    plain = view.plain
    findings: list[Match] = []
    for run in _runs(plain):
        at = run.start()
        for name in names_in(plain[at : run.end()]):
            if _is_used_as_name(plain, at + name.start, name):
                findings += _with_neighbours(plain, at + name.start, at + name.end, name.alone)
    return findings


def _with_neighbours(plain: str, start: int, end: int, alone: bool) -> Iterator[Match]:
    """Also the end of "Kim Min-jun", and the other half of "Baker, John"."""
    syllable = _SYLLABLE(plain, end)
    yield Match(start, syllable.end() if syllable and weigh(syllable[1]).later > 1 else end, "name")
    if alone and plain[start - 2 : start] == ", ":
        before = _BEFORE_COMMA(plain, max(start - 30, 0), start)
        if before and weigh(before[1]).later >= 3:
            yield Match(*before.span(1), "name")


def _is_used_as_name(plain: str, start: int, name: Name) -> bool:
    if name.alone:
        surname = SURNAME_ENDING.search(plain, start, start + name.end - name.start)
        common = name.first.flags & COMMON and (surname or not name.first.ordinary)
        if _IN_CODE_OR_DATE(plain, start) or not (common or _MID_SENTENCE(plain, start)):
            return False
    return (name.first.first == SURELY_GIVEN and not name.alone) or not names_a_thing(plain, start)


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
        listed = all(word.flags & LISTED for word in weights)
        return listed and (_is_pair(weights) or (len(words) == 1 and weights[0].first == SURELY_GIVEN))
    if len(words) == 1:
        return WordClass.COMMON_GIVEN in weights[0].flags or weights[0].later >= 4 or bool(_TITLED(text))
    # The key speaks for it, so less weight will do than in running text.
    pairs = (*pairwise(weights), (weights[-1], weights[0]))
    return any(one.first + other.later >= _NAME - 1 and one.first > 2 for one, other in pairs) or _is_pair(
        weights
    )


def name_like(text: str) -> list[str]:
    """Capitalised words that may be a name, though nothing showed it: for a person to look over."""
    view = NormalizedText(quoted(text))
    spans = (run.span() for run in _runs(view.plain))
    runs = (run for run in spans if any(map(_is_doubtful, WORDS.findall(view.plain, *run))))
    return list(dict.fromkeys(view.text[start:end] for start, end in runs))


def _is_doubtful(text: str) -> bool:
    word = weigh(text)
    return word.later >= 3 and not word.ordinary and WordClass.PLACE not in word.flags
