"""Defines the `tool` and `model` decorators."""

from collections.abc import Callable, Iterable
from typing import Any, get_args, overload

from msgspec import Struct

from backtrail.sdk.queue import confidential_tools
from backtrail.sdk.span import ActiveSpan
from backtrail.sdk.traced import F, Traced, function_of, name_of, version_of
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Effect, Purpose

masked_keys: tuple[str, ...] = ()
"""The `mask` keys of every tool. A model's reply holds those arguments before the tool is called."""


class ToolDeclaration(Struct, eq=False):
    """The options of one `@tool`. If a framework calls the tool, the span of that call takes them on."""

    name: str
    effect: Effect | None
    version: str | None
    mask: tuple[str, ...]
    confidential: bool
    purpose: Purpose | None = None
    is_shared: bool = False  # with a framework's span, at least once

    def apply(self, span: RawSpan) -> None:
        span.effect, span.version, span.purpose = self.effect, self.version, self.purpose
        span.mask, span.confidential = self.mask, self.confidential or span.within_confidential

    def describe(self, parent: ActiveSpan | None, arguments: dict[str, Any]) -> ActiveSpan | None:
        outer: Any = parent and self.is_shared and parent.nearest("tool")
        if outer and getattr(outer, "declaration", None) is self:
            outer.declaration = None  # any further call is one of its own
            return None
        active = ActiveSpan("tool", self.name, parent)
        self.apply(active.span)
        active.set("input", arguments)
        return active


_declarations: dict[str, ToolDeclaration] = {}


def declaration_of(function: object, name: str) -> ToolDeclaration | None:
    """Return the options of the `@tool` on a function, or else of the one with that name."""
    return getattr(function, "_backtrail_tool", None) or _declarations.get(name)


def note_offered_name(function: object, name: str) -> None:
    """Take note of the name that a framework gives a tool, since a model's call of it may never be run."""
    if (
        (declared := declaration_of(function, name))
        and declared.confidential
        and name not in confidential_tools
    ):
        confidential_tools.append(name)


@overload
def tool(
    fn: F,
    *,
    name: str | None = None,
    effect: Effect | None = None,
    version: str | None = None,
    mask: str | Iterable[str] = (),
    confidential: bool = False,
    purpose: Purpose | None = None,
) -> F: ...
@overload
def tool(
    fn: str | None = None,
    *,
    name: str | None = None,
    effect: Effect | None = None,
    version: str | None = None,
    mask: str | Iterable[str] = (),
    confidential: bool = False,
    purpose: Purpose | None = None,
) -> Callable[[F], F]: ...
def tool(
    fn: Callable[..., Any] | str | None = None,
    *,
    name: str | None = None,
    effect: Effect | None = None,
    version: str | None = None,
    mask: str | Iterable[str] = (),
    confidential: bool = False,
    purpose: Purpose | None = None,
) -> Any:
    """Record each call of a function that the agent may use.

    `effect` is "read", "write" or "irreversible"; the last two are audited before they run. `mask` names
    further arguments or fields to mask, and `confidential` keeps only the size and hash of its values.
    `purpose` is "retriever", "reranker" or "guardrail".
    """
    global masked_keys
    if effect is not None and effect not in get_args(Effect):
        raise ValueError(f'effect is {effect!r}, but must be "read", "write" or "irreversible"')
    if purpose is not None and purpose not in get_args(Purpose):
        raise ValueError(f'purpose is {purpose!r}, but must be "retriever", "reranker" or "guardrail"')
    keys = (mask,) if isinstance(mask, str) else tuple(mask)
    masked_keys = tuple(dict.fromkeys(masked_keys + keys))
    if isinstance(fn, str):  # tool("name"), as with `run` and `step`
        fn, name = None, fn

    def decorate(function: F) -> F:
        span_name = str(name or name_of(function))
        span_version = version_of(function) if version is None else str(version)
        declared = ToolDeclaration(span_name, effect, span_version, keys, confidential, purpose)
        wrapper = Traced(function, declared.describe).wrapper(function)
        _declarations[span_name] = vars(function_of(wrapper))["_backtrail_tool"] = declared
        note_offered_name(None, span_name)
        return wrapper

    return decorate if fn is None else decorate(fn)


@overload
def model(fn: F, *, name: str | None = None) -> F: ...
@overload
def model(fn: str | None = None, *, name: str | None = None) -> Callable[[F], F]: ...
def model(fn: Callable[..., Any] | str | None = None, *, name: str | None = None) -> Any:
    """Record each call of a function that asks a model.

    The model is what `usage(model=...)` says, else the argument `model`, else `name`.
    """
    if isinstance(fn, str):
        fn, name = None, fn

    def decorate(function: F) -> F:
        span_name = str(name or name_of(function))

        def describe(parent: ActiveSpan | None, arguments: dict[str, Any]) -> ActiveSpan:
            active = model_span(span_name, parent)
            requested = arguments.get("model") or traced.arguments.defaults.get("model")
            active.span.model = active.span.requested_model = (
                requested if isinstance(requested, str) else name
            )
            if context := _context_argument(arguments):
                active.set("input", arguments.pop(context))
                if arguments:
                    active.set("request", arguments)
            else:
                active.set("input", arguments)
            return active

        traced = Traced(function, describe)
        return traced.wrapper(function)

    return decorate if fn is None else decorate(fn)


def model_span(name: str, parent: ActiveSpan | None) -> ActiveSpan:
    active = ActiveSpan("model", name, parent)
    active.span.mask = masked_keys
    return active


def _context_argument(arguments: dict[str, Any]) -> str | None:
    """Return the name of the argument that holds the model's input, if exactly one does."""
    if "messages" in arguments:
        return "messages"
    others = [name for name in arguments if name not in ("model", "tools", "system", "stop")]
    candidates = [name for name in others if isinstance(arguments[name], str | list | tuple | dict)]
    return candidates[0] if len(candidates) == 1 else None
