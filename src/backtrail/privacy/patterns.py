"""Lists the spellings in which a value that was found once may appear again."""

import html
import json
import re
import string
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal
from urllib.parse import quote

import msgspec
from msgspec import Struct

from backtrail.privacy.canonical import NUMBERS, spelling
from backtrail.privacy.detect.dates import parse_date, spellings
from backtrail.privacy.detect.inflection import SUFFIX, declensions
from backtrail.privacy.detect.lexicon import WordClass, look_up
from backtrail.privacy.detect.match import SECRET, Match, word_set
from backtrail.privacy.detect.weights import NO_NAMES, weigh
from backtrail.privacy.letters import Letters
from backtrail.privacy.normalized_text import (
    JSON_ESCAPE,
    MASKED,
    NormalizedText,
    embedded_json,
    fold,
    quoted,
    viewed,
)

FREE_TEXT = (SECRET, "private")  # the kinds of value that can have any shape

_AS_PATTERN = bytes.maketrans(f"{string.ascii_uppercase}+".encode(), f"{string.ascii_lowercase} ".encode())
# A caseless script's vowel signs are folded to small letters or a tilde.
_NAME_WORDS = re.compile(r"[a-z]{2,}|[\x80-\xff][\x80-\xffa-z~]+").findall
_IN_A_NAME = frozenset(string.ascii_letters + string.digits + MASKED)
_IN_A_WORD = _IN_A_NAME | {"_"}
_PART_OF_IDS = ("user", "phone", "birth_date")  # as in whatsapp_14155552671
_TIME_OF_DAY = re.compile(r"(?<=-\d\d)T\d\d:").match
_WORD = re.compile("[A-Za-z0-9_-]{1,2000}").match
# Printable and unescaped, and neither a word nor a number nor a URL, which other text may start with too.
_IS_DISTINCTIVE = re.compile(r"(?![A-Za-z][a-z]*$|\d+$|.*://)[!-\[\]-~]+").fullmatch
# Unlike a header or a UUID, whose parts may be those of other ids too.
_IS_LIKE_A_PASSWORD = re.compile(r"(?![\w.-]*$)(?:\S{,64}|.{,32})", re.DOTALL).fullmatch
_CODES = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{6,}", re.ASCII).findall
_COOKIE_VALUES = re.compile(
    r"(?:^|; )(?i:[\w.-]{0,40}?(?:sess|sid|token|auth|jwt|csrf)[\w.-]{0,40})=([\w.+/=-]{12,}+)", re.ASCII
).findall
_USERNAME = re.compile(r"(?=.{4,64}$)[^\W\d_]++(?>[._-][^\W\d_]++)*+\d{0,4}").fullmatch
_LETTERS = re.compile("[A-Za-z]{0,8}").match
_IN_AN_ID = re.compile(r"[\w.-]{0,40}?\d").match
_IS_A_HOUSE = re.compile(
    r"(?i).*\w (?:house|cottage|farm|lodge|manor|hall|barn|mill|villa|building)"
).fullmatch
_POSTCODES = re.compile(
    r"(?<![\w-])(?:\d{5,6}|\d\d-\d{3}|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d)\b", re.ASCII
).findall
_ISO_DAY = re.compile(r"[12]\d{3}-\d\d-\d\d").fullmatch
_SEPARATORS = [str.maketrans(",.", marks) for marks in (",.", ".,", " ,", " .")]  # of thousands and of cents
_AMOUNT = re.compile(
    r"(?:[$€£]|[A-Z]{3} )?([1-9](?:[0-9]{0,11}|[0-9]{0,2}(?:,[0-9]{3}){1,3})(?:\.[0-9]{1,2})?)(?: [A-Z]{3})?"
).fullmatch
# What a private field holds when it has no value, and the words that messages are built from.
_SAYS_NOTHING = word_set("""
    none null true false yes n/a unknown missing empty hidden redacted required optional invalid expired
    revoked default string password secret bearer token the and text type role name user tool assistant
    system function arguments content message error success result
""")
_SHORTEST_ANYWHERE = 5
_FEWEST_DIGITS = 4
_SHORTEST_HALF = 12
_FEWEST_LETTERS, _LETTERS_ANYWHERE = 6, 8
_MAY_BE_ESCAPED = re.compile(r"[\\%&']").search  # in a snapshot, a quote or a line break has a backslash too
_LONGEST = 2000
_PIECES = re.compile(r".{200,400}\Z|.{200}", re.DOTALL).findall  # of a longer value


class KnownValue(Struct, frozen=True):
    kind: str
    match: Literal["anywhere", "word", "name", "declined", "start", "end", "letters"]
    spelling: str | None = None  # where the matched text would not give it

    @property
    def rank(self) -> int:
        """Priority of a known value. The higher one wins a conflict and is evicted last."""
        return 3 if self.kind == SECRET else 2 if self.kind == "private" else self.match != "declined"

    def confirm(self, plain: str, start: int, end: int) -> Match | None:
        if self.match == "letters":  # a short one could also be made of the ends of other words
            is_whole = _is_boundary(plain, start) and _is_boundary(plain, end)
            fits = is_whole or len(Letters(as_pattern(plain[start:end])).text) >= _LETTERS_ANYWHERE
            return Match(start, end, self.kind, spelling=self.spelling) if fits else None
        if self.match == "anywhere":
            return Match(start, end, self.kind, spelling=self.spelling)
        if self.match == "start":
            return Match(start, end + len(rest[0] if (rest := _WORD(plain, end)) else ""), self.kind)
        if self.match == "end":
            before = _WORD(plain[max(start - _LONGEST, 0) : start][::-1])
            return Match(start - len(before[0] if before else ""), end, self.kind)
        in_a_word = _IN_A_WORD if self.match == "word" and self.kind not in _PART_OF_IDS else _IN_A_NAME
        if not _is_boundary(plain, start, in_a_word):
            return None
        last = end if self.match == "word" else _end_of_name(plain, start, end, self.match == "declined")
        if last and (_is_boundary(plain, last, in_a_word) or _TIME_OF_DAY(plain, last)):
            return Match(start, last, self.kind, spelling=self.spelling)
        # A value of another kind may have taken the place of a name that is spelt the same.
        if self.match != "declined" and (last := _end_of_declined(plain, start, end)):
            return Match(start, last, "name")
        return None


Patterns = dict[bytes, KnownValue]
Hit = tuple[bytes, KnownValue, int, int]  # a pattern, its value, and its start and end in a text
_NAME, _DECLINED, _WHOLE_NAME = (
    KnownValue("name", "name"),
    KnownValue("name", "declined"),
    KnownValue("name", "word"),
)


def as_pattern(plain: str) -> bytes:
    """Normalise a text for comparison: lower case, and a space for a query string's plus sign."""
    return plain.encode("latin-1").translate(_AS_PATTERN)


def _is_boundary(plain: str, at: int, in_a_word: frozenset[str] = _IN_A_NAME) -> bool:
    return not (at and plain[at - 1] in in_a_word and plain[at : at + 1] in in_a_word)


def _end_of_declined(plain: str, start: int, end: int) -> int:
    """Return where a Polish case of the name ends that only adds an ending to it, or 0."""
    word = plain[start:end].lower()
    for form in _declined(word) if word.isalpha() else ():
        is_there = len(form) > len(word) and plain[start : start + len(form)].lower() == form
        last = _end_of_name(plain, start, start + len(form), True) if is_there else 0
        if last and _is_boundary(plain, last):
            return last
    return 0


def _end_of_name(plain: str, start: int, end: int, is_declined: bool) -> int:
    """Return where the name ends, or 0 if it is not a name: the airport MIA, "will", the id mia_li_3668."""
    word = plain[start:end]
    if is_declined and _is_word(word):
        return 0
    if not word.isascii():
        return end
    suffix = letters[0] if (letters := _LETTERS(plain, end)) else ""
    if suffix and not (len(word) > 3 and SUFFIX.fullmatch(suffix.lower()) and not _is_word(word + suffix)):
        return 0
    if word.islower():
        fits = len(word) > 2 and not _is_word(word) and not _is_polish(word) and not _IN_AN_ID(plain, end)
    elif word.isupper():
        fits = len(word) > 3
    else:
        fits = not (WordClass.PLACE in look_up(word.lower()) and plain[end + 1 : end + 2].isdigit())  # May 20
    return end + len(suffix) if fits else 0


def _is_word(text: str) -> bool:
    return WordClass.ENGLISH in look_up(text.lower())


def _is_polish(word: str) -> bool:
    """Return whether it is an ordinary Polish word, like "marka", and not mainly a name, like "kowalski"."""
    flags = look_up(word)
    return WordClass.POLISH in flags and (
        WordClass.DECLINED in flags or not flags & (WordClass.COMMON_GIVEN | WordClass.COMMON_SURNAME)
    )


@lru_cache(maxsize=4096)
def patterns_of(kind: str, text: str) -> Patterns:
    """Return the patterns by which to find a detected value again. A very common value has none."""
    plain = fold(text)
    if len(plain) > _LONGEST:
        pieces = _PIECES(text) if kind in FREE_TEXT else ()
        return {form: value for piece in pieces for form, value in patterns_of(kind, piece).items()}
    if kind == "name":
        return _of_name(plain) | (_of_name(fold(text.replace("ß", "ss"))) if "ß" in text else {})
    forms: list[str] = []
    canonical = spelling(kind, text)
    if kind == "birth_date":
        forms = spellings(day) if (day := parse_date(plain)) and day.year > 1000 else []
    elif kind == "phone" or kind in NUMBERS:
        forms = [plain, fold(canonical[1:])] if _is_distinctive_number(plain) else []
        if kind in NUMBERS and len(canonical) > _FEWEST_LETTERS:  # so that it is found in any grouping
            spelt = KnownValue(kind, "letters", canonical)
            return {Letters(as_pattern(form)).text: spelt for form in forms}
    elif kind == "address":
        lines = (plain, *re.split("[,\n]", plain))
        forms = [line.strip() for line in lines if _is_street(line) or _IS_A_HOUSE(line)]
        forms += [plain] if len(plain.split()) > 3 else []
        forms += _POSTCODES(plain)
    elif not _is_common(fold(bare := canonical if kind == SECRET else text), kind):
        anywhere = len(bare) > 7 and not _is_word(bare)
        value = KnownValue(kind, "anywhere" if anywhere else "word", canonical)
        whole = KnownValue(kind, "word", canonical)
        rewritten = {as_pattern(form): whole for form in _rewritten(bare)} if kind == "private" else {}
        parts = _parts_of_credential(bare) if kind == SECRET else {}
        return rewritten | parts | _in_any_escaping(bare, value)
    whole = KnownValue(kind, "word", None if kind == "address" else canonical)
    return {as_pattern(form).strip(): whole for form in forms}


def _parts_of_credential(text: str) -> Patterns:
    """Return the patterns of a credential's halves, and of the codes between its punctuation marks.

    They find one that was cut short, escaped in an unknown way, or taken apart as an answer's figures are.
    """
    codes = _CODES(text) if _IS_LIKE_A_PASSWORD(text) else []
    codes += _COOKIE_VALUES(text)
    patterns = {as_pattern(code): KnownValue(SECRET, "word") for code in codes}
    if (half := max(_SHORTEST_HALF, len(text) // 2)) < len(text):
        if _IS_DISTINCTIVE(text[:half]):
            patterns[as_pattern(text[:half])] = KnownValue(SECRET, "start")
        if _IS_DISTINCTIVE(text[-half:]) and "://" not in text:  # a host or a database may end other text
            patterns[as_pattern(text[-half:])] = KnownValue(SECRET, "end")
    return patterns


def patterns_of_start(start: str, whole: KnownValue) -> Patterns:
    """Return the pattern of a value's start at which a stream broke off, unless it is mere words."""
    start = start.rstrip()
    if whole.kind == SECRET:
        is_telling, value = bool(_IS_DISTINCTIVE(start)), KnownValue(SECRET, "word")
    else:
        is_telling = not all(word.isalpha() and _is_word(word) for word in start.strip(".,").split())
        value = KnownValue(whole.kind, "word", whole.spelling)
    return {as_pattern(start): value} if is_telling and len(start) >= _FEWEST_LETTERS else {}


def _is_distinctive_number(text: str) -> bool:
    digits = sum(map(str.isdigit, text))
    return digits > 5 or (digits > 1 and digits + sum(map(str.isalpha, text)) > 5)


def _is_street(line: str) -> bool:
    """Return whether the line is a street or a British postcode. A town may be a flight's destination."""
    return any(map(str.isdigit, line)) and sum(map(str.isalpha, line)) >= 3


def _rewritten(text: str) -> list[str]:
    """Return the ways in which an answer writes a number or a date from a record."""
    if not (amount := _AMOUNT(text)):
        return spellings(day) if _ISO_DAY(text) and (day := parse_date(text)) else []
    number = float(amount[1].replace(",", ""))
    places = [digits for digits in (2, 1, 0) if round(number, digits) == number]
    english = [f"{number:{comma}.{digits}f}" for comma in (",", "") for digits in places]
    distinctive = [form for form in english if sum(map(str.isdigit, form)) >= _FEWEST_DIGITS]
    return [form.translate(marks) for form in distinctive for marks in _SEPARATORS]


def _is_common(text: str, kind: str) -> bool:
    """Return whether a value would turn up in other text by chance.

    A credential or a field that the agent's author named is looked for even if it is an ordinary word.
    """
    if text.isdigit():
        return len(text) < (_FEWEST_DIGITS if kind in FREE_TEXT else 6)
    if kind == "private":
        return len(text) < 3 or text.lower() in _SAYS_NOTHING
    if kind == SECRET:
        return len(text) < 4 or text.lower() in _SAYS_NOTHING
    return len(text) < 4 or (text.isalpha() and text.islower() and _is_word(text))


def _of_name(plain: str) -> Patterns:
    whole = as_pattern(plain)  # `str.lower` would change the letters of a caseless script too
    words = [word for word in _NAME_WORDS(whole.decode("latin-1")) if word not in NO_NAMES]
    if len(words) > 6:
        return {}
    words = [word for word in words if not word.isascii() or weigh(word).later]
    # A case that only adds an ending is found through the name itself.
    forms = [form for word in words for form in _declined(word) if not form.startswith(word)]
    patterns = {form.encode("latin-1"): _DECLINED for form in forms}
    patterns |= {word.encode("latin-1"): _NAME for word in words}
    if not plain.isascii() and len(parts := whole.split()) > 1:  # a surname may be a single character
        orders = (parts, parts[::-1])
        patterns |= {joint.join(order): _WHOLE_NAME for joint in (b"", b" ") for order in orders}
    if len(words) < 2:
        return patterns
    # As in a file's name. In lower case, a word of the dictionary would not be found by itself.
    joints = ("", "_", ".") if any(map(_is_word, words)) else ("",)
    patterns |= {joint.join(words).encode("latin-1"): _NAME for joint in joints}
    slugs = ("-".join(order).encode("latin-1") for order in (words, words[::-1]))  # a number may follow one
    return patterns | dict.fromkeys((whole, *slugs), _WHOLE_NAME)


@lru_cache(maxsize=4096)
def _declined(word: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(declensions(word)))


def patterns_of_sensitive(value: str) -> Patterns:
    """Return the patterns of a value that the agent's author named. It is masked however common it is."""
    text = viewed(value).strip()
    match: Literal["anywhere", "word"] = "anywhere" if len(text) >= _SHORTEST_ANYWHERE else "word"
    exact = _in_any_escaping(text, KnownValue("private", match, spelling("private", text)))
    return patterns_of_letters("private", text, quoted(value).decode()) | exact


def is_username(user: str) -> bool:
    """Return whether a run's user is spelled like a person's name, and not like a record's id or a role."""
    return bool(_USERNAME(user)) and not all(map(_is_word, _NAME_WORDS(fold(user).lower())))


def patterns_of_letters(kind: str, text: str, raw: str) -> Patterns:
    """Return the patterns of a free text's letters and digits, if its punctuation is likely to change.

    A model respells a field such as "type_2_diabetes", and groups the digits of a code. What a backslash or a
    percent sign means depends on the text around it. `raw` is how a snapshot spells the text.
    """
    may_change = _MAY_BE_ESCAPED(raw) or (text.isdigit() if kind == SECRET else not text.isalpha())
    if len(text) > _LONGEST or not may_change:
        return {}
    forms = {Letters(as_pattern(fold(form))).text for form in (text, JSON_ESCAPE.sub(" ", raw))}
    value = KnownValue(kind, "letters", spelling(kind, text))
    return {form: value for form in forms if len(form) >= _FEWEST_LETTERS}


def _in_any_escaping(text: str, known: KnownValue) -> Patterns:
    """Return a text's patterns at each level of escaping, which changes quotes, backslashes and newlines."""
    forms = {text, re.sub(r" \s+", " ", text)}  # how many blanks a backslash leaves depends on the escaping
    if re.search(r"[\\\n\t]", text):
        bare = re.sub(r"\\(.)| *(\n)| *(\t)", lambda found: found[found.lastindex or 0], text)
        forms |= {
            *map(viewed, (repr(bare)[1:-1], ascii(bare)[1:-1], quote(bare), html.escape(bare))),
            *_long_lines(bare),
        }
        if compact := embedded_json(bare):  # as a tool's reply is shown
            forms |= {NormalizedText(compact).text, viewed(compact.decode())}
        for _ in range(3):
            forms |= {viewed(bare), viewed(json.dumps(bare)[1:-1])}
            bare = msgspec.json.encode(bare).decode()[1:-1]
    return {pattern: known for form in forms if (pattern := as_pattern(fold(form)).strip(b" \x01"))}


def _long_lines(text: str) -> Iterator[str]:
    return (line for line in map(str.strip, text.split("\n")) if len(line) >= _SHORTEST_ANYWHERE)
