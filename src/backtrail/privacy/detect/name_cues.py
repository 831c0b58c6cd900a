"""Names that a title, a greeting or an introduction gives away, whether or not they are listed."""

from collections.abc import Iterable

from backtrail.privacy.detect.match import Detector, Match, Pattern, split
from backtrail.privacy.detect.names import MOST_WORDS, RUN, WORD, WORDS
from backtrail.privacy.detect.weights import TITLES, weigh
from backtrail.privacy.normalized_text import NormalizedText


def _after_cue(triggers: str, weight: int) -> Detector:
    """The capitalised words after a cue are a name if the first weighs this much."""
    lazy = Pattern(
        rf"[.,:!]?\s{{1,6}}(?:(?i:{'|'.join(sorted(TITLES))})\.? ){{0,4}}+((?:[A-Z]\. ?){{0,2}}{RUN})"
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


_LOWER_CASE_NAME = Pattern(r" ([a-z]{2,24}+)(?: ([a-z-]{2,24}+))?\b")
_BEFORE_TITLE = Pattern(rf"\b{WORD}(?= (?:Bey|Hanim))")


def _typed_in_lower_case(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    found = _LOWER_CASE_NAME.regex.match(view.plain, end)
    if not found or weigh(found[1]).first < 3:
        return ()
    both = found[2] and weigh(found[2]).later >= 3
    return (Match(found.start(1), found.end(2 if both else 1), "name"),)


def _before_title(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    words = list(_BEFORE_TITLE.regex.finditer(view.plain, max(at - 30, 0), end))
    return [Match(*word.span(), "name") for word in words[-1:] if weigh(word[0]).later]


_INTRODUCTIONS = (
    "my name is|my name s|his name is|her name is|first name is|last name is|surname is|full name is|"
    "nazywam sie|nazywa sie|na imie|na nazwisko|benim adim|adim|ismim|soyadim"
)
DETECTORS = [
    _after_cue(
        f"{_INTRODUCTIONS}|mr|mrs|dr|prof|mec|mgr|inz|pan|pani|pana|panu|panem|panie|sayin|herr|frau|mme", 1
    ),
    _after_cue(
        "ms|miss|dear|hi|hello|hey|thanks|thank you|regards|sincerely|cheers|i am|i m|this is|signed by|"
        "czesc|witaj|pozdrawiam|powazaniem|jestem|mowi|merhaba|sevgili|saygilarimla",
        3,
    ),
    Detector([f" {cue} " for cue in split(_INTRODUCTIONS)], _typed_in_lower_case),
    Detector([" bey", " hanim"], _before_title),
]
