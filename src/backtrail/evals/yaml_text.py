"""Reads and writes YAML as plain JSON data. Tags are refused; `no`, `0012` and `2026-09-21` stay text."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml

from backtrail.trace.values import MAX_DEPTH

DEEPEST = MAX_DEPTH + 20
MOST_VALUES = 2_000_000  # with aliases spelt out
MOST_CHARS = 32 * 2**20

_WORDS = {"": None, "~": None} | {
    spelt: value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spelt in (word, word.title(), word.upper())
}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,400})(\.[0-9]*)?([eE][-+]?[0-9]+)?\Z")
_ONE_LINE = 80
_TAG = "tag:yaml.org,2002:"


def read_yaml(data: bytes) -> Any:
    """Parse one document. Raises `yaml.YAMLError`."""
    return _Reader(yaml.parse(data, yaml.CSafeLoader)).document()


def write_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=110)


class _Reader:
    """Builds from the parser's events, since PyYAML's own builder bounds neither depth nor aliases."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        self._values = self._chars = self._deepest = 0

    def document(self) -> Any:
        documents = []
        for event in self._events:
            if type(event) is yaml.DocumentStartEvent:
                documents.append(self._value(next(self._events), 0))
                if len(documents) > 1 and documents.pop() is not None:
                    _refuse(event, "a file holds one case, so move this one to a file of its own")
        return documents[0] if documents else None

    def _value(self, event: Any, depth: int) -> Any:
        if type(event) is yaml.AliasEvent:
            return self._aliased(event, depth)
        if event.tag:
            _refuse(event, "tags such as !!python are not read, so write the plain value")
        if not event.anchor:
            return self._built(event, depth)
        values, chars, deepest, self._deepest = self._values, self._chars, self._deepest, depth
        value = self._built(event, depth)
        self._anchors[event.anchor] = value, self._values - values, self._chars - chars, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _built(self, event: Any, depth: int) -> Any:
        if type(event) is yaml.ScalarEvent:
            self._count(event, 1, len(event.value), depth)
            return event.value if event.style else _plain(event.value)
        self._count(event, 1, 0, depth)
        if type(event) is yaml.SequenceStartEvent:
            return [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        fields: dict[str, Any] = {}
        for key in self._until(yaml.MappingEndEvent):
            if type(key) is not yaml.ScalarEvent:
                _refuse(key, "a key is plain text")
            if key.value in fields:
                _refuse(key, f"`{key.value[:40]}` is there twice, so join the two")
            if key.value == "<<" and not key.style:
                _refuse(key, "<< is not read, so write the fields out")
            self._chars += len(key.value)
            fields[key.value] = self._value(next(self._events), depth + 1)
        return fields

    def _until(self, end: type) -> Iterator[Any]:
        while type(event := next(self._events)) is not end:
            yield event

    def _aliased(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            _refuse(event, "no anchor above has that name; text that starts with * needs quotes")
        value, values, chars, height = self._anchors[event.anchor]
        self._count(event, values, chars, depth + height)
        return value

    def _count(self, event: Any, values: int, chars: int, depth: int) -> None:
        self._values += values
        self._chars += chars
        self._deepest = max(self._deepest, depth)
        if depth > DEEPEST:
            _refuse(event, f"values are nested at most {DEEPEST} deep")
        if self._values > MOST_VALUES or self._chars > MOST_CHARS:
            _refuse(
                event,
                f"a case holds at most {MOST_VALUES:,} values and {MOST_CHARS >> 20} MiB, aliases spelt out",
            )


def _plain(text: str) -> Any:
    if number := _NUMBER.match(text):
        return float(text) if number.lastindex else int(text)
    return _WORDS.get(text, text)


def _refuse(event: Any, problem: str) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        return self.represent_scalar(f"{_TAG}str", text, style="|" if "\n" in text else None)

    def fields(self, fields: dict[str, Any]) -> yaml.Node:
        return self.represent_mapping(f"{_TAG}map", fields, flow_style=_is_row(fields))

    def items(self, items: list[Any]) -> yaml.Node:
        return self.represent_sequence(f"{_TAG}seq", items, flow_style=_is_row(items))


def _is_row(holder: dict[str, Any] | list[Any]) -> bool:
    """Return whether a record is short enough to write on one line, as in a table."""
    parts = holder.values() if isinstance(holder, dict) else holder
    if len(holder) < 2 or any(type(part) in (dict, list) for part in parts):
        return False
    return len(shown := repr(holder)) <= _ONE_LINE and "\\" not in shown


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(dict, _Dumper.fields)
_Dumper.add_representer(list, _Dumper.items)
_Dumper.add_implicit_resolver(f"{_TAG}float", _NUMBER, list("-0123456789"))  # so that the text 1e5 is quoted
