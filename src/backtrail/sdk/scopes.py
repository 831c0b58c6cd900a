"""Defines `run` and `step`. Each works as a decorator and as a `with` block."""

import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from copy import copy
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, Self, TypeVar, get_args, overload

from backtrail.sdk import guard, runtime, thread_pools
from backtrail.sdk.fastapi_credentials import mark_credentials, watch_requests
from backtrail.sdk.generators import trace_async_generator, trace_generator, wrap_generator
from backtrail.sdk.limits import Limits, Meter
from backtrail.sdk.span import ActiveRun, ActiveSpan, new_run_id, parent_span
from backtrail.sdk.span import current as current_span
from backtrail.sdk.traced import F, Traced, name_of, version_of
from backtrail.trace.records import Kind, Trigger
from backtrail.trace.values import MAX_BYTES, decode, printable, snapshot

T = TypeVar("T")
_TRIGGERS = get_args(Trigger)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
root_span: Callable[[Kind, str, None, ActiveRun], ActiveSpan] = ActiveSpan
"""Creates the root span of a run. `instrument()` puts a subclass here."""


class _Block:
    """Opens a span when a `with` block is entered, and ends it when the block is left."""

    _active: ActiveSpan | None = None
    _outer: ActiveSpan | None = None
    _copies: "dict[ActiveSpan | None, _Block] | None" = None  # when two tasks are in one block at once

    def _describe(self, parent: ActiveSpan | None) -> ActiveSpan:
        raise NotImplementedError

    def _open(self) -> ActiveSpan | None:
        try:
            active = self._describe(parent_span())
            active.open()
        except Exception as error:
            guard.on_error(error)
            return None
        return active

    def __enter__(self) -> Self:
        if self._active and self._active.span.status == "open":
            return self._enter_copy()
        self._outer = outer = current_span.get()
        self._active = active = self._open()
        current_span.set(active or outer)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        block = self._copies.pop(current_span.get(), self) if self._copies else self
        current_span.set(block._outer)  # not a reset: in a generator, the block may end in another context
        if block._active and error is not None:
            block._active.fail(error)
        elif block._active:
            block._active.finish()

    def _enter_copy(self) -> Self:
        block = copy(self)
        block._active = None
        block.__enter__()
        self._copies = self._copies or {}
        self._copies[block._active] = block
        return block

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)


class StepScope(_Block):
    def __init__(self, name: str | None, version: str | None) -> None:
        self._name = name
        self._version = version

    def __call__(self, function: F) -> F:
        named = StepScope(self._name or name_of(function), self._version or version_of(function))
        return Traced(
            function, lambda parent, arguments: _with_input(named._describe(parent), arguments)
        ).wrapper(function)

    def _describe(self, parent: ActiveSpan | None) -> ActiveSpan:
        active = ActiveSpan("step", str(self._name or "step"), parent)
        active.span.version = self._version and str(self._version)
        return active


class Run(_Block):
    """Gives access to a run. Used as a decorator, it makes a new `Run` for each call."""

    def __init__(self, agent: str | None, details: dict[str, Any], limits: Limits | None) -> None:
        self._agent = agent
        self._details = details
        self._limits = limits
        self._values: dict[str, Any] = {}
        self._id: str | None = None

    @classmethod
    def of(cls, active: ActiveSpan) -> "Run":
        """Return a handle for a run that the SDK started implicitly."""
        handle = cls(active.run.info.agent, {}, None)
        handle._active = active
        return handle

    @property
    def id(self) -> str:
        if self._active:
            return self._active.shown_run_id()
        if (outer := parent_span()) and not outer.run.ended:
            return outer.shown_run_id()
        self._id = self._id or new_run_id()
        return self._id

    @property
    def name(self) -> str:
        from backtrail.trace.summary import run_name

        root = self._active and self._active.outermost()
        agent, started = (root.run.info.agent, root.span.started_at) if root else (self._agent, None)
        return run_name(agent or "agent", started or datetime.now(UTC), self.id)

    @property
    def input(self) -> Any:
        return self._values.get("input")

    @input.setter
    def input(self, value: Any) -> None:
        self._set_value("input", value)

    @property
    def output(self) -> Any:
        return self._values.get("output")

    @output.setter
    def output(self, value: Any) -> None:
        self._set_value("output", value)

    @property
    def user(self) -> str | None:
        return self._active.run.info.user if self._active else self._details.get("user")

    @user.setter
    def user(self, value: object) -> None:
        self._set_detail("user", value)

    @property
    def session(self) -> str | None:
        return self._active.run.info.session if self._active else self._details.get("session")

    @session.setter
    def session(self, value: object) -> None:
        self._set_detail("session", value)

    @overload
    def stream(self, generator: AsyncIterable[T]) -> AsyncIterator[T]: ...
    @overload
    def stream(self, generator: Iterable[T]) -> Iterator[T]: ...
    def stream(self, generator: AsyncIterable[T] | Iterable[T]) -> AsyncIterator[T] | Iterator[T]:
        """Keep the run open and current until the generator ends. What it yields is the run's output."""
        if self._active:
            self._active.holds += 1
        else:
            self._active = self._open()
        source = aiter(generator) if isinstance(generator, AsyncIterable) else iter(generator)
        active = self._active
        if active is None:
            return source
        active.keeps_output = True
        trace = trace_async_generator if isinstance(source, AsyncIterator) else trace_generator
        stream: AsyncIterator[T] | Iterator[T] = wrap_generator(trace, active, source)
        return stream

    def __call__(self, function: F) -> F:
        agent = self._agent or name_of(function)
        watch_requests()

        def describe(parent: ActiveSpan | None, arguments: dict[str, Any]) -> ActiveSpan:
            handle = Run(agent, self._details, self._limits)
            handle._active = active = _with_input(handle._describe(parent), arguments)
            mark_credentials(active)
            return active

        traced = Traced(function, describe, always=True)
        return traced.wrapper(function)

    def _describe(self, parent: ActiveSpan | None) -> ActiveSpan:
        agent = str(self._agent or "agent")
        if parent and not parent.run.ended:
            active = ActiveSpan("run", agent, parent)
            active.span.version = self._details.get("version")
            active.identify(self._details.get("user"), self._details.get("session"))
        else:
            live = ActiveRun.here(self._id or new_run_id(), agent, **self._details)
            live.info.parent = live.info.parent or (parent.run.id if parent else None)
            live.handle = self
            if parent and parent.span.instrumentation == "otel":
                parent.run.thread_of = live.id  # a request's background tasks have the data of its run
            active = root_span("run", agent, None, live)
        self._id = None
        if self._limits:
            thread_pools.patch(current_span)  # limits apply even where nothing is recorded
            active.meters += (Meter(self._limits, active.span),)
        for field, value in self._values.items():
            active.set(field, value)
        return active

    @guard.suppress_internal_errors
    def _set_value(self, field: str, value: Any) -> None:
        self._values = self._values | {field: value}
        if self._active:
            self._active.set(field, value)
            self._active.keeps_output |= field == "output"
            runtime.get().changed(self._active.span)

    @guard.suppress_internal_errors
    def _set_detail(self, name: str, value: object) -> None:
        self._details = self._details | {name: _text(value)}
        if self._active:
            setattr(self._active.run.info, name, _text(value))


@overload
def run(agent: F) -> F: ...
@overload
def run(
    agent: str | None = None,
    *,
    trigger: Trigger = "user",
    user: object = None,
    session: object = None,
    version: str | None = None,
    tags: Mapping[str, Any] | Iterable[str] | None = None,
    limits: Limits | None = None,
    parent: str | None = None,
) -> Run: ...
def run(
    agent: str | Callable[..., Any] | None = None,
    *,
    trigger: Trigger = "user",
    user: object = None,
    session: object = None,
    version: str | None = None,
    tags: Mapping[str, Any] | Iterable[str] | None = None,
    limits: Limits | None = None,
    parent: str | None = None,
) -> Any:
    """Record one run of an agent. Inside another run it is a sub-agent, shown as a step.

    `parent` is the `traceparent` header of the run that caused this one.
    """
    if callable(agent) or isinstance(agent, classmethod):
        return run()(agent)
    details: dict[str, Any] = {"trigger": trigger if trigger in _TRIGGERS else None}
    try:
        if user is not None or session is not None or version is not None:
            details |= {"user": _text(user), "session": _text(session), "version": _text(version)}
        if tags:
            details["tags"] = _plain_tags(tags)
        if parent and (link := _TRACEPARENT.match(str(parent).strip().lower())):
            details["parent"] = link[1]
    except Exception as error:
        guard.on_error(error)
    return Run(agent, details, limits)


@overload
def step(name: F) -> F: ...
@overload
def step(name: str | None = None, *, version: str | None = None) -> StepScope: ...
def step(name: str | Callable[..., Any] | None = None, *, version: str | None = None) -> Any:
    """Record one stage of a run. A decorated step's version is a hash of its source unless arguments."""
    if callable(name) or isinstance(name, classmethod):
        return StepScope(None, None)(name)
    return StepScope(name, version)


def current() -> Run | None:
    """Return the run that this code is in, or None."""
    active = parent_span()
    if active is None:
        return None
    root = active.outermost()
    return root.run.handle or Run.of(root)


def _with_input(active: ActiveSpan, arguments: dict[str, Any]) -> ActiveSpan:
    active.set("input", arguments)
    return active


def _text(value: object) -> str | None:
    return None if value is None else printable(str(value))


def _plain_tags(tags: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    if not isinstance(tags, Mapping):
        tags = dict.fromkeys([tags] if isinstance(tags, str) else tags, True)
    plain: dict[str, Any] = decode(snapshot(dict(tags), budget=MAX_BYTES)[0])
    return plain
