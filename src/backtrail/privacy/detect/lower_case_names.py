"""Finds names that are typed in lower case, which start with a common given name."""

import re
from functools import cache

from backtrail.privacy.detect.lexicon import GIVEN_NAMES_FILE, WordClass
from backtrail.privacy.detect.match import Match
from backtrail.privacy.detect.name_context import is_english
from backtrail.privacy.detect.weights import LISTED, PARTICLES, weigh
from backtrail.privacy.literals import Literals

_AROUND_A_NAME = b"\"'\n\t(>),.?!"
_AS_SPACES = bytes.maketrans(_AROUND_A_NAME, b" " * len(_AROUND_A_NAME))
_NEXT_WORD = re.compile(
    rf" (?:[a-z]\.? )?(?:(?:{'|'.join(sorted(PARTICLES))}) ){{0,2}}"
    rf"([a-z][a-z'-]{{0,24}}[a-z])(?![\w@(=/]|\.\w)",
    re.ASCII,
).match

_IN_PROSE = re.compile(
    r"(?<!the )(?!elif )(?:(?<=[a-z,?] )[a-z]{4,}+(?![.'(]\w\w|>)|(?<![.,])[a-z]{4,}+(?:'s|,)? [a-z])"
).match


@cache
def _given_names() -> Literals:
    return Literals([b" %s " % name for name in GIVEN_NAMES_FILE.read_bytes().split()])


def typed_names(plain: str, padded: bytes) -> list[Match]:
    """Return the names in `plain`. `padded` is the same text with a space on either side."""
    matches = []
    for _, start, end in _given_names().find(padded.translate(_AS_SPACES)):
        # In other languages, many given names are ordinary words too.
        is_sure = bool(_IN_PROSE(plain, start)) and is_english(plain, start, end)
        last = end_of_surnames(plain, end - 2, expected=is_sure)
        if is_sure or last > end:
            matches.append(Match(start, last, "name"))
    return matches


def end_of_surnames(plain: str, at: int, *, expected: bool = False) -> int:
    """Return where up to two surnames after `at` end. If a name is `expected`, one may be unlisted."""
    for _ in range(2):
        if not (found := _NEXT_WORD(plain, at)):
            break
        word = weigh(found[1].removesuffix("'s"), expected)
        is_listed = word.flags & LISTED and not (word.ordinary and WordClass.COMMON_SURNAME not in word.flags)
        if word.later < 3 or not (is_listed or expected):
            break
        at, expected = found.end() - 2 * found[1].endswith("'s"), False
    return at
