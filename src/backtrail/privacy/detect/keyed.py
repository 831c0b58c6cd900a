"""Values found by what stands before them: a key in JSON, a repr or `Key: value` text, or a cue word."""

import re
from collections.abc import Iterable, Iterator

from backtrail.privacy.detect.containers import contained, end_of_string
from backtrail.privacy.detect.finding import ALLOWED, SECRET, Detector, Finding, Pattern
from backtrail.privacy.detect.labels import NEAR, Label, Labels
from backtrail.privacy.detect.lexicon import Is, look_up
from backtrail.privacy.detect.names import RUN, is_person
from backtrail.privacy.detect.tables import column_under
from backtrail.privacy.detect.values import value_of
from backtrail.privacy.view import View

# From inside a key to its value: the rest of the key, its closing quote, and the sign between the two.
_REST_OF_KEY = re.compile(
    r"""([\w.-]{0,40}+(?: [A-Za-z(][A-Za-z.()/]{0,19}+){0,3}+)(\\*+["'])?[*\]]{0,2}+ {0,8}+"""
    r"""(:=?|=>?|>|\|)\*{0,2}+[ \t]{0,40}+""",
    re.ASCII,
).match
_KEY_BACKWARDS = re.compile(r"[\w.-]*+(?: [A-Za-z]{1,20}+){0,2}", re.ASCII).match
_OPENING = re.compile(r"""[bu]?(\\*+"|')|([\[{]|\((?=')|[A-Z]\w{1,30}\((?=\w*[='])) ?""").match
_NUMBER = re.compile(r"-?\d[\d.eE+-]*+(?= ?[,}\])]|\s|$)").match
_UP_TO_NEXT_FIELD = r"""(?:(?![,.]? [\w-]+ ?[:=])[^\n\t"\\;|&<>{}\[\]\x01]){1,160}(?<![\s,.')])"""
_UNQUOTED = {
    SECRET: Pattern(r"""(?:(?i:bearer|basic|token|digest) +)?[^\s"'\\&<\x01]{1,8192}+"""),
    "name": Pattern(
        rf"(?:[A-Z]\. ?)*{RUN}(?:, {RUN}(?=\s*[\n\"]))?|[a-z]++(?:[ +][a-z]++)?(?= *[\n,;&\"<|])"
    ),
    "address": Pattern(_UP_TO_NEXT_FIELD),
    "private": Pattern(rf"(?=[^,]){_UP_TO_NEXT_FIELD}"),
    ALLOWED: Pattern(r'[^\s",;&\\]+'),
}
_SPOKEN_SECRET = Pattern(
    r"""\w{0,3} (?:is|was|to|jest) ['`]?((?=\S{0,64}[\d!#$%*@])[^\s"'`\\\x01]{4,64})(?<![.,])"""
)
_ENDS_A_CUE = Pattern(
    r'["\x01]|[a-z]{4}[.!?]\s|\n\s*\n|\b(?i:order|invoice|ticket|booking|ref|zamowi|faktur|siparis|kwot|amount)'
)
_IS_CODE = re.compile(r"[A-Za-z_.]+[(\[]|(?:os|self|args|config|settings)\.|\$[A-Z_{(]").match
_CUE_REACH = 48


def detectors(labels: Labels) -> Iterator[Detector]:
    def detector(trigger: str, cue: str) -> Detector:
        def detect(view: View, at: int, end: int) -> Iterable[Finding]:
            plain = view.plain
            rest = _REST_OF_KEY(plain, end)
            if (not rest or rest[3] == "|") and (column := column_under(plain, at, end, labels)) is not None:
                return column
            if rest:
                before = _KEY_BACKWARDS(plain[max(at - 48, 0) : at][::-1])
                label = labels.of(plain[at - (before.end() if before else 0) : rest.end(1)])
                if label is None:
                    return ()
                if (found := _assigned(plain, rest, label, labels)) or rest[2]:
                    return found
            return _cued(plain, at, end, cue)

        return Detector([trigger], detect)

    return (detector(trigger, label.kind) for trigger, label in labels.triggers().items())


def _assigned(plain: str, key: re.Match[str], label: Label, labels: Labels) -> list[Finding]:
    at, key_quote = key.end(), key[2]
    opening = _OPENING(plain, at)
    if opening and (quote := opening[1]):
        start = opening.end()
        # After a bare key, as in `"Your name:"`, the quote may well close the string that holds it.
        if not key_quote and (quote == '"' or plain[start : start + 1] in ",}]"):
            return []
        return value_of(label, plain, start, end_of_string(plain, start, quote)[0])
    if opening:
        depth = len(key_quote) if key_quote and key_quote != "'" else 2
        return list(contained(plain, at, label, labels, depth))
    if key_quote:
        number = _NUMBER(plain, at)
        return value_of(label, plain, *number.span()) if number else []
    found = (lazy := _UNQUOTED.get(label.kind) or NEAR.get(label.kind)) and lazy.regex.match(plain, at)
    if not found:
        return []
    text = found[0].rstrip(",;.)") if label.kind == SECRET else found[0]
    plausible = _is_plausible(label.kind, text, in_prose=key[3] != "=")
    return value_of(label, plain, at, at + len(text)) if plausible else []


def _is_plausible(kind: str, text: str, *, in_prose: bool) -> bool:
    """With no quotes to mark it, what follows a key may be just more of the sentence, or code."""
    if kind == SECRET:
        is_word = in_prose and text.isalpha() and look_up(text.lower()) & (Is.ENGLISH | Is.POLISH)
        return not (is_word or _IS_CODE(text))
    if kind == "address":
        return any(map(str.isdigit, text)) or (text.istitle() and text.count(" ") < 3)
    return kind != "name" or is_person(text.replace("+", " "), expected=True)


def _cued(plain: str, at: int, end: int, kind: str) -> list[Finding]:
    """A value of the right shape a few words after a cue: "my phone number is 510070905"."""
    if (kind != SECRET and kind not in NEAR) or plain[at - 1].isalpha():
        return []
    if kind == SECRET:
        found = _SPOKEN_SECRET.regex.match(plain, end)
        return [Finding(*found.span(1), kind)] if found else []
    found = NEAR[kind].regex.search(plain, end, end + _CUE_REACH + 48)
    if not found or found.start() > end + _CUE_REACH or _ENDS_A_CUE.regex.search(plain, end, found.start()):
        return []
    return [Finding(*found.span(), kind)]
