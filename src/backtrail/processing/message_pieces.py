"""Splits a message into the pieces that other values repeat, so that each is scanned once.

A tool's reply is in the tool's span, and again in the message that gives it to the model. A model's words and
calls are in its response, and again in the next history. What is left of a message without them, its
skeleton, is nearly always the same.
"""

import re
from typing import Any, NamedTuple

from backtrail.privacy.normalized_text import embedded_json
from backtrail.trace.raw import Snapshot
from backtrail.trace.values import encode

_CONTAINER, _TEXT, _OBJECT, _ID, _COUNT = 1, 2, 4, 8, 16
# What may stand under each key. No other is entered: it could be a label, as in {"password": {"text": "…"}}.
_HOLDS = {
    **dict.fromkeys(("choices", "candidates", "generations", "message", "parts", "kwargs"), _CONTAINER),
    **dict.fromkeys(("tool_calls", "function"), _CONTAINER),
    **dict.fromkeys(("content", "output"), _CONTAINER | _TEXT),
    **dict.fromkeys(("arguments", "response", "result"), _TEXT | _OBJECT),
    **dict.fromkeys(("args", "input"), _OBJECT),
    **dict.fromkeys(("id", "call_id", "tool_call_id", "tool_use_id"), _ID),
    **dict.fromkeys(("created", "created_at", "usage"), _COUNT),
    "text": _TEXT,
}
_ARE_COUNTS = re.compile(
    rb'[0-9]{1,10}|\{(?>"\w+_(?:tokens|details)":(?:[0-9]{1,8}|null)?|[{},])*+'
).fullmatch
is_generated_id = re.compile(
    r"(?:chatcmpl|call|toolu|tooluse|srvtoolu|msg|resp|fc|rs)[-_](?=(?:[A-Z0-9]*+[a-z]){3})[A-Za-z0-9]{20,64}"
).fullmatch
"""Tells an id that a provider drew at random, which holds nothing to mask."""
_MAX_PIECES = 40
_LARGEST_SKELETON = 2**16  # a larger one holds the bulk, such as an image, and would only be a second copy
_LONGEST_ID = 200
_PLACEHOLDER = "x"  # a word, so that the skeleton's scan shows whether the user's settings name its key


class MessagePieces(NamedTuple):
    skeleton: Snapshot
    contents: list[Snapshot]
    ids: list[str]


def split_message(message: Any) -> MessagePieces | None:
    """Return the pieces of a message or a response, or None if it must be scanned whole."""
    if type(message) not in (dict, list):
        return None
    contents: list[Snapshot] = []
    ids: list[str] = []
    skeleton = _skeleton(message, contents, ids)
    # Several texts may be the chunks of a stream, which have to be joined.
    if len(contents) + len(ids) > _MAX_PIECES or [piece[0] for piece in contents].count(ord('"')) > 1:
        return None
    rest = encode(skeleton)
    return MessagePieces(rest, contents, ids) if len(rest) <= _LARGEST_SKELETON else None


def _skeleton(node: Any, contents: list[Snapshot], ids: list[str]) -> Any:
    if type(node) is list:
        return [_skeleton(item, contents, ids) for item in node]
    if type(node) is not dict:
        return node
    skeleton = node.copy()
    for key in filter(_HOLDS.__contains__, node):
        part, holds = node[key], _HOLDS[key]
        kind = type(part)
        if kind is str and holds & _TEXT and part:
            contents.append(embedded_json(part) or encode(part))
        elif kind is str and holds & _ID and len(part) <= _LONGEST_ID:
            if not is_generated_id(part):
                ids.append(part)
        elif kind is dict and holds & _OBJECT:
            contents.append(encode(part))
        elif not (holds & _COUNT and _ARE_COUNTS(encode(part))):
            if holds & _CONTAINER and kind in (dict, list):
                skeleton[key] = _skeleton(part, contents, ids)
            continue
        skeleton[key] = _PLACEHOLDER
    return skeleton
