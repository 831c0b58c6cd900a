"""Finds a password of several words that has no quotes to show where it ends."""

import re
from itertools import takewhile

from backtrail.privacy.detect.labels import IS_PASSWORD
from backtrail.privacy.detect.match import SECRET, Match, Pattern, word_set

_MOST_WORDS = 24  # as in a wallet's recovery phrase
_AFTER_ITS_KEY = Pattern(
    rf"(?:{IS_PASSWORD}|_(?i:pass))(?:\** *[:=]\**|'s| (?:is|was|jest)|(?<=haslo) to) *$"
)
_STARTS_A_LINE = Pattern(r"""[\n"] *+(?:export |- )?\**[\w.-]{1,64}(?: [A-Za-z]+){0,2}\** *+[:=]\** *+$""")
# Words up to the end of a line or a clause, a comment, or the next field.
_WORD = r"""(?![\w.-]++ ?[:=]|[#(]|//)(?>[^\s"\\\x01,;.<'`]|[,;.'](?![\s"\\<]|[\w ]{1,30}=)){1,64}+"""
_WORDS = Pattern(rf"{_WORD}(?> {_WORD}){{1,{_MOST_WORDS - 1}}}+")
_HAS_CODE = re.compile(r"[(\[{]|\w[._]\w|(?:^| )(?:[-|&>/~$.]|[^\w\s]+(?: |$))").search
_HAS_DIGIT = re.compile(r"\d").search
_KEYWORDS = word_set("if else or")
# `PASSWORD=… program` sets a variable for one command.
_PROGRAMS = word_set("""
    psql pg_dump pg_restore createdb dropdb mysql mysqldump mariadb mongosh redis-cli sqlcmd sshpass ssh sudo
    env sh bash python python3 pytest node npm npx yarn ruby rails bundle rake php java go cargo make docker
    kubectl helm terraform ansible restic borg curl git uv poetry flask gunicorn uvicorn
""")
# Words of a sentence about a password.
_DESCRIBING = word_set("""
    is are was were be been must should can cannot can't may will would does doesn't didn't isn't won't not no
    password passwords passphrase pass required optional invalid incorrect wrong missing empty unknown
    none null too weak strong short long characters chars case str string bytes bool boolean int reset set
    sent shown hidden same given available please thanks thank works user username account login
    minimum maximum authentication nie jest musi bledne degil yanlis ist nicht muss falsch
""")
_JOINING = word_set("""
    a an the and or but so if because when that which this it its it's i i'm we you your my our they for from
    to of in on at by with as now still just also only very always never has have had do did then
    oraz ale lub dla na w z ve ama icin und aber fur
""")


def passphrase(plain: str, at: int) -> list[Match]:
    """Match the words at `at`, if there are several and a word for a password stands before them."""
    before = max(at - 96, 0)
    key = _AFTER_ITS_KEY.regex.search(plain, max(at - 32, 0), at)
    if not key or ":param" in plain[max(at - 32, 0) : at] or not (found := _WORDS.regex.match(plain, at)):
        return []
    words = found[0].lower().split(" ")
    if _STARTS_A_LINE.regex.search(plain, before, at) and not _HAS_CODE(found[0]):
        is_whole = (
            _is_setting(words) if "=" in key[0] else _is_field(words, plain[found.end() : found.end() + 1])
        )
        if is_whole:
            return [Match(*found.span(), SECRET)]
    words = list(takewhile(lambda word: word not in _DESCRIBING and word not in _JOINING, words))
    phrase = " ".join(words)
    is_long_enough = len(words) > (1 if _HAS_DIGIT(phrase) else 2)
    if not is_long_enough or _HAS_CODE(phrase) or not _is_setting(words) or _opens_a_description(words[0]):
        return []
    return [Match(at, at + len(phrase), SECRET)]


def is_passphrase(quotation: str) -> bool:
    """Tell several words that were made up from a label or a message about a password."""
    words = quotation.split(" ")
    return len(words) > 2 and quotation.islower() and (_DESCRIBING | _JOINING).isdisjoint(words)


def _is_setting(words: list[str]) -> bool:
    return words[1] not in _PROGRAMS and _KEYWORDS.isdisjoint(words[1:])


def _is_field(words: list[str], following: str) -> bool:
    """Tell a value after a colon from a description, and from a remark after a password of one word."""
    is_remark = not words[0].isalpha() and words[1] in _JOINING
    is_sentence = following in (".", ",") or _opens_a_description(words[0])
    return not (is_remark or is_sentence) and _DESCRIBING.isdisjoint(words)


def _opens_a_description(word: str) -> bool:
    return word in ("a", "an", "the", "if") or (len(word) > 3 and word.endswith(("ed", "ly", "ing")))
