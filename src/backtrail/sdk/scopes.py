"""`run` and `step`, each a decorator or a `with` block."""

import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from copy import copy
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, Self, TypeVar, get_args, overload

from backtrail.sdk import guard, runtime
from backtrail.sdk.generators import trace_async_generator, trace_generator, wrap_generator
from backtrail.sdk.limits import Limits, Meter
from backtrail.sdk.span import ActiveRun, ActiveSpan, new_run_id, parent_span
from backtrail.sdk.span import current as current_frame
from backtrail.sdk.traced import F, Traced, name_of, version_of
from backtrail.trace.records import Trigger
from backtrail.trace.values import decode, printable, snapshot

T = TypeVar("T")
_TRIGGERS = get_args(Trigger)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class _Block:
    """The `with` form."""

    _frame: ActiveSpan | None = None
    _outer: ActiveSpan | None = None
    _twins: "dict[ActiveSpan | None, _Block] | None" = None  # for entries that overlap, as two tasks' may

    def _describe(self, parent: ActiveSpan | None) -> ActiveSpan:
        raise NotImplementedError

    def _open(self) -> ActiveSpan | None:
        try:
            frame = self._describe(parent_span())
            frame.open()
        except Exception as error:
            guard.on_error(error)
            return None
        return frame

    def __enter__(self) -> Self:
        if self._frame and self._frame.span.status == "open":
            return self._enter_twin()
        self._outer = outer = current_frame.get()
        self._frame = frame = self._open()
        current_frame.set(frame or outer)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        block = self._twins.pop(current_frame.get(), self) if self._twins else self
        current_frame.set(block._outer)  # not a reset: in a generator, the block may end in another context
        if block._frame and error is not None:
            block._frame.fail(error)
        elif block._frame:
            block._frame.finish()

    def _enter_twin(self) -> Self:
        twin = copy(self)
        twin._frame = None
        twin.__enter__()
        self._twins = self._twins or {}
        self._twins[twin._frame] = twin
        return twin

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
        return Traced(function, lambda parent, given: _with_input(named._describe(parent), given)).wrapper(
            function
        )

    def _describe(self, parent: ActiveSpan | None) -> ActiveSpan:
        frame = ActiveSpan("step", str(self._name or "step"), parent)
        frame.span.version = self._version and str(self._version)
        return frame


class Run(_Block):
    """A run's handle. As a decorator it is the pattern from which each call gets a handle of its own."""

    def __init__(self, agent: str | None, facts: dict[str, Any], limits: Limits | None) -> None:
        self._agent = agent
        self._facts = facts
        self._limits = limits
        self._given: dict[str, Any] = {}
        self._id: str | None = None

    @classmethod
    def of(cls, frame: ActiveSpan) -> "Run":
        """The handle of a run that the SDK began by itself."""
        handle = cls(frame.run.info.agent, {}, None)
        handle._frame = frame
        return handle

    @property
    def id(self) -> str:
        if self._frame:
            return self._frame.shown_run_id()
        if (outer := parent_span()) and not outer.run.ended:
            return outer.shown_run_id()
        self._id = self._id or new_run_id()
        return self._id

    @property
    def name(self) -> str:
        from backtrail.trace.summary import run_name

        root = self._frame and self._frame.outermost()
        agent, started = (root.run.info.agent, root.span.started_at) if root else (self._agent, None)
        return run_name(agent or "agent", started or datetime.now(UTC), self.id)

    @property
    def input(self) -> Any:
        return self._given.get("input")

    @input.setter
    def input(self, value: Any) -> None:
        self._give("input", value)

    @property
    def output(self) -> Any:
        return self._given.get("output")

    @output.setter
    def output(self, value: Any) -> None:
        self._give("output", value)

    @property
    def user(self) -> str | None:
        return self._frame.run.info.user if self._frame else self._facts.get("user")

    @user.setter
    def user(self, value: object) -> None:
        self._state("user", value)

    @property
    def session(self) -> str | None:
        return self._frame.run.info.session if self._frame else self._facts.get("session")

    @session.setter
    def session(self, value: object) -> None:
        self._state("session", value)

    @overload
    def stream(self, generator: AsyncIterable[T]) -> AsyncIterator[T]: ...
    @overload
    def stream(self, generator: Iterable[T]) -> Iterator[T]: ...
    def stream(self, generator: AsyncIterable[T] | Iterable[T]) -> AsyncIterator[T] | Iterator[T]:
        """Keeps the run open and current until the generator ends. What it yields is the run's output."""
        if self._frame:
            self._frame.holds += 1
        else:
            self._frame = self._open()
        source = aiter(generator) if isinstance(generator, AsyncIterable) else iter(generator)
        frame = self._frame
        if frame is None:
            return source
        frame.keeps_output = True
        follow = trace_async_generator if isinstance(source, AsyncIterator) else trace_generator
        stream: AsyncIterator[T] | Iterator[T] = wrap_generator(follow, frame, source)
        return stream

    def __call__(self, function: F) -> F:
        agent = self._agent or name_of(function)

        def describe(parent: ActiveSpan | None, given: dict[str, Any]) -> ActiveSpan:
            handle = Run(agent, self._facts, self._limits)
            handle._frame = frame = _with_input(handle._describe(parent), given)
            return frame

        return Traced(function, describe, always=True).wrapper(function)

    def _describe(self, parent: ActiveSpan | None) -> ActiveSpan:
        agent = str(self._agent or "agent")
        if parent and not parent.run.ended:
            frame = ActiveSpan("run", agent, parent)
            frame.span.version = self._facts.get("version")
        else:
            live = ActiveRun.here(self._id or new_run_id(), agent, **self._facts)
            live.info.parent = live.info.parent or (parent.run.id if parent else None)
            live.handle = self
            frame = ActiveSpan("run", agent, None, live)
        self._id = None
        if self._limits:
            frame.meters += (Meter(self._limits, frame.span),)
        for field, value in self._given.items():
            frame.set(field, value)
        return frame

    @guard.suppress_internal_errors
    def _give(self, field: str, value: Any) -> None:
        self._given = self._given | {field: value}
        if self._frame:
            self._frame.set(field, value)
            self._frame.keeps_output |= field == "output"
            runtime.get().changed(self._frame.span)

    @guard.suppress_internal_errors
    def _state(self, fact: str, value: object) -> None:
        self._facts = self._facts | {fact: _text(value)}
        if self._frame:
            setattr(self._frame.run.info, fact, _text(value))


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
    """One run of an agent. Inside another run it is a sub-agent, shown as a step.

    `parent` is the `traceparent` header of the run that caused this one.
    """
    if callable(agent):
        return run()(agent)
    facts: dict[str, Any] = {"trigger": trigger if trigger in _TRIGGERS else None}
    try:
        if user is not None or session is not None or version is not None:
            facts |= {"user": _text(user), "session": _text(session), "version": _text(version)}
        if tags:
            facts["tags"] = _plain_tags(tags)
        if parent and (link := _TRACEPARENT.match(str(parent).strip().lower())):
            facts["parent"] = link[1]
    except Exception as error:
        guard.on_error(error)
    return Run(agent, facts, limits)


@overload
def step(name: F) -> F: ...
@overload
def step(name: str | None = None, *, version: str | None = None) -> StepScope: ...
def step(name: str | Callable[..., Any] | None = None, *, version: str | None = None) -> Any:
    """One stage of a run. A decorated step's version is a hash of its source unless given."""
    return StepScope(None, None)(name) if callable(name) else StepScope(name, version)


def current() -> Run | None:
    """The handle of the run that this code is in."""
    frame = parent_span()
    if frame is None:
        return None
    root = frame.outermost()
    return root.run.handle or Run.of(root)


def _with_input(frame: ActiveSpan, arguments: dict[str, Any]) -> ActiveSpan:
    frame.set("input", arguments)
    return frame


def _text(value: object) -> str | None:
    return None if value is None else printable(str(value))


def _plain_tags(tags: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    if not isinstance(tags, Mapping):
        tags = dict.fromkeys([tags] if isinstance(tags, str) else tags, True)
    plain: dict[str, Any] = decode(snapshot(dict(tags))[0])
    return plain
