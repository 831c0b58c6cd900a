"""Wrapping a function of any sort, so that each call of it is a span."""

import inspect
from collections.abc import Callable, Generator
from functools import wraps
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar, cast

from backtrail.errors import BacktrailError
from backtrail.sdk import guard, interceptor, runtime, thread_pools  # noqa: F401  `pools` acts when imported
from backtrail.sdk.arguments import Arguments
from backtrail.sdk.exceptions import Braked
from backtrail.sdk.generators import (
    async_generator_wrapper,
    trace_async_generator,
    trace_coroutine,
    trace_generator,
    wrap_generator,
)
from backtrail.sdk.span import ActiveSpan, current, parent_span
from backtrail.sdk.versions import source_version
from backtrail.trace.records import WRITES, Rejection

F = TypeVar("F", bound=Callable[..., Any])
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Describe = Callable[[ActiveSpan | None, dict[str, Any]], ActiveSpan]
"""Makes the frame of a call from its parent and its arguments."""

_FOLLOWERS: dict[type, Callable[[ActiveSpan, Any], Any]] = {
    CoroutineType: trace_coroutine,
    GeneratorType: trace_generator,
    AsyncGeneratorType: trace_async_generator,
}


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def version_of(function: Callable[..., Any]) -> str | None:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return source_version(code) if code else None


class Traced:
    """The calls of one function."""

    def __init__(self, function: Callable[..., Any], describe: Describe, *, always: bool = False) -> None:
        self.arguments = Arguments(function)
        self._function = function
        self._describe = describe
        self._always = always  # a run needs its frame even when nothing is recorded: limits still hold

    def wrapper(self, function: F) -> F:
        """Of the function's own sort, since frameworks ask."""
        wrapper: Callable[..., Any]
        if inspect.isasyncgenfunction(function):
            wrapper = async_generator_wrapper(self._begin_async)
        elif inspect.iscoroutinefunction(function):
            wrapper = self._coroutine_function()
        elif inspect.isgeneratorfunction(function):
            wrapper = self._generator_function()
        else:
            wrapper = self._plain_function()
        return cast(F, wraps(function)(wrapper))

    def _plain_function(self) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            frame = self._open(args, kwargs)
            if frame is None:
                return self._function(*args, **kwargs)
            result = self._enter(frame, args, kwargs)
            if follow := _FOLLOWERS.get(type(result)):
                return wrap_generator(follow, frame, result)
            frame.finish(result)
            return result

        return call

    def _generator_function(self) -> Callable[..., Generator[Any, Any, Any]]:
        plain = self._plain_function()

        def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from plain(*args, **kwargs))

        return call

    def _coroutine_function(self) -> Callable[..., Any]:
        async def call(*args: Any, **kwargs: Any) -> Any:
            frame, coroutine = await self._begin_async(args, kwargs)
            return await (trace_coroutine(frame, coroutine) if frame else coroutine)

        return call

    async def _begin_async(self, args: Args, kwargs: Kwargs) -> tuple[ActiveSpan | None, Any]:
        frame = self._open(args, kwargs)
        if frame is None:
            return None, self._function(*args, **kwargs)
        if _needs_audit(frame):
            try:
                await _off_the_loop(_audit, frame)
            except BaseException as error:
                frame.fail(error)
                raise
        return frame, self._enter(frame, args, kwargs)

    def _open(self, args: Args, kwargs: Kwargs) -> ActiveSpan | None:
        """None where the call goes straight through."""
        try:
            parent = parent_span()
            wanted = (
                (runtime.made or runtime.get()).recording
                or runtime.settings_fault
                or interceptor.active
                or self._always
            )
            if not (wanted or (parent and parent.meters)):
                return None
            frame = self._describe(parent, self.arguments.named(args, kwargs))
            frame.open()
            return frame
        except Braked:
            raise
        except Exception as error:
            if interceptor.active:  # going straight through would run the real tool in a replay
                raise
            guard.on_error(error)
            return None

    def _enter(self, frame: ActiveSpan, args: Args, kwargs: Kwargs) -> Any:
        token = current.set(frame)
        try:
            function = self._function
            if interceptor.active and frame.span.kind in ("tool", "model"):
                function = interceptor.active.body(frame, function)
            elif frame.span.effect in WRITES and _needs_audit(frame):
                _audit(frame)
            return function(*args, **kwargs)
        except BaseException as error:
            tool_type_error = isinstance(error, TypeError) and frame.span.kind == "tool"
            if tool_type_error and (misfit := self.arguments.misfit(args, kwargs)):
                frame.span.rejection = Rejection("invalid_arguments", misfit)
            frame.fail(error)
            raise
        finally:
            current.reset(token)


def _needs_audit(frame: ActiveSpan) -> bool:
    span = frame.span
    return span.effect in WRITES and not (
        span.audited or interceptor.active or runtime.get().settings.disabled
    )


def _audit(frame: ActiveSpan) -> None:
    """Raises if the intent cannot be stored, and then the tool does not run."""
    from backtrail.sdk.audit_intent import record_intent

    own, span = runtime.get(), frame.span
    if runtime.settings_fault:
        raise BacktrailError(
            f"{span.name} did not run, as its audit entry cannot be stored: {runtime.settings_fault}"
        )
    frame.idempotency_key()
    record_intent(own.workspace, span, own.waiting(span.run, frame.run.info.session))


async def _off_the_loop(work: Callable[[ActiveSpan], None], frame: ActiveSpan) -> None:
    """A disk sync would hold up every other task."""
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:  # another event loop, such as Trio's
        work(frame)
    else:
        await asyncio.to_thread(work, frame)
