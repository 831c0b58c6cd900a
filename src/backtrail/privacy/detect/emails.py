"""Finds what an @ sign is part of: an email address, or a password in a URL."""

import re
from collections.abc import Iterable

from backtrail.privacy.detect.match import SECRET, Detector, Match, shape
from backtrail.privacy.normalized_text import NormalizedText

_DOMAIN = re.compile(r"(?:[A-Za-z0-9-]{1,63}+\.){1,12}(?!png\b|jpe?g\b|webp\b|svg\b)[A-Za-z]{2,24}").match
_MAILBOX_BACKWARDS = re.compile(r"[\w.%+'-]*\w", re.ASCII).match
_URL_PASSWORD = re.compile(r'://[^\s:/"]{0,128}+:(?!\d{1,5}[/?])([^\s"\x01]{1,256})@').match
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


DETECTORS = [Detector(["@"], _at_sign), Detector(_SPELT_OUT.triggers, _spelt_out_email)]
