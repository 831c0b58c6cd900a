"""Records a call that a framework dispatches, exactly as if its function had a decorator."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from backtrail.errors import BacktrailError
from backtrail.integrations.framework_run import FrameworkRun, note_turn, read_reply_value, set_reply
from backtrail.integrations.patching import setting
from backtrail.sdk import calls, guard, interceptor, runtime
from backtrail.sdk.calls import ToolDeclaration, declaration_of
from backtrail.sdk.span import ActiveSpan, current, parent_span
from backtrail.sdk.traced import Traced, audit_async, version_of
from backtrail.trace.framework_errors import control_flow_status, refusal_of
from backtrail.trace.records import Effect, Failure, Kind, Rejection
from backtrail.trace.values import decode

Body = Callable[[], Any]


@dataclass
class ToolRequest:
    """A call as the model asked for it. The layer that runs it takes it, and deeper layers leave it alone."""

    name: str
    arguments: Any
    call_id: str | None
    taken: bool = False


_request: ContextVar[ToolRequest | None] = ContextVar("backtrail.tool_request", default=None)


def read_arguments(given: Any) -> Any:
    """Return a call's arguments, which a model sends as JSON text that may be invalid."""
    try:
        return decode(given) if given and type(given) is str else given or {}
    except (ValueError, RecursionError):
        return given


def dispatching(request: ToolRequest) -> AbstractContextManager[None]:
    return setting(_request, request)


def take_request() -> ToolRequest | None:
    request = _request.get()
    if request is None or request.taken:
        return None
    request.taken = True
    return request


class Returned(NamedTuple):
    """Marks what the framework's own code returned, as opposed to a recorded reply."""

    value: Any
    details: Any = None  # what the call learnt as it ran, which for a live read is in another process


class FrameworkCall:
    """One call. A subclass says how it is described, and how its result is stored and rebuilt."""

    kind: Kind = "tool"
    always_runs = False  # also in a replay
    declaration: ToolDeclaration | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        self.result: Any = None
        self.details: Any = None

    def describe(self, active: "CallSpan") -> None:
        raise NotImplementedError

    def details_of(self, result: Any) -> Any:
        return None

    def store(self, active: "CallSpan", result: Any) -> None:
        set_reply(active, result)

    def rebuild(self, active: "CallSpan", recorded: Any) -> Any:
        return read_reply_value(recorded, active.span.request)

    def as_reply(self, text: str, value: Any, recorded: Any) -> Any:
        """Return the text of `replay --reply` in the form that `rebuild` takes. `value` is its JSON."""
        return value

    def with_arguments(self, body: Any, was: dict[str, Any], changed: dict[str, Any]) -> Body:
        """Return the body with the arguments of `replay --set`, for a call that no model asked for."""
        args, keywords = list(body.args), dict(body.keywords)
        for name, value in changed.items():
            places = [
                place for place, given in enumerate(args) if isinstance(given, str) and given == was.get(name)
            ]
            if name in keywords:
                keywords[name] = value
            elif len(places) == 1:
                args[places[0]] = value
            else:
                known = ", ".join(was) or "none"
                raise BacktrailError(f"--set cannot change {name} in {self.name}. It was given: {known}.")
        return partial(body.func, *args, **keywords)

    def join(self, chunks: list[Any]) -> Any:
        """Return the result that a stream's chunks add up to."""
        return chunks

    def around(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make the call, plain or async as the original is."""
        body = partial(original, *args, **kwargs)
        return self.run_async(body) if inspect.iscoroutinefunction(original) else self.run(body)

    def run(self, body: Body) -> Any:
        return self._unpack(_traced(self, body))

    async def run_async(self, body: Callable[[], Awaitable[Any]]) -> Any:
        return self._unpack(await _traced_async(self, body))

    def _unpack(self, outcome: Any) -> Any:
        if type(outcome) is Returned:
            return outcome.value
        if isinstance(self.result, Exception):  # a recorded pause, or a reply that does not fit
            raise self.result
        return self.result


class CallSpan(ActiveSpan):
    def __init__(self, call: FrameworkCall, parent: ActiveSpan | None) -> None:
        super().__init__(call.kind, call.name, parent)
        self.call = call
        self.declaration = call.declaration
        self.rejection: Rejection | None = None  # of an MCP call that this tool passed on
        self._chunks: list[Any] = []
        call.describe(self)

    def streamed(self, item: Any) -> Any:
        self._chunks.append(item)
        return ""

    def streamed_output(self) -> bytes | None:
        if self._chunks:
            self.call.store(self, self.call.join(self._chunks))
        return self.span.output if isinstance(self.span.output, bytes) else None

    def finish(self, output: Any = None) -> None:
        try:
            if type(output) is Returned:
                self.call.details = output.details
                self.call.store(self, output.value)
            else:
                self._take_recorded(output)
            self._end_with_reply()
        except Exception as error:
            guard.on_error(error)
            super().finish(output)

    def fail(self, error: BaseException) -> None:
        with suppress(Exception):
            if control_flow_status(type(error).__name__):
                set_reply(self, error)
            elif type(error).__name__ == "ModelBehaviorError":  # the Agents SDK validates inside the call
                self.span.rejection = refusal_of(Failure("", str(error)))
        super().fail(error)

    def _take_recorded(self, reply: Any) -> None:
        self.set("output", reply)
        try:
            self.call.result = self.call.rebuild(self, reply)
        except Exception as error:  # an eval case was edited
            self.call.result = BacktrailError(
                f"The recorded reply of {self.span.name} does not have the form that its framework needs "
                f"({type(error).__name__}). Correct it in the case, or add the case again."
            )

    def _end_with_reply(self) -> None:
        if isinstance(self.call.result, Exception):
            super().fail(self.call.result)
        else:
            self.span.rejection = self.rejection
            self.end("rejected" if self.rejection else "ok")


def _call(call: FrameworkCall, body: Body) -> Any:
    result = body()
    return Returned(result, call.details_of(result))


async def _call_async(call: FrameworkCall, body: Body) -> Any:
    result = await body()
    return Returned(result, call.details_of(result))


def _describe(parent: ActiveSpan | None, given: dict[str, Any]) -> ActiveSpan:
    return CallSpan(given["call"], parent)


_traced = Traced(_call, _describe).wrapper(_call)
_traced_async = Traced(_call_async, _describe).wrapper(_call_async)


class FrameworkToolCall(FrameworkCall):
    """A tool call. It takes on the options of a `@backtrail.tool` on its function, or of the same name."""

    def __init__(self, request: ToolRequest, function: Any = None, effect: Effect | None = None) -> None:
        """`effect` applies where neither a decorator nor `[tools]` gives one."""
        self.declaration = declared = declaration_of(function, request.name)
        super().__init__(declared.name if declared else request.name)
        self._request = request
        self._function = function
        self._effect = (
            (declared and declared.effect) or runtime.get().settings.effect_of(request.name) or effect
        )

    def describe(self, active: CallSpan) -> None:
        span, arguments = active.span, self._request.arguments
        if self.declaration:
            self.declaration.apply(span)
            self.declaration.is_shared = True
        elif self._function:
            span.version = version_of(self._function)
        span.effect, span.call_id = self._effect, self._request.call_id
        active.set("input", arguments if type(arguments) is dict else {"input": arguments})
        if isinstance(run := active.outermost(), FrameworkRun):
            run.made_calls.add(span.call_id)

    def run(self, body: Body) -> Any:
        return body() if self._left_to_decorator() or self._same_call() else super().run(body)

    async def run_async(self, body: Callable[[], Awaitable[Any]]) -> Any:
        if self._left_to_decorator():
            return await body()
        if outer := self._same_call():
            outer.span.effect = outer.span.effect or self._effect
            await audit_async(outer)
            return await self.run_within(outer, body)
        return await super().run_async(body)

    async def run_within(self, outer: ActiveSpan, body: Callable[[], Awaitable[Any]]) -> Any:
        """Run as a part of the call around this one."""
        return await body()

    def _same_call(self) -> ActiveSpan | None:
        """Return the tool around this one if it only passes the call on, as an adapter does."""
        parent = parent_span()
        outer = parent and parent.nearest("tool")
        return outer if outer and outer.span.name == self.name and not self._request.call_id else None

    def _left_to_decorator(self) -> bool:
        """Tell whether the replayed run had no `instrument()`, so that the decorator recorded the call."""
        return bool(self.declaration and interceptor.active and not interceptor.active.instrumented)


class ModelTurn(FrameworkCall):
    """A model call that no provider client makes."""

    kind = "model"

    def __init__(self, name: str, model: object, messages: Callable[[], Any]) -> None:
        super().__init__(name)
        self._model = model if isinstance(model, str) else None
        self._messages = messages

    def describe(self, active: CallSpan) -> None:
        active.span.mask = calls.masked_keys
        active.span.model = active.span.requested_model = self._model
        active.set("input", self._messages())
        note_turn(active)

    def open(self) -> CallSpan:
        """Open the span of a streamed turn, outside a replay. Raises `Braked` if a limit forbids it."""
        active = CallSpan(self, parent_span())
        active.open()
        return active


def is_unseen_turn(model: object, hooked: tuple[str, ...]) -> bool:
    """Tell whether a framework's model is called in a run, and nothing else records the call.

    `hooked` are the modules whose models call the openai or anthropic package, or pass the call on.
    """
    if isinstance(getattr(current.get(), "call", None), ModelTurn) or not parent_span():
        return False
    return not any(cls.__module__.startswith(hooked) for cls in type(model).__mro__)
