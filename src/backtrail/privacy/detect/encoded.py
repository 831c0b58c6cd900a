"""Finds text that is encoded as base64, which is how JSON holds bytes."""

import binascii
import codecs
import re

from backtrail.privacy.normalized_text import NormalizedText

# A preview may cut the string, and its ellipsis is folded to a tilde.
_WHOLE_STRING = re.compile(r'"([A-Za-z0-9+/]{12,100000}+={0,2})(?=\\*+"|(~))').finditer
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f]").search
_CONTINUATIONS = bytes(range(0x80, 0xC0))


def encoded_texts(view: NormalizedText) -> list[tuple[int, int, str]]:
    """Return the start, the end and the decoded text of each string that is base64 as a whole."""
    texts = []
    for found in _WHOLE_STRING(view.plain):
        over = len(found[1]) % 4
        if found[2] or not over:
            try:
                data = binascii.a2b_base64(found[1][: len(found[1]) - over])
                # A chunk of a stream may start or end inside a character.
                text = codecs.utf_8_decode(data[:3].lstrip(_CONTINUATIONS) + data[3:], "strict", False)[0]
            except ValueError:
                continue
            if not _CONTROLS(text):
                texts.append((*found.span(1), text))
    return texts
