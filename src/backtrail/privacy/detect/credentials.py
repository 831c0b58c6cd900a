"""Credentials that show what they are, and the two things an @ can end: a password or a mailbox."""

import re
from collections.abc import Iterable

from backtrail.privacy.detect.match import SECRET, Detector, Match, shape
from backtrail.privacy.normalized_text import NormalizedText

_DOMAIN = re.compile(r"(?:[A-Za-z0-9-]{1,63}+\.){1,12}(?!png\b|jpe?g\b|webp\b|svg\b)[A-Za-z]{2,24}").match
_MAILBOX_BACKWARDS = re.compile(r"[\w.%+'-]*\w", re.ASCII).match
_URL_PASSWORD = re.compile(r'://[^\s:/"]{0,128}+:(?!\d{1,5}[/?])([^\s"\x01]{1,256})@').match
_PRIVATE_KEY = re.compile(
    r'-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?:[^"-]|-(?!----))*+(?:-----END [A-Z ]{0,40}-----)?'
).match
_SPELT_OUT = shape(
    "email",
    " at | malpa ",
    r"\b[\w.+-]{1,64} ?[\[(](?i:at|malpa)[\])] ?"
    r"(?:[\w-]{1,63}(?:\.| ?[\[(](?i:dot|kropka)[\])] ?)){1,4}[A-Za-z]{2,24}",
    back=70,
)
_LONGEST_MAILBOX = 128


def _at_sign(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    plain = view.plain
    if at < view.reached.get(_at_sign, 0):
        return ()
    scheme = plain.rfind("://", max(at - 400, 0), at)
    if scheme >= 0 and (password := _URL_PASSWORD(plain, scheme)) and password.end() > at:
        view.reached[_at_sign] = password.end()
        return (Match(*password.span(1), SECRET),)
    domain = _DOMAIN(plain, end)
    mailbox = domain and _MAILBOX_BACKWARDS(plain[max(at - _LONGEST_MAILBOX, 0) : at][::-1])
    return (Match(at - mailbox.end(), domain.end(), "email", True),) if domain and mailbox else ()


def _spelt_out_email(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    return _SPELT_OUT.detect(view, at, end) if view.plain[at - 1] in "[(" else ()


def _private_key(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    """To its last line, or as far as it goes if it was cut short."""
    found = _PRIVATE_KEY(view.plain, max(at - 5, 0))
    return (Match(*found.span(), SECRET, True),) if found else ()


def _is_random(text: str) -> bool:
    """Tells a token from the next word of a sentence, or a name in code."""
    tail = text[3:]
    return any(map(str.isdigit, tail)) or not (tail.islower() or tail.isupper()) or len(tail) > 32


DETECTORS = [
    Detector(["@"], _at_sign),
    Detector(_SPELT_OUT.triggers, _spelt_out_email),
    shape(SECRET, " sk | rk ", r"(?:sk-|[sr]k_)[\w-]{8,}+", lambda key: _is_random(key) or len(key) > 18),
    shape(
        SECRET,
        " ghp | gho | ghu | ghs | ghr | github pat | glpat | hf | npm | gsk | whsec | pypi "
        "| xai | pplx | tvly ",
        r"(?:gh[pousr]_|github_pat_|glpat-|hf_|npm_|gsk_|whsec_|pypi-|xai-|pplx-|tvly-)[\w-]{16,}+",
        _is_random,
    ),
    shape(SECRET, " bt ", r"bt_[0-9a-f]{48}(?:\.[A-Z2-7]++)?"),  # our own tokens
    shape(SECRET, " xox| xapp ", r"(?:xox[a-z]|xapp)-[\w-]{10,}+"),
    shape(SECRET, " akia| asia", r"A[KS]IA[A-Z0-9]{16}\b"),
    shape(SECRET, " aiza| ya00 | sg ", r"AIza[\w-]{30,}+|ya29\.[\w.-]{20,}+|SG\.[\w-]{16,}+\.[\w-]{16,}+"),
    shape(SECRET, " eyj", r"(?<![\w-])eyJ[\w-]{6,}+(?:\.[\w-]*+){1,3}\.[\w-]*+"),
    shape(SECRET, " bearer ", r"(?i:bearer) +(?P<value>[\w.~+/-]{6,}+=*)", _is_random, by_shape=False),
    shape(SECRET, " basic ", r"Basic +(?P<value>(?=\w*[a-z]\w?[A-Z0-9])(?:[A-Za-z0-9+/=]{4}){3,}+)(?![\w-])"),
    shape(SECRET, "hooks slack com", r"hooks\.slack\.com/services/(?P<value>[\w/]{16,}+)"),
    shape(SECRET, " sig ", r"(?<=[?&])sig=(?P<value>[\w+/=-]{16,}+)"),
    Detector(["     begin "], _private_key),
]
