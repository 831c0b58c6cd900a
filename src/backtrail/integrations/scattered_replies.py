"""Recognises a model's reply in a stream whose framing is unknown, or that mixes several calls' tokens.

Stored as it was sent, such a stream would hold each private value in pieces that no search can find.
"""

import re
from collections.abc import Sequence

from backtrail.trace.raw import RawSpan
from backtrail.trace.values import decode

_AROUND_A_TOKEN = re.compile(r"""['"<>]""").split
_NO_LETTERS = re.compile(r"\\+[nrt]|[\W_]")
_UNICODE_ESCAPE = re.compile(r"\\+u([0-9a-f]{4})")
_PASSAGES = re.compile(r"(?s).{12}").findall
_MOST_PASSAGES = 40
_MOST_PLACES = 8  # a key of the framing may read like the reply's next letters, so several places are tried


def scattered_replies(pieces: Sequence[str], turns: Sequence[RawSpan]) -> str | None:
    """Return the replies that the pieces spell, one after another, if one of them is torn apart."""
    if len(pieces) < 2 or not turns:
        return None
    from backtrail.llm.messages import read_reply

    sent = "".join(pieces)
    outputs = (decode(turn.output) for turn in turns if type(turn.output) is bytes)
    replies = [text for output in outputs if (text := read_reply(output).text)]
    if not (torn := [reply for reply in replies if _is_torn(reply, sent)]):
        return None
    parts = (part for piece in pieces for part in {piece: None} | dict.fromkeys(_AROUND_A_TOKEN(piece)))
    tokens = list(filter(None, map(_letters, parts)))
    spelled = [reply for reply in replies if _is_spelled(_letters(reply), tokens)]
    return "\n".join(spelled) if any(reply in spelled for reply in torn) else None


def _is_torn(reply: str, sent: str) -> bool:
    """Tell a reply whose tokens stand apart from one to which the handler has added a link or a mark."""
    passages = _PASSAGES(reply)[:_MOST_PASSAGES]
    return 2 * sum(passage not in sent for passage in passages) > len(passages)


def _letters(text: str) -> str:
    return _NO_LETTERS.sub("", _UNICODE_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text))


def _is_spelled(letters: str, tokens: list[str]) -> bool:
    """Tell whether some of the tokens, in their order, make up these letters."""
    places = [0]
    for token in tokens:
        if further := [place + len(token) for place in places if letters.startswith(token, place)]:
            places = sorted({*places, *further})[-_MOST_PLACES:]
    return bool(letters) and places[-1] == len(letters)
