"""How another tracer's span ended."""

import re
from pathlib import PureWindowsPath

from backtrail.intake.conventions.facts import Facts, text
from backtrail.intake.observed import Observed
from backtrail.trace.frameworks import refusal_in
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Failure, Rejection

MAX_FRAMES = 20

_CANCELLED = re.compile(r"(?:CancelledError|GeneratorExit|KeyboardInterrupt|AbortError)$")
_TYPE_IN_MESSAGE = re.compile(r"([A-Za-z_][\w.]{0,100}(?:Error|Exception|Exceeded))(?:: |\(|$)")
_PYTHON_FRAME = re.compile(r'^ *File "([^"\n]{1,500})", line (\d{1,9}), in (\S+)', re.MULTILINE)
_JS_FRAME = re.compile(r"^ *at (?:(?:async )?(\S+) \()?([^\s()]{1,500}):(\d{1,9}):\d+", re.MULTILINE)
_STACK_START = re.compile(r"Traceback \(most recent call last\)|\n {2,8}at ")


def mark_failure(raw: RawSpan, span: Observed, facts: Facts) -> None:
    raw.status, raw.error = "error", _failure(span, facts)
    if _CANCELLED.search(raw.error.type):
        raw.status, raw.error = "cancelled", None
    elif raw.kind == "tool":
        # Some hide the exception, and name it only in what they tell the model.
        told = text(facts.get("output")) or ""
        if kind := refusal_in(raw.error.type) or refusal_in(raw.error.message):
            raw.status, raw.rejection, raw.error = "rejected", Rejection(kind, raw.error.message), None
        elif kind := refusal_in(told):
            raw.status, raw.rejection, raw.error = "rejected", Rejection(kind, told), None


def _failure(span: Observed, facts: Facts) -> Failure:
    raised = next((attributes for name, attributes in reversed(span.events) if name == "exception"), {})
    message = text(raised.get("exception.message")) or span.status_message
    named = _TYPE_IN_MESSAGE.match(message)
    kind = text(raised.get("exception.type")) or text(facts.get("error_type")) or (named and named[1])
    return Failure(
        type=(kind or "Error").rpartition(".")[2],
        message=_STACK_START.split(message, maxsplit=1)[0].strip(),
        frames=_frames(text(raised.get("exception.stacktrace")) or span.status_message),
    )


def _frames(stack: str) -> list[str]:
    found = [(path, function, line) for path, line, function in _PYTHON_FRAME.findall(stack)]
    found = found or [(path, function, line) for function, path, line in reversed(_JS_FRAME.findall(stack))]
    return [
        f"{_module(path)}:{function or '<anonymous>'}:{line}" for path, function, line in found[-MAX_FRAMES:]
    ]


def _module(path: str) -> str:
    """An installed module's dotted name, or else the file's: the folders above may name a person."""
    file = PureWindowsPath(path)  # it takes either kind of slash
    folders = file.parts[:-1]
    packages = folders[folders.index("site-packages") + 1 :] if "site-packages" in folders else ()
    return ".".join((*packages, file.stem))
