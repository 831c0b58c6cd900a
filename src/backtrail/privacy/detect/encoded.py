"""Finds text that is encoded as base64, which is how JSON holds bytes."""

import binascii
import codecs
import re

from backtrail.privacy.normalized_text import NormalizedText

_LONGEST = 100_000
# It may be URL-safe, wrapped in lines, or cut by a preview's ellipsis, which is folded to a tilde. Asking for
# an early capital rules out most keys and ids.
_WHOLE_STRING = re.compile(
    r'"(?=[a-z\d+/_-]{0,15}+[A-Z])([\w+/-]{12,}+(?> ++\n[\w+/-]*+)*+=?=?(?: ++\n)?)(?=\\*+"|~)', re.ASCII
).finditer
_IS_BASE64 = re.compile(r"[\w+/-]{2,}+=?=?", re.ASCII).fullmatch
_STANDARD = str.maketrans("-_", "+/", " \n=")
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x1f]").search
_CONTINUATIONS = bytes(range(0x80, 0xC0))


def encoded_texts(view: NormalizedText) -> list[tuple[int, int, str]]:
    """Return the start, the end and the decoded text of each string that is base64 as a whole."""
    texts = []
    for found in _WHOLE_STRING(view.plain):
        if len(found[1]) <= _LONGEST and (data := _text_bytes(found[1])):
            try:  # a chunk of a stream may start or end inside a character
                text = codecs.utf_8_decode(data[:3].lstrip(_CONTINUATIONS) + data[3:], "strict", False)[0]
            except UnicodeDecodeError:
                continue
            texts.append((*found.span(1), text))
    return texts


def encoded_bytes(string: str) -> bytes:
    """Return the bytes that a string holds as base64, if they may be text in any encoding."""
    return _text_bytes(string) if _IS_BASE64(string) else b""


def _text_bytes(encoded: str) -> bytes:
    digits = encoded.translate(_STANDARD)
    data = binascii.a2b_base64(digits[: len(digits) - (len(digits) % 4 == 1)] + "==")
    return b"" if _CONTROLS(data) else data
