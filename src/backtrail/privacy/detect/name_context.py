"""Reads the words around a capitalised word, to tell a person from a place, a company or a thing."""

import re

from backtrail.privacy.detect.match import Pattern, split, word_set

_SPEECH = "says|said|asks|asked|writes|wrote|replied|answered|added|explained|shouted|told|tells"
RELATIONS = (
    "son|daughter|kid|child|wife|husband|partner|mother|father|mom|mum|dad|brother|sister|uncle|aunt|cousin|"
    "grandma|grandpa|grandmother|grandfather|niece|nephew|friend|colleague|coworker|neighbor|neighbour|boss|"
    "manager|doctor|nurse|professor|teacher|coach|judge|officer|senator|president|director|producer|singer|"
    "author|actor|actress|driver|patient|passenger|guest|employee"
)


def _phrases(firsts: str, lasts: str) -> set[str]:
    return {first + last for first in split(firsts) for last in split(lasts)}


_BEFORE_A_PERSON = {
    *split(
        f"{_SPEECH}|tell|ask|thank|met|meet|married|assigned to|tribute to|behalf of|user:|customer:|caller:"
    ),
    *_phrases(RELATIONS, "|,| is| was| called| named| is called| was called"),
    *_phrases("him|her|me", " and"),
    *_phrases("escalated|forwarded|transferred|handed|reassigned", " to"),
    *_phrases("spoke|speak|speaking|talk|talked|talking", " to| with"),
    *_phrases("shouted|yelled|smiled", " at"),
    *_phrases(
        "written|directed|approved|reviewed|handled|signed|song|book|novel|poem|article|letter", " by| by:"
    ),
}
_BEFORE_A_PLACE = {
    *split("in|near|originally from|here from|university of"),
    *_phrases("city|town|village", "| of"),
    *_phrases(
        "flew|fly|flying|flight|flights|moved|moving|traveled|travelled|traveling|travelling|trip",
        " to| from",
    ),
}
_NOT_BEFORE_A_PLACE = _phrases("interested|trust|believe|confidence", " in")
_AFTER_A_PERSON = Pattern(
    rf" (?:{_SPEECH}|called|phoned|rang|emailed|complained|thinks|thought|wants|wanted|studied|"
    r"spent|bought|ordered|booked|visited|lives|lived|likes|loves|moved|laughed|smiled|nodded|died|"
    r"married|was born|and I)\b"
    rf"|'s (?:{RELATIONS}|birthday|family|parents)\b|,? (?:aged? \d|who )| (?:here|speaking)[,.!]"
    r"| as (?:an?|my|the) (?:\w+ )?(?:user|driver|contact|guest|passenger|beneficiary|member)\b"
    r"""|: ?(?:\\+"|')[A-Z][a-z]*[ ,']"""  # a speaker's label
)
_SIGN_OFF = Pattern(
    r"(?:(?i:best|wishes|yours|love|br|rgds|thx|cheers|regards), +\n?|[.!?] +[-~]+ ?|\n *(?:--|~) ?)$"
)
_END_OF_MESSAGE = re.compile(r'\.?(?:\\*"| +\n)').match
_SENTENCE_AND_MORE = re.compile(r',? [a-z][^"\n.]{0,80}+(?:\. [^"\n.]{0,40}+)?').match
_PRONOUNS = word_set("he she him his her")
_COMPANY_SUFFIX = Pattern(
    r"(?: (?:& )?[A-Z][A-Za-z]{1,20}){0,4}?,? (?:Inc|Incorporated|Corp|Corporation|Co|Company|Ltd|Limited|"
    r"LLC|LP|[Pp][Ll][Cc]|GmbH|AG|SA|NV|SpA|Group|Holdings?|Industries|Fund|Foundation|Bank|Republic|Islands|"
    r"County|Airport)\b"
)
_MID_SENTENCE = re.compile(r"(?<=[a-z] )|(?<=[a-z], )\w+(?![\w ])").match
_PROSE_FOLLOWS = re.compile(
    r"""(?:'s|,)? (?:[a-z]|I\b)|: +(?:\\+"|[A-Z])|, [A-Z][a-z]++(?:,| and)| +\n"""
).match
_ENDS_A_MESSAGE = re.compile(r'(?<=[?.!] | \n)\w+[.!?]?\\*"').match
_ENGLISH = word_set("""
    the and was is of with you your for that this are have had at from what who says hi it in an be will not
    would how has can
""")
_POLISH = word_set("w z na nie sie jest dla od oraz przez ze czy po")
_REACH = 40


def _words(text: str) -> list[str]:
    return text.lower().replace('"', " ").split()


def _phrases_before(plain: str, start: int) -> list[str]:
    """Return the last one, two and three words before `start`."""
    if plain[start - 1] != " ":
        return []
    words = _words(plain[max(start - _REACH, 0) : start])
    return [" ".join(words[-count:]) for count in (1, 2, 3)]


def is_english(plain: str, start: int, end: int) -> bool:
    """Return whether the text around a span is in English."""
    words = _words(plain[max(start - 2 * _REACH, 0) : end + 2 * _REACH])
    return not _ENGLISH.isdisjoint(words) and _POLISH.isdisjoint(words)


def is_a_person(plain: str, start: int, end: int) -> bool:
    """Return whether the words around a span are those said of people: "my son X", "X replied"."""
    if _AFTER_A_PERSON.regex.match(plain, end) or not _BEFORE_A_PERSON.isdisjoint(
        _phrases_before(plain, start)
    ):
        return True
    if _END_OF_MESSAGE(plain, end):
        return bool(_SIGN_OFF.regex.search(plain, max(start - _REACH, 0), start))
    rest = _SENTENCE_AND_MORE(plain, end)
    return bool(rest and not _PRONOUNS.isdisjoint(_words(rest[0])))


def is_a_company(plain: str, end: int) -> bool:
    """Return whether the words that end at `end` lead up to "Ltd", "Foundation" or the like."""
    return bool(_COMPANY_SUFFIX.regex.match(plain, end))


def is_a_place(plain: str, start: int, end: int) -> bool:
    """Return whether a span follows words that are said of places: "in X", "flew to X"."""
    before = _phrases_before(plain, start)
    is_located = not _BEFORE_A_PLACE.isdisjoint(before) and _NOT_BEFORE_A_PLACE.isdisjoint(before)
    return is_located and not plain.startswith("'s", end)


def is_in_a_sentence(plain: str, start: int, end: int, is_ordinary: bool) -> bool:
    """Return whether a word is part of a sentence or labels a speaker, and is not a whole value.

    An ordinary word counts only in mid-sentence, where nothing else explains its capital.
    """
    if _MID_SENTENCE(plain, start):
        return True
    return not is_ordinary and bool(_PROSE_FOLLOWS(plain, end) or _ENDS_A_MESSAGE(plain, start))
