"""Finds names after a title, a greeting, an introduction or a question, whether or not they are listed."""

from collections.abc import Iterable

from backtrail.privacy.detect.lexicon import WordClass
from backtrail.privacy.detect.lower_case_names import end_of_surnames
from backtrail.privacy.detect.match import Detector, Match, Pattern, shape, split
from backtrail.privacy.detect.name_context import RELATIONS
from backtrail.privacy.detect.names import MOST_WORDS, RUN, WORD, WORDS
from backtrail.privacy.detect.weights import TITLES, weigh
from backtrail.privacy.normalized_text import NormalizedText


def _after_cue(triggers: str, weight: int) -> Detector:
    """Match the capitalised words after a cue, if the first has at least this weight."""
    lazy = Pattern(
        rf"[.,:!]?\s{{1,6}}(?>(?i:{'|'.join(sorted(TITLES))})\.? ){{0,4}}+"
        rf"((?:[A-Z]\. ?){{0,2}}(?:(?:van|von|de)(?: de[rn]?)? )?{RUN})"
    )

    def detect(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
        found = lazy.regex.match(view.plain, end)
        if not found or (weight == 1 and view.plain[end] in ",:!") or view.plain[at - 2 : at - 1].isdigit():
            return ()
        last = None
        for count, word in enumerate(WORDS.finditer(view.plain, *found.span(1))):
            if count == MOST_WORDS or weigh(word[0]).later < (min(weight, 2) if count else weight):
                break
            last = word
        return (Match(found.start(1), last.end(), "name"),) if last else ()

    return Detector([f" {cue} " for cue in split(triggers)], detect)


_LOWER_CASE_NAME = Pattern(r"\.? ([a-z]{2,24}+)\b")
# The answer follows in the same text, perhaps under a speaker's label, or in the next chat message.
_ANSWER = Pattern(
    r"""(?:,? please| again| (?:on|for) (?:the|your|this) \w{3,12})?\?[^\w"]{0,12}+"""
    r"""(?:\w{1,12}: +|\\*"[^?]{0,80}?"content\\*": ?\\*"|\\*" ?)?"""
    r"(?:(?i:it'?s|it is|that'?s|sure,|i'?m) )?"
    r"""([A-Za-z][A-Za-z'-]{1,24}+(?: [A-Za-z][A-Za-z'.-]{0,24}+){0,2})(?<!\.)(?= *(?:[.,!"\\\n]|$))"""
)
_MENTION = Pattern(r"[A-Za-z][a-z]{2,24}+(?![\w(/-]|\.\w)")
_BEFORE_TITLE = Pattern(rf"\b{WORD}(?= (?:Bey|Hanim))")


def _typed_in_lower_case(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    found = _LOWER_CASE_NAME.regex.match(view.plain, end)
    if not found or weigh(found[1]).first < 3:
        return ()
    return (Match(found.start(1), end_of_surnames(view.plain, found.end(), expected=True), "name"),)


def _introduced_in_lower_case(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    """Match "i am chidi okafor" or "my wife rosa". Any word can follow, so it must be only a name."""
    found = _LOWER_CASE_NAME.regex.match(view.plain, end)
    if not found or (word := weigh(found[1], True)).ordinary or word.first < 3:
        return ()
    last = end_of_surnames(view.plain, found.end(), expected=WordClass.GIVEN in word.flags)
    return (
        (Match(found.start(1), last, "name"),) if WordClass.GIVEN in word.flags or last > found.end() else ()
    )


def _answer_to_question(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    found = _ANSWER.regex.match(view.plain, end)
    if not found or any(weigh(word.title()).later < 2 for word in found[1].split() if len(word) > 3):
        return ()
    return (Match(*found.span(1), "name"),) if weigh(found[1].split()[0].title()).later >= 2 else ()


def _mentioned(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    """Match "@Pranav" in a chat, and not a decorator in code."""
    if not (found := _MENTION.regex.match(view.plain, end)):
        return ()
    word = weigh(found[0], True)
    is_given = WordClass.GIVEN in word.flags and not (word.ordinary or word.thing)
    return (Match(*found.span(), "name"),) if is_given else ()


def _before_title(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    words = list(_BEFORE_TITLE.regex.finditer(view.plain, max(at - 30, 0), end))
    return [Match(*word.span(), "name") for word in words[-1:] if weigh(word[0]).later]


_INTRODUCTIONS = (
    "my name is|my name s|his name is|her name is|first name is|last name is|surname is|full name is|"
    "maiden name is|maiden name was|middle name is|family name is|given name is|nickname is|nee|"
    "nazywam sie|nazywa sie|na imie|na nazwisko|benim adim|adim|ismim|soyadim"
)
DETECTORS = [
    _after_cue(
        f"{_INTRODUCTIONS}|mr|mrs|dr|prof|mec|mgr|inz|pan|pani|pana|panu|panem|panie|sayin|herr|frau|mme", 1
    ),
    _after_cue(
        "ms|miss|mx|call me|calls me|s name is|their name is|under the name|in the name of|i go by|surname", 2
    ),
    _after_cue(
        "dear|hi|hello|hey|good morning|good afternoon|good evening|welcome back|thanks|thank you|regards|"
        "sincerely|cheers|i am|i m|this is|signed by|ask for|"
        "czesc|witaj|pozdrawiam|powazaniem|jestem|mowi|merhaba|sevgili|saygilarimla",
        3,
    ),
    Detector([f" {cue} " for cue in split(f"{_INTRODUCTIONS}|mr|mrs|call me")], _typed_in_lower_case),
    Detector(
        [f" {whose} name " for whose in split("your|his|her|the|first|last|full|maiden|family")],
        _answer_to_question,
    ),
    Detector([" surname "], _answer_to_question),
    Detector(
        [f" {cue} " for cue in split("i am|i m|im|this is|its|it s|hi|hey|hello|dear")],
        _introduced_in_lower_case,
    ),
    Detector([f" my {relation} " for relation in split(RELATIONS)], _introduced_in_lower_case),
    shape(  # as on a ticket
        "name",
        " mr | mrs | ms | miss | mstr ",
        r"\b(?P<value>[A-Z][A-Z'-]{1,24}/[A-Z]{2,24}(?: [A-Z]{2,24})??) (?:MRS?|MS|MISS|MSTR)\b",
        back=60,
        by_shape=False,
    ),
    Detector([" @"], _mentioned),
    Detector([" bey", " hanim"], _before_title),
]
