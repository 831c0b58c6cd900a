"""Swaps a prompt inside a recorded request, for a replay or a case that has no code to do it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from backtrail.errors import BacktrailError
from backtrail.llm.messages import read_message
from backtrail.llm.requests import Object, with_system
from backtrail.replay.prompts import PromptChoice

_PLACEHOLDER = re.compile(r"\{\{ ([A-Za-z_][\w.]*) \}\}|(?<!\{)\{\{?([A-Za-z_][\w.]*)\}\}?")


class PromptNotSwapped(Exception):
    """Its text names what the new request would lack."""


class PromptUse(NamedTuple):
    name: str | None = None
    version: str | None = None
    has_data: bool = False  # the system message holds retrieved text, or the run's input


class _Template(NamedTuple):
    literals: list[str]  # around the placeholders
    names: list[str]


def swap_prompt(
    messages: list[Object], used: PromptUse, choices: Sequence[PromptChoice], project: Path
) -> tuple[list[Object], PromptUse] | None:
    """Return the messages with the chosen prompt, or None if no choice applies to this request.

    Where the old prompt's file is found in a message, the new one takes its place and its values. Otherwise
    the new one replaces the system message.
    """
    choice = next(
        (each for each in choices if used.name in each.names or not (used.name and each.names)), None
    )
    if choice is None:
        return None
    if used.name not in choice.names and len(choice.names) > 1:
        raise BacktrailError(f"Say which prompt is meant: --prompt NAME={choice.given}")
    name = used.name or next(iter(choice.names), "system")
    text, now_used = choice.text(project, name), PromptUse(name, choice.version)
    if old := _recorded_template(used, project):
        for index, message in enumerate(messages):
            content = read_message(message).text if _is_plain(message) else ""
            if found := _find(old, content):
                start, end, values = found
                swapped = message | {"content": content[:start] + _fill(text.strip(), values) + content[end:]}
                return [*messages[:index], swapped, *messages[index + 1 :]], now_used
    text = _fill(text, {})
    if used.has_data:
        raise PromptNotSwapped("the data that the code had put into the system message")
    return with_system(messages, text), now_used


def _is_plain(message: Object) -> bool:
    content: Any = message.get("content")
    only_text = type(content) is not list or all(part.get("type") == "text" for part in content)
    return only_text and message.get("role") in ("system", "developer", "user")


def _recorded_template(used: PromptUse, project: Path) -> _Template | None:
    """Find the recorded prompt. Its stored name and version may only pick among the project's."""
    for file in project.glob("prompts/*/*.txt"):
        if (file.parent.name, file.stem) == (used.name, used.version):
            with suppress(OSError, UnicodeError):
                return _parse(file.read_text(encoding="utf-8-sig").strip())
    return None


def _parse(text: str) -> _Template:
    pieces = _PLACEHOLDER.split(text)
    names = [spaced or plain for spaced, plain in zip(pieces[1::3], pieces[2::3], strict=True)]
    literals = pieces[::3]
    if any(pieces[2::3]) and "{{" in "".join(literals):  # as `str.format` escapes them
        literals = [each.replace("{{", "{").replace("}}", "}") for each in literals]
    return _Template(literals, names)


def _find(template: _Template, content: str) -> tuple[int, int, dict[str, str]] | None:
    """Return where the filled template starts and ends in a message, and its values."""
    first, *others = template.literals
    if not any(template.literals) or (start := content.find(first)) < 0:
        return None
    position, values = start + len(first), {}
    for number, (name, literal) in enumerate(zip(template.names, others, strict=True), 1):
        end = content.rfind(literal, position) if number == len(others) else content.find(literal, position)
        if end < 0:
            return None
        values[name], position = content[position:end], end + len(literal)
    return start, position, values


def _fill(text: str, values: dict[str, str]) -> str:
    (first, *others), names = _parse(text)
    if unknown := [name for name in names if name not in values]:
        raise PromptNotSwapped(f"the value of {{{unknown[0]}}}, which only the agent's code can fill in")
    return first + "".join(values[name] + literal for name, literal in zip(names, others, strict=True))
