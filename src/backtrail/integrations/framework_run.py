"""Adds to a run what `instrument()` finds: its answer, user, session, pauses, limits and state."""

from collections import deque
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from copy import deepcopy
from functools import cache
from typing import Any, TypeVar

from backtrail.integrations.answers import returned_answer
from backtrail.integrations.patching import as_result_of
from backtrail.integrations.streamed_answers import StreamedAnswer
from backtrail.sdk import calls, guard, interceptor, runtime
from backtrail.sdk.exceptions import describe
from backtrail.sdk.scopes import Run
from backtrail.sdk.span import ActiveRun, ActiveSpan, parent_span
from backtrail.trace.framework_errors import brake_in
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Kind, Rejection, Status
from backtrail.trace.typed_values import flatten, restore
from backtrail.trace.values import decode, encode, printable, snapshot

T = TypeVar("T")

LANGGRAPH_CHECKPOINT = "langgraph.checkpoint"
LANGGRAPH_HISTORY = "langgraph.channel_history"
OPENAI_AGENTS_SESSION = "openai_agents.session"
PYDANTIC_AI_HISTORY = "pydantic_ai.history"
CONVERSATION_STATES = (LANGGRAPH_CHECKPOINT, LANGGRAPH_HISTORY, OPENAI_AGENTS_SESSION, PYDANTIC_AI_HISTORY)
"""The states that each run of a conversation leaves to the next."""
LANGGRAPH_STORE = "langgraph.store"
_TURNS_KEPT = 16  # as many as may stream their replies at once


class FrameworkRun(ActiveSpan):
    """The span of `@backtrail.run` once `instrument()` has been called."""

    def __init__(self, kind: Kind, name: str, parent: ActiveSpan | None, run: ActiveRun) -> None:
        super().__init__(kind, name, parent, run)
        run.info.instrumented = True
        self.turns: deque[RawSpan] = deque(maxlen=_TURNS_KEPT)
        self.made_calls: set[str | None] = set()  # the ids of the tool calls since the last turn
        self.paused = False
        # Those that a framework began, by rank. The highest is the run's session, unless it has another.
        self.new_sessions: list[tuple[bool, int, str]] = []
        self._state_seen: set[Hashable] = set()
        self._streamed = StreamedAnswer()

    def is_first(self, *key: Hashable) -> bool:
        """Tell whether the run meets this key for the first time."""
        is_new = key not in self._state_seen
        self._state_seen.add(key)
        return is_new

    def forget(self, *key: Hashable) -> None:
        self._state_seen.discard(key)

    def finish(self, output: Any = None) -> None:
        try:
            # Starlette's streaming response
            if "body_iterator" in getattr(output, "__dict__", ()) and not self.keeps_output:
                output.body_iterator = Run.of(self).stream(output.body_iterator)
            output = returned_answer(output)
        except Exception as error:
            guard.on_error(error)
        super().finish(output)

    def streamed(self, item: Any) -> Any:
        try:
            text = self._streamed.add(item)
        except Exception as error:
            guard.on_error(error)
            return item
        return item if text is None else text

    def streamed_output(self) -> bytes | None:
        answer = self._streamed.answer(self.turns)
        return None if answer is None else snapshot(answer)[0]

    def end(self, status: Status, error: BaseException | None = None) -> None:
        if self.span.status == "open" and (self.holds == 1 or status != "ok"):
            for *_, session in sorted(self.new_sessions, reverse=True):
                self.identify(None, session)
            for record in at_end:
                record(self)
            if self.paused:
                self._record_paused_calls()
        super().end(status, error)

    @guard.suppress_internal_errors
    def _record_paused_calls(self) -> None:
        """Record the calls that wait for approval, so that none looks like a write of unknown outcome."""
        from backtrail.llm.messages import read_reply

        reply = self.turns[-1].output if self.turns else None
        for call in read_reply(decode(reply)).calls if isinstance(reply, bytes) else ():
            if call.id not in self.made_calls:
                report_unmade_call(self, call.name, call.arguments, call.id)


at_end: list[Callable[[FrameworkRun], None]] = []
"""Functions that record more state as a run ends."""


def current_run() -> FrameworkRun | None:
    parent = parent_span()
    root = parent and parent.outermost()
    return root if isinstance(root, FrameworkRun) else None


# A list, because LangChain calls an async model's handlers in a copy of the context.
_chat_spans: ContextVar[list[ActiveSpan] | None] = ContextVar("backtrail.chat_spans", default=None)


def on_chat_start(start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wrap the callback in which LangChain's instrumentation opens a chat model's span."""
    _chat_spans.set([])
    return start(*args, **kwargs)


def note_chat_span(active: ActiveSpan) -> None:
    if (spans := _chat_spans.get()) is not None:
        spans[:] = [span for span in spans if span.span.status == "open"] + [active]


def take_chat_span() -> ActiveSpan | None:
    """Return the span of a chat model that was called outside any run. LangChain never makes it current.

    Its client's request belongs under it. As a run of its own, the call would count twice.
    """
    spans = _chat_spans.get()
    _chat_spans.set(None)
    active = spans.pop(0) if spans else None
    return active if active and active.span.status == "open" else None


def in_tool() -> bool:
    """Tell whether this code runs inside a tool, as a sub-agent's does. A replay does not run it."""
    parent = parent_span()
    return bool(parent and parent.nearest("tool"))


@guard.suppress_internal_errors
def note_turn(active: ActiveSpan) -> None:
    if isinstance(run := active.outermost(), FrameworkRun) and not active.nearest("tool"):
        run.turns.append(active.span)
        run.made_calls = set()


@guard.suppress_internal_errors
def identify(*, user: object = None, session: object = None) -> None:
    """Take the user and session from a framework, unless the run has its own."""
    if (user or session) and (parent := parent_span()):
        parent.identify(printable(str(user)) if user else None, printable(str(session)) if session else None)


def on_pause(initialise: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Wrap the constructor of the object with which a framework pauses for a person's approval."""
    initialise(*args, **kwargs)
    if run := current_run():
        run.paused = True


def on_limit(initialise: Callable[..., None], error: Exception, /, *args: Any, **kwargs: Any) -> None:
    """Wrap the constructor of a framework's limit error, which counts even if the agent catches it."""
    initialise(error, *args, **kwargs)
    if not in_tool() and (parent := parent_span()) and (run := parent.nearest("run")):
        run.span.brake = run.span.brake or brake_in(describe(error))


def _report(kind: Kind, name: str, parent: ActiveSpan, given: Any) -> ActiveSpan:
    active = ActiveSpan(kind, name, parent)
    active.meters, active.span.mask = (), calls.masked_keys
    active.set("input", given)
    return active


@guard.suppress_internal_errors
def report_unmade_call(
    parent: ActiveSpan, name: str, arguments: Any, call_id: str | None, rejection: Rejection | None = None
) -> None:
    """Record a call that the framework rejected, or else put off until it is approved."""
    active = _report("tool", name, parent, arguments)
    span = active.span
    span.call_id, span.instrumentation, span.rejection = call_id, "reported", rejection
    active.open()
    active.end("rejected" if rejection else "paused")


def set_reply(active: ActiveSpan, value: Any) -> None:
    """Store a value as the span's output, and its classes as the span's request."""
    plain, types = flatten(value)
    active.set("output", plain)
    active.span.request = encode({"types": types}) if types else None


def read_reply_value(output: Any, request: object) -> Any:
    """Return the value that `set_reply` stored."""
    return restore(output, decode(request).get("types", ())) if isinstance(request, bytes) else output


def recording_run() -> FrameworkRun | None:
    """Return the current run if its state is to be recorded. What a confidential tool reads is not."""
    is_recorded = interceptor.active.records_state if interceptor.active else runtime.get().recording
    parent = parent_span()
    return current_run() if is_recorded and parent and not parent.span.confidential else None


@guard.suppress_internal_errors
def record_state(run: FrameworkRun, name: str, key: dict[str, Any], value: Any) -> None:
    """Record what the run read from a framework's storage, so that a replay needs no such storage."""
    end_state(state_span(run, name, key), value)


def state_span(run: FrameworkRun, name: str, key: dict[str, Any]) -> ActiveSpan:
    active = _report("other", name, run, key)
    active.span.instrumentation = "state"
    return active


def end_state(active: ActiveSpan, value: Any) -> None:
    active.open()
    set_reply(active, value)
    active.end("ok")


def recorded_states(name: str) -> list[tuple[dict[str, Any], Any]]:
    """Return, in a replay, the key and value of each state of that name, in the order they were read."""
    assert interceptor.active
    return [
        (decode(key), read_reply_value(decode(value), types))
        for key, value, types in interceptor.active.states(name)
    ]


@cache
def _unread_states(replay: object, name: str) -> list[tuple[dict[str, Any], Any]]:
    return recorded_states(name)


def take_state(name: str, key: dict[str, Any], *, repeat_last: bool = False) -> Any:
    """Return, in a replay, the next value that the recorded run read under this key, or else None."""
    unread = _unread_states(interceptor.active, name)
    places = [place for place, (recorded, _) in enumerate(unread) if recorded == key]
    if repeat_last and len(places) == 1:
        return deepcopy(unread[places[0]][1])
    return unread.pop(places[0])[1] if places else None


def in_replay_storage(key: Hashable, create: Callable[[], T]) -> T:
    """Return what a replay keeps in place of a framework's storage, and create it at first use."""
    assert interceptor.active
    storage = interceptor.active.storage
    found: T = storage[key] if key in storage else storage.setdefault(key, create())
    return found


def skip_in_replay(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wrap a method that writes to a framework's storage or telemetry."""
    return as_result_of(original, None) if interceptor.active else original(*args, **kwargs)
