"""Finds text that is encoded as base64, which is how JSON holds bytes."""

import binascii
import re
from collections.abc import Iterator

from backtrail.privacy.normalized_text import NormalizedText

_WHOLE_STRING = re.compile(r'"([A-Za-z0-9+/]{12,100000}+={0,2})(?=\\*+")').finditer
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f]").search


def encoded_texts(view: NormalizedText) -> Iterator[tuple[int, int, str]]:
    """Yield the start, the end and the decoded text of each string that is base64 as a whole."""
    for found in _WHOLE_STRING(view.plain):
        if len(found[1]) % 4 == 0:
            try:
                text = binascii.a2b_base64(found[1]).decode()
            except ValueError:
                continue
            if not _CONTROLS(text):
                yield *found.span(1), text
