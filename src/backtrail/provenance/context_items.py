"""Indexes one message or tool result of a model's context. Each index is built when first needed."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import filterfalse, islice
from typing import Any, NamedTuple

from backtrail.llm.messages import as_text
from backtrail.provenance.figures import (
    ID_CHARS,
    Day,
    Figure,
    amounts_in,
    days_in,
    days_numbered,
    figures_in,
    is_id_char,
    is_plain_number,
    readings,
    same_day,
)
from backtrail.trace.records import Origin

_DIGITS = re.compile(rf"[0-9](?<![{ID_CHARS}.].)[0-9]*(?:[.,:/ \u00a0\u202f-][0-9]+){{0,8}}")
_NO_NUMBER = re.compile(r"[:/]|-.*-")  # a time or a date
_GAP = re.compile(r"[, \u00a0\u202f-]")
_RELATIVE_TIME = re.compile(
    r"\b(?:to(?:day|morrow|night)|yesterday|(?:day|night|week|month)s? (?:after|before|later|earlier|ago)"
    r"|(?:next|last|this|past|previous|following|by|in) (?:\w+ )?(?:day|week|weekend|month|quarter|year)s?"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day|dzi[sś]\w*|jutr\w+|wczoraj\w*|bugün|yarın|dün)\b"
)
_MOST_SEARCHED = 2_000_000  # characters, or about half a million tokens
_MOST_INDEXED = 200_000  # characters; beyond them, a value is found only as it is written
_MOST_FIGURES = 300
_MOST_NODES = 2000
_MOST_ROWS = 20_000
_MOST_MISSES = 50


class Collection(NamedTuple):
    name: str  # its key, or the tool's name
    items: list[Any]
    owner: dict[str, Any]  # the record that holds it


class ContextItem:
    def __init__(
        self,
        origin: Origin,
        content: Any,
        tool: str | None = None,
        call: str | None = None,
        asked: Any = None,
    ) -> None:
        self.origin, self.content, self.tool, self.call = origin, content, tool, call
        self.asked = asked  # the arguments of the call that this replies to
        whole = as_text(content)
        self.text, self.is_cut = whole[:_MOST_SEARCHED].lower(), len(whole) > _MOST_SEARCHED
        self._days_numbered: dict[int, set[Day]] = {}

    @property
    def is_speech(self) -> bool:
        return self.origin in ("user", "nowhere") and self.tool is None

    def holds(self, needle: str) -> bool:
        """Return whether the text has `needle`, which is in lower case, as a whole word."""
        text, at = self.text, -1
        for _ in range(_MOST_MISSES):
            if (at := text.find(needle, at + 1)) < 0:
                return False
            before, after = text[at - 1 : at], text[at + len(needle) : at + len(needle) + 1]
            if (not is_id_char(before) or text[at - 2 : at - 1] == "\\") and not is_id_char(after):
                return True
        return True

    def holds_number(self, number: float, decimals: int) -> bool:
        """Return whether the text has this number, or one that rounds to it."""
        plain = str(number).removesuffix(".0")
        if self._has_token(plain):
            return True  # the usual case, which needs no index
        if f"{int(number) % 1000}" not in self.text and f"{(int(number) - 1) % 1000}." not in self.text:
            return False
        if len(self.text) > _MOST_INDEXED and self.holds(plain):
            return True
        return number in self.numbers or (decimals > 0 and self._rounds_to(number, decimals))

    def _has_token(self, plain: str) -> bool:
        """Return whether a number is a field's value, or stands by itself where it first occurs."""
        text = self.text
        if type(self.content) is not str:
            return f'":{plain},' in text or f'":{plain}}}' in text
        at = text.find(plain)
        token = _DIGITS.match(text, at) if at > 1 and not text[at - 2].isdigit() else None
        return token is not None and token[0] == plain

    def _rounds_to(self, number: float, decimals: int) -> bool:
        """Return whether one of the numbers rounds to this one. If any does, a neighbour of it does."""
        place = bisect(self._ascending, number)
        return any(round(near, decimals) == number for near in self._ascending[max(place - 1, 0) : place + 1])

    def holds_day(self, day: Day) -> bool:
        year, month, of_month = day
        if month and f"{year or ''}-{month:02}-{of_month:02}" in self.text:
            return True
        if of_month not in self._days_numbered:
            self._days_numbered[of_month] = days_numbered(as_text(self.content), of_month)
        return any(same_day(day, known) for known in self._days_numbered[of_month])

    @cached_property
    def numbers(self) -> set[float]:
        tokens = set(_DIGITS.findall(self.text, 0, _MOST_INDEXED))
        plain = set(filter(is_plain_number, tokens))
        found = set(map(float, plain))
        for token in filterfalse(_NO_NUMBER.search, tokens - plain):
            found.update(*map(readings, {token, *_GAP.split(token)}))  # in parts too: `[1,250]` is a list
        return found

    @cached_property
    def _ascending(self) -> list[float]:
        return sorted(self.numbers)

    @cached_property
    def figures(self) -> list[Figure]:
        return list(islice(figures_in(as_text(self.content)[:_MOST_INDEXED]), _MOST_FIGURES))

    @cached_property
    def days(self) -> set[Day]:
        return days_in(as_text(self.content)[:_MOST_INDEXED], _MOST_FIGURES)

    @cached_property
    def amounts(self) -> list[float]:
        return list(islice(amounts_in(as_text(self.content)[:_MOST_INDEXED]), _MOST_FIGURES))

    @cached_property
    def describes_a_time(self) -> bool:
        return bool(_RELATIVE_TIME.search(self.text))

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return [node for _, node, _ in self._nodes if type(node) is dict]

    @cached_property
    def collections(self) -> list[Collection]:
        """Lists, and objects that map ids to records."""
        found = []
        for name, node, owner in self._nodes:
            if type(node) is list:
                found.append(Collection(name, node, owner))
            elif node and all(type(item) is dict for item in node.values()):
                found.append(Collection(name, list(node.values()), owner))
        return found

    @cached_property
    def columns(self) -> list[tuple[str, list[float]]]:
        """Each numeric field of each list, with the field's name."""
        found: list[tuple[str, list[float]]] = []
        for name, items, _ in self.collections:
            columns: defaultdict[str, list[float]] = defaultdict(list)
            for item in items if len(items) <= _MOST_ROWS else ():
                for field, value in item.items() if type(item) is dict else [(name, item)]:
                    if type(value) in (int, float) and abs(value) < 1e15:
                        columns[field].append(value)
            found += [(field, values) for field, values in columns.items() if len(values) > 1]
        return found

    @cached_property
    def _nodes(self) -> list[tuple[str, Any, dict[str, Any]]]:
        """The objects and lists, outermost first, each with its key and the record around it."""
        nodes = list(_children(self.tool or "", [self.content], {}))
        for name, node, owner in islice(nodes, _MOST_NODES):
            nodes += islice(_children(name, node, owner), _MOST_NODES - len(nodes))
        return nodes


def _children(name: str, node: Any, owner: dict[str, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    if type(node) is dict:
        return ((key, part, node) for key, part in node.items() if type(part) in (dict, list))
    return ((name, part, owner) for part in node if type(part) in (dict, list))
