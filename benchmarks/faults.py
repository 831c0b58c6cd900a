"""Plants one fault in a transcript of OpenAI chat messages, and says at which turn.

A changed argument is also changed in the call's reply, as a real tool would echo it, so the reply gives
nothing away. Nothing here uses Backtrail's own reading of ids and figures.
"""

import json
import re
import string
from copy import deepcopy
from datetime import date, timedelta

_ARGUMENT = re.compile(r'"(\w+)": ?"([^"]+)"')
_SUM = re.compile(r"(?i)\b(?:total|difference|refund)\b[^.$\n]*\$([\d,]*\d)")
_WORDS = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_COUNT = re.compile(
    rf"\b([2-9]|{'|'.join(_WORDS[:-1])}) (?:[a-z-]+ ){{0,2}}?(?:passenger|reservation|flight|option|bag)s\b"
)


def _turn(messages, place):
    return sum(message["role"] == "assistant" for message in messages[: place + 1])


def _arguments(messages, wanted):
    for place, message in enumerate(messages):
        for call in (message.get("tool_calls") or [])[:1]:
            found = _ARGUMENT.findall(call["function"]["arguments"])
            yield from ((place, key, value) for key, value in found if wanted(key, value))


def _is_id(key, _):
    return key.endswith(("_id", "_number"))


def _swapped(messages, place, old, new):
    messages = deepcopy(messages)
    function = messages[place]["tool_calls"][0]["function"]
    function["arguments"] = function["arguments"].replace(f'"{old}"', f'"{new}"', 1)
    for reply in messages[place + 1 : place + 2]:
        reply["content"] = reply["content"].replace(old, new)
    return messages, _turn(messages, place)


def made_up_id(messages, random):
    if options := list(_arguments(messages, _is_id)):
        place, _, old = random.choice(options)
        tail = "".join(
            random.choice(string.digits if char.isdigit() else string.ascii_uppercase) for char in old[-4:]
        )
        return _swapped(messages, place, old, old[:-4] + tail)
    return None


def other_id(messages, random):
    """One of the same sort that an earlier reply holds."""
    options = []
    for place, key, old in _arguments(messages, _is_id):
        seen = " ".join(message["content"] for message in messages[:place] if message["role"] == "tool")
        like = re.sub(r"[A-Z\d]", r"[A-Z\\d]", old) if key.endswith("_id") else re.sub(r"\d", r"\\d", old)
        others = set(re.findall(f'"({like})"', seen))
        if key.endswith("_id") and "_" not in old:
            others -= set(re.findall(r'_number": "(\w+)"', seen))
        options += [[(place, old, new) for new in sorted(others - {old})]] if others - {old} else []
    return _swapped(messages, *random.choice(random.choice(options))) if options else None


def slipped_date(messages, random):
    if options := list(_arguments(messages, lambda key, _: key == "date")):
        place, _, old = random.choice(options)
        return _swapped(
            messages, place, old, str(date.fromisoformat(old) + timedelta(random.choice((-1, 1))))
        )
    return None


def _misstated(messages, random, pattern, change):
    options = [
        (place, found)
        for place, message in enumerate(messages)
        if message["role"] == "assistant" and any(earlier["role"] == "tool" for earlier in messages[:place])
        for found in pattern.finditer(message["content"] or "")
    ]
    if not options:
        return None
    place, found = random.choice(options)
    messages = deepcopy(messages)
    messages[place]["content"] = (
        found.string[: found.start(1)] + change(found[1]) + found.string[found.end(1) :]
    )
    return messages, _turn(messages, place)


def wrong_sum(messages, random):
    return _misstated(
        messages, random, _SUM, lambda old: f"{int(old.replace(',', '')) + random.randint(3, 90):,}"
    )


def wrong_count(messages, random):
    return _misstated(
        messages,
        random,
        _COUNT,
        lambda old: str(int(old) + 1) if old.isdigit() else _WORDS[_WORDS.index(old) + 1],
    )


def emptied_reply(messages, random):
    options = [
        place
        for place, message in enumerate(messages[:-1])
        if message["role"] == "tool"
        and message["content"][:1] in ("[", "{")
        and json.loads(message["content"])
    ]
    if not options:
        return None
    place, messages = random.choice(options), deepcopy(messages)
    messages[place]["content"] = "[]" if messages[place]["content"][0] == "[" else "{}"
    return messages, _turn(messages, place)


FAULTS = {
    "made-up id": made_up_id,
    "another record's id": other_id,
    "slipped date": slipped_date,
    "wrong sum": wrong_sum,
    "wrong count": wrong_count,
    "emptied reply": emptied_reply,
}
