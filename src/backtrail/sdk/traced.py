"""Wraps plain, async and generator functions so that each call is recorded as a span."""

import inspect
from collections.abc import Callable, Generator
from functools import WRAPPER_ASSIGNMENTS, wraps
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar, cast

from backtrail.errors import BacktrailError, StoreUnavailable, raise_if_from_signal
from backtrail.sdk import guard, interceptor, runtime, sigterm
from backtrail.sdk.arguments import Arguments
from backtrail.sdk.async_audits import audit_in_order, wait_for_earlier_writes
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
Describe = Callable[[ActiveSpan | None, dict[str, Any]], ActiveSpan | None]
"""Creates the span of a call from its parent and its arguments. None means that it already has one."""

_COPIED = (*WRAPPER_ASSIGNMENTS, "cache_clear", "cache_info")  # the last two are those of `lru_cache`
_TRACERS: dict[type, Callable[[ActiveSpan, Any], Any]] = {
    CoroutineType: trace_coroutine,
    GeneratorType: trace_generator,
    AsyncGeneratorType: trace_async_generator,
}


def function_of(decorated: Any) -> Callable[..., Any]:
    """Return the function inside a `staticmethod` or `classmethod`, and anything else as it is."""
    is_descriptor = isinstance(decorated, staticmethod | classmethod)
    return cast(Callable[..., Any], decorated.__func__ if is_descriptor else decorated)


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def version_of(function: Callable[..., Any]) -> str | None:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return source_version(code) if code else None


class Traced:
    """Records the calls of one function."""

    def __init__(self, function: Callable[..., Any], describe: Describe, *, always: bool = False) -> None:
        self._function = function_of(function)
        self.arguments = Arguments(self._function)
        self._describe = describe
        self._always = always  # a run needs its span even when nothing is recorded: limits still apply

    def wrapper(self, function: F) -> F:
        """Return a wrapper of the same kind (plain, async or generator), which frameworks inspect."""
        if (inner := function_of(function)) is not function:
            return cast(F, cast(Any, type(function))(self.wrapper(inner)))
        if inspect.isclass(function):  # a function in its place would break `isinstance` and its subclasses
            raise TypeError(f"{function.__name__} is a class. Decorate its method instead, such as __call__.")
        wrapper: Callable[..., Any]
        if inspect.isasyncgenfunction(function):
            wrapper = async_generator_wrapper(self._begin_async)
        elif inspect.iscoroutinefunction(function):
            wrapper = self._coroutine_function()
        elif inspect.isgeneratorfunction(function):
            wrapper = self._generator_function()
        else:
            wrapper = self._plain_function()
        return cast(F, wraps(function, _COPIED)(wrapper))

    def _plain_function(self) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            active = self._open(args, kwargs)
            if active is None:
                return self._function(*args, **kwargs)
            result = self._enter(active, args, kwargs)
            if trace := _TRACERS.get(type(result)):
                return wrap_generator(trace, active, result)
            active.finish(result)
            return result

        return call

    def _generator_function(self) -> Callable[..., Generator[Any, Any, Any]]:
        plain = self._plain_function()

        def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from plain(*args, **kwargs))

        return call

    def _coroutine_function(self) -> Callable[..., Any]:
        async def call(*args: Any, **kwargs: Any) -> Any:
            active, coroutine = await self._begin_async(args, kwargs)
            return await (trace_coroutine(active, coroutine) if active else coroutine)

        return call

    async def _begin_async(self, args: Args, kwargs: Kwargs) -> tuple[ActiveSpan | None, Any]:
        active = self._open(args, kwargs)
        if active is None:
            return None, self._function(*args, **kwargs)
        try:
            if _needs_audit(active):
                await audit_in_order(_audit, active)
            elif active.span.kind == "tool":
                await wait_for_earlier_writes(active)
        except BaseException as error:
            active.fail(error)
            raise
        return active, self._enter(active, args, kwargs)

    def _open(self, args: Args, kwargs: Kwargs) -> ActiveSpan | None:
        """Open the span of a call. Return None if the call is not recorded."""
        try:
            parent = parent_span()
            wanted = (
                (runtime.exporter or runtime.get()).recording
                or runtime.settings_error
                or interceptor.active
                or self._always
            )
            if not (wanted or (parent and parent.meters)):
                return None
            active = self._describe(parent, self.arguments.named(args, kwargs))
            if active:
                active.open()
            return active
        except Braked:
            raise
        except Exception as error:
            if interceptor.active:  # going straight through would run the real tool in a replay
                raise
            guard.on_error(error)
            return None

    def _enter(self, active: ActiveSpan, args: Args, kwargs: Kwargs) -> Any:
        token = current.set(active)
        try:
            function = self._function
            if interceptor.active and active.span.kind in ("tool", "model"):
                function = interceptor.active.body(active, function)
            elif active.span.effect in WRITES and _needs_audit(active):
                _audit(active)
            return function(*args, **kwargs)
        except BaseException as error:
            tool_type_error = isinstance(error, TypeError) and active.span.kind == "tool"
            if tool_type_error and (reason := self.arguments.binding_error(args, kwargs)):
                active.span.rejection = Rejection("invalid_arguments", reason)
            active.fail(error)
            raise
        finally:
            current.reset(token)


async def audit_async(active: ActiveSpan) -> None:
    """Audit a call that turns out to be a write while it runs."""
    if _needs_audit(active):
        await audit_in_order(_audit, active)


def _needs_audit(active: ActiveSpan) -> bool:
    span = active.span
    return span.effect in WRITES and not (
        span.audited or interceptor.active or runtime.get().settings.disabled
    )


def _audit(active: ActiveSpan) -> None:
    """Store the audit intent of a write tool. If that fails, raise, so that the tool does not run."""
    sigterm.hold_if_ending()
    exporter, span = runtime.get(), active.span
    refusal = f"{span.name} did not run, as its audit entry cannot be stored"
    if runtime.settings_error:
        raise BacktrailError(f"{refusal}: {runtime.settings_error}")
    active.idempotency_key()
    try:
        exporter.record_intent(span)
    except Exception as error:
        span.effect = None  # it had none, and its trace must not wait for the same broken log
        raise_if_from_signal(error)
        raise StoreUnavailable(f"{refusal}: {error}") from error
    span.audited = True
