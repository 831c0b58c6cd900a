"""Finds people's names in running text, by weighing capitalised words with the lexicon."""

import re
import string
from collections.abc import Container, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from backtrail.privacy.detect.context import names_a_thing
from backtrail.privacy.detect.lexicon import WordClass, look_up
from backtrail.privacy.detect.match import Match
from backtrail.privacy.detect.name_context import (
    follows_a_street,
    follows_talk_of_places,
    has_a_legal_form,
    is_a_company,
    is_a_person,
    is_a_place,
    is_a_product,
    is_a_subject,
    is_a_thing,
    is_english,
    is_half_of_a_place,
    is_in_a_sentence,
    is_led_to,
    may_be_a_person,
)
from backtrail.privacy.detect.spelling import is_spelled_like_a_name
from backtrail.privacy.detect.weights import (
    COMMON,
    FOREIGN_SURNAME_ENDING,
    LISTED,
    NO_NAMES,
    ONLY_IN_PLACES,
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
        rf"(?=[a-z']|A++[ -]A|A{{3,}}+: A|A{{2,}}+, AAA){RUN.removeprefix('[A-Z]')}"
    ).encode()
).finditer
_CAPITALS_ALIKE = bytes.maketrans(string.ascii_uppercase.encode(), b"A" * 26)
WORDS = re.compile(WORD, re.ASCII)
_INITIALS_BEFORE = re.compile(r"(?<![\w.])(?:[A-Z]\. ?){1,2}$").search
_IN_CODE_OR_DATE = re.compile(r"(?<=[/+.])\w|\w+[/+(=]|\w+\.[A-Za-z]|Jan\.? \d|(?<=\d.)Jan\b").match
# A word that is a whole value, a month before its day, or a label before an amount.
_WITHOUT_CONTEXT = re.compile(r'(?<=")\w++\\*+"|(?:May|June|April|August) \d|\w++\**:[* ]*+\$').match
_NOT_IN_A_NAME = re.compile(r"[\d_/:@]|[a-z]\.[a-z]").search
_TITLED = re.compile(rf"(?i:{'|'.join(sorted(TITLES))})\.? |[A-Z]\. ").match
_SYLLABLE = re.compile(r"-([a-z]{2,5})\b").match
_KOREAN_ENDINGS = "hoon|hun|yeon|woo|min|jin|jun|joon|ho|hee|ji|soo|hyun|hyeon|eun|seok|kyung|seo|sung|hye"
_AFTER_HYPHEN = re.compile(
    rf"-(?:([a-z]{{2,6}}+) ({WORD})|(?:{_KOREAN_ENDINGS})(?![\w-]))", re.ASCII
).finditer
_BEFORE_HYPHEN = re.compile(r"\b[A-Z][a-z]{1,9}$").search
_BEFORE_COMMA = re.compile(r"\b(?!Best,|Love,)([A-Z][a-z]{2,24}), $").search
_SURNAME_FIRST = re.compile(r"([A-Z]{3,24}), ([A-Z]{3,24})(?: [A-Z]\b)?(?![\w@])").match
_INITIAL = re.compile(r" [A-HJ-Z]\.? | [AI]\. ").fullmatch
_PARTICLE_BEFORE = re.compile(r"\b(?:van|von|de|da|di|du|del|ter|bin|al)(?: de[rn]?| la)?[ -]$").search
_LIST_JOIN = r"(?:,? (?:and|or|&) |, )"
_NEXT_IN_LIST = re.compile(rf"({_LIST_JOIN})({WORD})(?! [A-Z][a-z])", re.ASCII).match
_PREVIOUS_IN_LIST = re.compile(rf"(?<![\w-])(?<![A-Z][a-z][a-z] )({WORD})({_LIST_JOIN})$", re.ASCII).search
_IS_A_FIRM = re.compile(
    r".+ (?i:inc|corp|corporation|company|ltd|limited|llc|plc|gmbh|group|holdings|industries|technologies"
    r"|services|solutions|systems|software|labs|logistics|consulting)\.?"
).fullmatch
_NATIONALITY = re.compile("(?:ish|ese|ian|man|ch)$").search
_LONGEST_LIST = 12
_NAME = 6  # what two neighbouring words must weigh together
MOST_WORDS = 4

# What the surroundings of a possible name must show, from the least to the most: nothing, a sentence, a
# sentence that does not speak of it as a thing, a hint that a person is meant, or a clear sign of that.
Evidence = Literal["nothing", "sentence", "no thing", "hint", "person"]


class Name(NamedTuple):
    start: int
    end: int
    first: Word
    needs: Evidence
    alone: bool = True


def _names_in(run: str, in_english: bool) -> tuple[Name, ...]:
    """Return the names, and the possible names, in a run of capitalised words."""
    found = list(WORDS.finditer(run))
    words = [weigh(word[0], in_english) for word in found]
    names = []
    at = 0
    while at < len(words):
        count = _length_of_name(words[at:]) or 2 * _surround_an_initial(
            run, found[at : at + 2], words[at : at + 2]
        )
        start, word = found[at].start(), words[at]
        initials = _INITIALS_BEFORE(run, 0, start)
        if at and found[at - 1][0].lower() in STARTS_A_PLACE:
            count = 0
        elif count or (initials and word.later >= 3):
            end = found[at + max(count, 1) - 1].end()
            doubtful = in_english and _is_likelier_a_thing(found[at : at + count], words[at : at + count])
            start = initials.start() if initials else start
            names.append(Name(start, end, word, "no thing" if doubtful else "nothing", alone=False))
        else:
            if len(words) - at == 2 and word.first >= 2 and word.first + words[-1].later == _NAME - 1:
                names.append(Name(start, len(run), word, "person", alone=False))
            # After ordinary words, as in "Producer Santoro", the last word of a run stands by itself too.
            by_itself = at + 1 == len(words) and (not at or (words[at - 1].ordinary and not word.ordinary))
            if needs := _evidence_needed(found[at][0], word, by_itself, in_english):
                names.append(Name(start, found[at].end(), word, needs))
        at += count or 1
    return tuple(names)


def _is_likelier_a_thing(found: list[re.Match[str]], words: list[Word]) -> bool:
    """Return whether nothing but their capitals speaks for these words."""
    if not words or any(word.flags & LISTED and not word.thing for word in words):
        return False
    spelled = (
        is_spelled_like_a_name(text[0].lower()) for text, w in zip(found, words, strict=True) if not w.thing
    )
    return not any(spelled)


def _surround_an_initial(run: str, pair: list[re.Match[str]], words: list[Word]) -> bool:
    """Return whether two words have a middle initial between them, which makes up for a low weight."""
    if len(pair) < 2 or not _INITIAL(run, pair[0].end(), pair[1].start()):
        return False
    return min(words[0].first, words[1].later) >= 2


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


def _evidence_needed(text: str, word: Word, only_word: bool, in_english: bool) -> Evidence | None:
    """Return what the surroundings must show for a single word to be a name, or None if it cannot be one."""
    flags = word.flags
    if not word.later or text.lower() in STARTS_A_PLACE:
        return None
    if text.isupper() or len(text) < 3:
        is_listed = flags & (COMMON if len(text) < 3 else LISTED) and not word.ordinary
        return "hint" if is_listed and len(text) > 1 + 2 * text.isupper() and not word.thing else None
    if word.thing and WordClass.PROPER in flags and _NATIONALITY(text):
        return None
    if word.thing and not flags & COMMON:
        return "hint" if flags & LISTED and not word.ordinary and WordClass.PLACE not in flags else None
    if WordClass.PLACE not in flags:
        has_ending = bool(SURNAME_ENDING.search(text))
        if flags & COMMON and not word.ordinary:
            return "no thing" if word.thing and WordClass.COMMON_GIVEN not in flags else "nothing"
        if only_word and WordClass.COMMON_SURNAME in flags and has_ending and WordClass.ENGLISH not in flags:
            return "nothing"
        if only_word and _is_name_in_a_sentence(text, word, has_ending):
            return "sentence"
        if only_word and in_english and not word.ordinary and _looks_like_a_name(text, word):
            return "no thing"
    if flags & COMMON and (not word.ordinary or WordClass.COMMON_GIVEN in flags):
        return "hint"
    is_just_a_word = flags == WordClass.PROPER or (WordClass.ENGLISH in flags and not flags & COMMON)
    return "person" if word.later >= 2 and not is_just_a_word else None


def _looks_like_a_name(text: str, word: Word) -> bool:
    if word.flags:
        return bool(word.flags & LISTED)
    if text.endswith(("lander", "ese", "ish")):  # a nationality
        return False
    return len(text) > 3 and text.removeprefix("Mc").istitle() and is_spelled_like_a_name(text.lower())


def _is_name_in_a_sentence(text: str, word: Word, has_ending: bool) -> bool:
    flags = word.flags
    if WordClass.COMMON_GIVEN in flags:
        return True
    if word.ordinary:
        return WordClass.COMMON_SURNAME in flags and WordClass.ENGLISH not in flags
    if flags & LISTED:
        return has_ending or (len(text) > 3 and WordClass.PROPER not in flags)
    return has_ending or (not flags and bool(FOREIGN_SURNAME_ENDING.search(text)))


def _runs(plain: str) -> Iterator[re.Match[bytes]]:
    return _RUNS(plain.encode("latin-1").translate(_CAPITALS_ALIKE))


@lru_cache(maxsize=8192)
def _readings(run: str) -> tuple[tuple[Name, ...], tuple[Name, ...] | None]:
    """Return the names in a run, and those in an English text if they differ."""
    first, _, rest = run.lower().partition(" ")
    if rest and (first in ONLY_IN_PLACES or WordClass.THING in look_up(first + rest.replace(" ", ""))):
        return (), None
    usual, in_english = _names_in(run, False), _names_in(run, True)
    words = [weigh(word) for word in WORDS.findall(run)]
    if len(words) > 1 and all(word.ordinary for word in words):
        return usual, None  # more likely the name of a Polish firm
    return usual, in_english if _outline(in_english) != _outline(usual) else None


def _outline(names: tuple[Name, ...]) -> list[tuple[int, int, Evidence, int, bool]]:
    return [(name.start, name.end, name.needs, name.first.first, name.first.ordinary) for name in names]


def _is_listed_person(surname: str, given: str) -> bool:
    """Tell SMITH, JOHN from AUSTIN, TEXAS and from a list of codes."""
    last, first = weigh(surname.title()), weigh(given.title())
    is_given = WordClass.COMMON_GIVEN in first.flags and WordClass.PLACE not in first.flags
    return is_given and not first.ordinary and last.later >= 3


def capitalised_names(view: NormalizedText) -> list[Match]:
    return names_in_text(view.plain, {(start, end) for start, end, kind in view.labelled if kind == "name"})


def names_in_text(plain: str, already_found: Container[tuple[int, int]] = ()) -> list[Match]:
    matches: list[Match] = []
    for run in _runs(plain):
        if run.span() in already_found:
            continue
        at = run.start()
        if (
            plain[at + 1].isupper()
            and (listed := _SURNAME_FIRST(plain, at))
            and _is_listed_person(*listed.groups())
        ):
            matches.append(Match(*listed.span(), "name"))
        names, if_english = _readings(plain[at : run.end()])
        if not (names or if_english):
            continue
        if _WITHOUT_CONTEXT(plain, at):
            names = tuple(name for name in names if name.needs == "nothing")
        elif if_english is not None and is_english(plain, *run.span()):
            names = if_english
        for name in names:
            start, end = at + name.start, at + name.end
            in_a_place = name.start and name.first.first < SURELY_GIVEN and is_a_place(plain, at, end)
            if not in_a_place and _is_used_as_name(plain, start, end, name):
                matches += _with_neighbours(plain, start, end, name.alone)
    return matches + _hyphenated_names(plain) if "-" in plain else matches


def _hyphenated_names(plain: str) -> list[Match]:
    """Return names such as "Ji-woo" and "Ji-woo Park", whose given name goes on in lower case."""
    matches = []
    for rest in _AFTER_HYPHEN(plain):
        if not (start := _BEFORE_HYPHEN(plain, max(rest.start() - 12, 0), rest.start())):
            continue
        if rest[1]:
            first, second, surname = (weigh(word, True) for word in (start[0], rest[1], rest[2]))
            is_given = (first.flags | second.flags) & WordClass.GIVEN and not (
                first.ordinary and second.ordinary
            )
            is_name = is_given and surname.flags & LISTED
        else:
            is_name = weigh(start[0], True).flags & LISTED
        if is_name:
            matches.append(Match(start.start(), rest.end(), "name"))
    return matches


def _with_neighbours(plain: str, start: int, end: int, alone: bool) -> Iterator[Match]:
    """Yield a name, the end of "Kim Min-jun", the other half of "Baker, John" and the rest of a list."""
    syllable = _SYLLABLE(plain, end)
    particle = alone and _PARTICLE_BEFORE(plain, max(start - 10, 0), start)
    yield Match(
        particle.start() if particle else start,
        syllable.end() if syllable and weigh(syllable[1]).later > 1 else end,
        "name",
    )
    if alone and plain[start - 2 : start] == ", ":
        before = _BEFORE_COMMA(plain, max(start - 30, 0), start)
        if before and weigh(before[1]).later >= 3:
            yield Match(*before.span(1), "name")
    yield from _rest_of_list(plain, start, end)


def _rest_of_list(plain: str, start: int, end: int) -> list[Match]:
    """Return the single words that are listed with a name. After one comma alone there may be a town."""
    matches: list[Match] = []
    joins: list[str] = []
    while len(joins) < _LONGEST_LIST and (item := _NEXT_IN_LIST(plain, end)) and _may_be_listed(item[2]):
        matches.append(Match(*item.span(2), "name"))
        joins.append(item[1])
        end = item.end()
    while len(joins) < _LONGEST_LIST and plain[start - 2 : start] in (", ", "d ", "r ", "& "):
        if not ((item := _PREVIOUS_IN_LIST(plain, max(start - 40, 0), start)) and _may_be_listed(item[1])):
            break
        matches.append(Match(*item.span(1), "name"))
        joins.append(item[2])
        start = item.start()
    return [] if joins == [", "] else matches


def _may_be_listed(text: str) -> bool:
    word = weigh(text)
    if word.ordinary and not word.flags & LISTED:  # perhaps only in Polish
        word = weigh(text, True)
        if not word.flags & LISTED:
            return False
    if (WordClass.PLACE in word.flags or word.thing) and WordClass.COMMON_GIVEN not in word.flags:
        return False
    return _evidence_needed(text, word, True, False) is not None and not text.isupper()


def _is_used_as_name(plain: str, start: int, end: int, name: Name) -> bool:
    word = name.first
    if word.first == SURELY_GIVEN and name.needs == "nothing" and not name.alone:
        return not _is_named_after_a_person(plain, start, end)
    if (name.alone and _IN_CODE_OR_DATE(plain, start)) or not _has_evidence(plain, start, end, name):
        return False
    is_given = word.flags & (WordClass.COMMON_GIVEN if name.alone else WordClass.GIVEN)
    if not is_given and follows_a_street(plain, start):
        return False
    if is_a_product(plain, start, end) and not _has_a_common_name(plain[start:end]):
        return False
    return not (names_a_thing(plain, start) or is_half_of_a_place(plain, start, end))


def _has_a_common_name(text: str) -> bool:
    return any(weigh(word, True).flags & COMMON for word in WORDS.findall(text))


def _is_named_after_a_person(plain: str, start: int, end: int) -> bool:
    """Return whether words that start with a given name are a company's, as in "Ariana Resources plc"."""
    _, *later = plain[start:end].split()
    if later and weigh(later[-1], True).later == 1:  # an ordinary word
        return is_a_company(plain, end)
    return len(later) == 1 and has_a_legal_form(plain, end)


def _has_evidence(plain: str, start: int, end: int, name: Name) -> bool:
    word, needs = name.first, name.needs
    if needs == "nothing":
        is_given = word.first == SURELY_GIVEN
        return not is_a_company(plain, end) and (is_given or not is_a_place(plain, start, end))
    if needs == "sentence" and is_in_a_sentence(plain, start, end, word.ordinary):
        is_place = is_a_place(plain, start, end) or _is_likelier_a_place(plain, start, word)
        return not is_a_company(plain, end) and (word.ordinary or not is_place)
    if is_a_person(plain, start, end):
        return True
    if needs == "no thing" and (not name.alone or is_in_a_sentence(plain, start, end, False)):
        return not (is_a_thing(plain, start, end) or _is_likelier_a_place(plain, start, word))
    return needs != "person" and bool(word.flags & LISTED) and _is_hinted_at(plain, start, end, word)


def _is_likelier_a_place(plain: str, start: int, word: Word) -> bool:
    if WordClass.COMMON_GIVEN in word.flags:
        return False
    return follows_talk_of_places(plain, start) or (
        WordClass.GIVEN not in word.flags and is_led_to(plain, start)
    )


def _is_hinted_at(plain: str, start: int, end: int, word: Word) -> bool:
    """Return whether a listed name that also means something else is used as a person's."""
    if not (may_be_a_person(plain, start, end) or (word.ordinary and is_a_subject(plain, end))):
        return False
    if word.ordinary and WordClass.COMMON_GIVEN_IN_ENGLISH not in look_up(plain[start:end].lower()):
        return False
    return not is_a_thing(plain, start, end)


def is_person(text: str, *, expected: bool) -> bool:
    """Return whether a whole value is a name. `expected` says that its context is about a person."""
    return len(text) <= 100 and not _NOT_IN_A_NAME(text) and _is_person(text, expected)


@lru_cache(maxsize=1024)
def _is_person(text: str, expected: bool) -> bool:
    if not text.isascii():  # a script without capitals: the lexicon cannot tell
        return expected or len(text) <= 4 or " " in text
    words = [word for word in re.findall(r"[A-Za-z][\w'-]+", text) if word.lower() not in NO_NAMES]
    weights = [weigh(word.title() if word.islower() or word.isupper() else word) for word in words]
    if not 0 < len(words) <= 6:
        return False
    if (
        expected
        and _IS_A_FIRM(text)
        and not any(word.flags & COMMON and not word.ordinary for word in weights)
    ):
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
    """Return the capitalised words that may be undetected names, for a person to look over."""
    view = NormalizedText(quoted(text))
    spans = (run.span() for run in _runs(view.plain))
    runs = (run for run in spans if any(map(_is_doubtful, WORDS.findall(view.plain, *run))))
    return list(dict.fromkeys(view.text[start:end] for start, end in runs))


def _is_doubtful(text: str) -> bool:
    word = weigh(text)
    return word.later >= 3 and not word.ordinary and WordClass.PLACE not in word.flags
