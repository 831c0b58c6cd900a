"""Returns a recorded reply in place of a decorated function: plain, awaited or iterated, as that would be."""

import inspect
from collections import abc
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache
from typing import Any, Literal, get_args, get_origin

from backtrail.integrations.framework_run import read_reply_value
from backtrail.replay.deserialize import annotation, deserialize_masked, innermost, rebuild_exception
from backtrail.replay.recording import RecordedCall
from backtrail.sdk.exceptions import Rejected
from backtrail.trace.values import decode

CallStyle = Literal["plain", "await", "iterate", "iterate async"]
_BY_ANNOTATION: dict[Any, CallStyle] = {
    **dict.fromkeys((abc.Iterator, abc.Generator), "iterate"),
    **dict.fromkeys((abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable), "iterate async"),
    **dict.fromkeys((abc.Awaitable, abc.Coroutine), "await"),
}
_CANCEL_GRACE_S = 1.0


class Stub:
    def __init__(
        self, function: Callable[..., Any], call: RecordedCall, note: Callable[[str], None], *, has_rows: bool
    ) -> None:
        """With `has_rows`, the call's `request` lists the classes of its reply."""
        self._has_rows = has_rows
        self._function = function
        self._call = call
        self._note = note
        self._style, self.returns = _style_and_type(function)

    def reply(self) -> Any:
        styles = {"await": self._awaited, "iterate": self._items, "iterate async": self._items_async}
        return styles.get(self._style, self._value)()

    def _value(self) -> Any:
        if not (self._call.rejection and self._call.output):  # an MCP server returns its errors
            self._fail_as_recorded()
        reply = decode(self._call.output or b"null")
        return read_reply_value(reply, self._call.request) if self._has_rows else self._typed(reply)

    async def _awaited(self) -> Any:
        if self._call.status == "cancelled":
            await until_cancelled(self._call)
        return self._value()

    def _items(self) -> Iterator[Any]:
        output = decode(self._call.output or b"[]")
        yield from map(self._typed, output if type(output) is list else filter(None, [output]))
        self._fail_as_recorded()

    async def _items_async(self) -> AsyncIterator[Any]:
        for item in self._items():
            yield item

    def _fail_as_recorded(self) -> None:
        if rejection := self._call.rejection:
            raise Rejected(rejection.reason, rejection.kind)
        if self._call.error:
            raise rebuild_exception(self._call.error, self._function)

    def _typed(self, value: Any) -> Any:
        try:
            return deserialize_masked(value, self.returns)
        except ValueError as kind:
            self._note(f"The reply of {self._call.name} does not convert to {kind}, and came as plain JSON.")
            return value


async def until_cancelled(call: RecordedCall) -> None:
    """Wait for the agent to cancel this call, as it did in the recorded run."""
    import asyncio

    await asyncio.sleep((call.duration_s or 0) + _CANCEL_GRACE_S)
    raise TimeoutError(f"{call.name} was cancelled in the recorded run")


def check_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise the same `TypeError` as the real call would for these arguments."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        inspect.getcallargs(inspect.unwrap(function), *args, **kwargs)
        raise
    except ValueError:  # it has no signature
        pass


@cache
def _style_and_type(function: Callable[..., Any]) -> tuple[CallStyle, Any]:
    """Return how the function delivers its result, and the type of that result or of its items."""
    returns, inner = annotation(function, "return"), innermost(function)
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner):
        return "await", returns
    style = _BY_ANNOTATION.get(get_origin(returns) or returns)
    if inspect.isasyncgenfunction(inner):
        style = "iterate async"
    elif inspect.isgeneratorfunction(inner):
        style = "iterate"
    if style is None:
        return "plain", returns
    return style, (get_args(returns) or (Any,))[-1 if style == "await" else 0]
