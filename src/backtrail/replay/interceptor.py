"""Decides, for each call of the agent, whether it gets a recorded reply or runs live."""

import inspect
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NoReturn, TypeVar

from msgspec import structs

from backtrail.errors import BacktrailError
from backtrail.integrations.framework_call import CallSpan
from backtrail.integrations.framework_run import end_state
from backtrail.privacy.pseudonyms import withheld_in
from backtrail.replay import http
from backtrail.replay.edits import with_arguments, with_reply
from backtrail.replay.histories import MessagePool
from backtrail.replay.live_calls import Forker
from backtrail.replay.live_state import OpenSpans
from backtrail.replay.matching import alike_json
from backtrail.replay.prompts import Prompts
from backtrail.replay.recorded_replies import RecordedReplies
from backtrail.replay.recording import READ_IT_LIVE, Divergence, Experiment, Outcome, RecordedCall, Recording
from backtrail.replay.stubs import Stub, check_arguments, until_cancelled
from backtrail.sdk.arguments import Arguments
from backtrail.sdk.exceptions import Braked
from backtrail.sdk.span import ActiveSpan
from backtrail.trace.raw import RawSpan
from backtrail.trace.values import decode, snapshot

Function = Callable[..., Any]
T = TypeVar("T")
_MAY_HOLD_A_HISTORY = {"model": ("input",), "step": ("input", "output"), "other": ("input", "output")}
_LARGE_BYTES = 4096
_RETURN_DATA = "Have the tool in the note return plain data, a dataclass or a pydantic model."
_JOIN_THE_RUN = "Make the call through contextvars.copy_context().run of the run, and record the run again"
_USE_LINUX = (
    "On macOS, a live read can write no file, and connects only through Python or psycopg 3. Try Linux."
)


class ReplayInterceptor:
    """Takes over the agent's tool and model calls.

    `halt` ends the process, so that no `except` or `finally` in the agent can continue after a divergence.
    """

    def __init__(
        self,
        recording: Recording,
        experiment: Experiment,
        prompts: Prompts,
        halt: Callable[[Divergence], NoReturn],
        outside: Forker,
    ) -> None:
        self.storage: dict[Hashable, Any] = {}
        self.outcome = Outcome(spans=[], stop="running")
        self.open_spans: dict[str, ActiveSpan] = {}
        self.stray_runs: set[str] = set()  # opened for calls outside any run, as from a bare thread
        self.untyped: set[str] = set()  # calls that returned a plain dict because they have no annotation
        self.replies = RecordedReplies(recording)
        self.prompts = prompts
        self.prompt = prompts.choose
        self.halt = halt
        self._recording = recording
        self._experiment = experiment
        self._outside = outside
        self._messages = MessagePool()
        self._live: set[str] = set()
        self._models: dict[str, str | None] = {}  # what each live turn asks in place of its own
        self._not_made: set[str] = set()
        self._unreadable: set[str] = set()  # the states whose live read has failed
        self._past_start = recording.start is None
        self.lock = threading.RLock()

    def note(self, note: str) -> None:
        if note not in self.outcome.notes:
            self.outcome.notes.append(note)

    def _note_inexact(self, note: str, cure: str = _RETURN_DATA) -> None:
        self.outcome.inexact = cure
        self.note(note)

    def run_id(self, active: ActiveSpan) -> str:
        return self._recording.run

    def idempotency_key(self) -> str | None:
        keys = self.replies.loose_keys
        return keys.popleft() if keys else None

    @property
    def records_state(self) -> bool:
        return bool(self._recording.earlier)

    @property
    def instrumented(self) -> bool:
        return self._recording.instrumented

    def has_reply(self, active: ActiveSpan) -> bool:
        is_live = self._experiment.asks_model and self._past_start and not self._experiment.new_turns_only
        return not is_live and self.replies.holds(self._as_call(active))

    def states(self, name: str) -> list[tuple[bytes, bytes, bytes | None]]:
        found = [state for state in self._recording.state if state.name == name]
        if why := next((state.not_kept for state in found if state.not_kept), None):
            self.halt(Divergence(why="not_kept", what=f"the state {name} is not in the vault ({why})"))
        return [(state.input or b"{}", state.output or b"null", state.request) for state in found]

    def read_state(self, active: ActiveSpan, read: Function, recorded: Any, content: Function) -> Any:
        span, experiment = active.span, self._experiment
        is_live = experiment.live_reads and experiment.new_reads is None and self._past_start
        kept = [each.input for each in self._recording.state if each.never_live and each.name == span.name]
        if not is_live or span.input in kept or span.name in self._unreadable:
            return recorded
        try:
            found = read() if self._outside.is_fork else self._outside.start(read).get()
        except Exception as error:
            self._unreadable.add(span.name)
            self.note(
                f"{span.name} keeps its recorded replies: reading it failed with {type(error).__name__}."
            )
            return recorded
        if alike_json(snapshot(content(recorded))[0], snapshot(content(found))[0]):
            found = recorded
        else:
            self.outcome.changed_data.append(span.id)
        self._go_live(span)
        end_state(active, found)
        return found

    def body(self, active: ActiveSpan, function: Function) -> Function:
        self._track(active)
        span, start = active.span, self._recording.start
        if isinstance(active, CallSpan) and active.call.always_runs:
            self._match(active, function)
            return function
        if span.kind == "model" and self._asks_live(active, function):
            return partial(self._ask_model, active, function)
        if span.kind == "tool" and self._reads_live(active, function):
            self._go_live(span)
            if start and start.arguments and self._is_chosen(span):
                return partial(self._run_with_arguments, active, function, start.arguments)
            return partial(self._run_live, active, function)
        return partial(
            self._recorded_response if span.instrumentation == "wrap" else self._recorded_reply,
            active,
            function,
        )

    def _asks_live(self, active: ActiveSpan, function: Function) -> bool:
        if self._experiment.asks_model and not self._past_start:
            self._match(active, function)  # this may be the turn to start from
        if self._experiment.new_turns_only and active.span.id not in self._live:
            # A decorated function may build its request inside, where its arguments do not show a change.
            is_whole_request = active.span.instrumentation == "wrap" or isinstance(active, CallSpan)
            return not (is_whole_request and self.replies.holds(self._as_call(active)))
        return self._experiment.asks_model and self._past_start

    def _reads_live(self, active: ActiveSpan, function: Function) -> bool:
        span, start = active.span, self._recording.start
        if span.effect is None and self._experiment.live_reads:
            self.outcome.undeclared.add(span.name)
        if span.effect != "read" or not self._experiment.live_reads:
            return False
        if (call := self._match(active, function)) and call.never_live:
            return False
        if (allowed := self._experiment.new_reads) is not None:
            return span.name in allowed and span.id not in self.outcome.matches
        if start is None or span.id not in self.outcome.matches:
            return self._past_start
        if self._is_chosen(span):
            return start.reply is None
        return self.outcome.matches[span.id] >= start.live_from

    def _is_chosen(self, span: RawSpan) -> bool:
        start = self._recording.start
        return start is not None and self.outcome.matches.get(span.id) == start.place

    def record(self, span: RawSpan) -> None:
        self.open_spans.pop(span.id, None)
        index = self.outcome.matches.get(span.id)
        if span.id in self._live:
            self._live.discard(span.id)
            is_same_read = span.kind == "tool" and span.id not in self.outcome.edited
            if is_same_read and span.error and self._outside.is_confined:  # the sandbox may be why
                self._note_inexact(f"The live read {span.name} failed with {span.error.type}.", _USE_LINUX)
            elif index is not None and is_same_read and _reply_changed(self._recording.calls[index], span):
                self.outcome.changed_data.append(span.id)
        elif index is not None and span.kind == "model":  # the limits have counted it, but it cost nothing
            span.cost = 0.0
        self._share_values(span)
        if span.id not in self._not_made:
            self.outcome.spans.append(span)

    def _share_values(self, span: RawSpan) -> None:
        """Keep one copy of each message, however many model calls and steps get the history."""
        span.input = self._messages_of(span) or span.input
        for field in _MAY_HOLD_A_HISTORY.get(span.kind, ()):
            if isinstance(value := getattr(span, field), bytes) and len(value) > _LARGE_BYTES:
                self.outcome.pieces.setdefault(span.id, {})[field] = self._messages.pieces(value)
                setattr(span, field, None)

    def _messages_of(self, span: RawSpan) -> list[bytes] | None:
        return (
            self._messages.split(span.input)
            if span.kind == "model" and isinstance(span.input, bytes)
            else None
        )

    def _as_call(self, active: ActiveSpan) -> RecordedCall:
        call = _as_call(active)
        if messages := self._messages_of(active.span):
            call.input, call.messages = None, messages
        return call

    def _track(self, active: ActiveSpan | None) -> None:
        while active and active.span.id not in self.open_spans:
            if active.span.status == "open":
                self.open_spans[active.span.id] = active
            if active.owner:
                self.stray_runs.add(active.owner.span.id)
            active = active.parent

    def _go_live(self, span: RawSpan) -> None:
        if span.id not in self._live:
            self._live.add(span.id)
            self.outcome.live.append(span.id)

    def _ask_model(self, active: ActiveSpan, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        span, experiment = active.span, self._experiment
        model = self._models.setdefault(span.id, experiment.model_for(span))  # a client may retry
        self._go_live(span)
        if span.instrumentation == "wrap":
            request = http.redirected(args[0], span, structs.replace(experiment, model=model), self.outcome)
            args = (function, request, *args[1:])
        elif model and "model" in (signature := inspect.signature(function)).parameters:
            bound = signature.bind(*args, **kwargs)
            bound.arguments["model"] = model
            args, kwargs = bound.args, bound.kwargs
        elif model and "model" in kwargs:
            kwargs["model"] = model
        else:
            model = None
        if model:
            span.model = span.requested_model = model
            if isinstance(span.request, bytes) and "model" in (request := decode(span.request)):
                active.set("request", request | {"model": model})
        if span.instrumentation == "wrap":
            return http.send_live(self._outside, *args, **kwargs)
        return self._run_live(active, function, *args, **kwargs)

    def _run_with_arguments(
        self, active: ActiveSpan, function: Function, arguments: dict[str, Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        args, kwargs = self._edit(active, partial(with_arguments, active, function, args, kwargs, arguments))
        return self._run_live(active, function, *args, **kwargs)

    def _edit(self, active: ActiveSpan, change: Callable[[], T]) -> T:
        try:
            changed = change()
        except BacktrailError as error:
            self.halt(Divergence(why="not_changed", what=str(error), span=active.span.id))
        self.outcome.edited.append(active.span.id)
        return changed

    def _run_live(self, active: ActiveSpan, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not self._outside.is_fork:
            return self._outside.start(partial(function, *args, **kwargs), _LiveCall(self, active)).get()
        return function(*args, **kwargs)

    def _recorded_reply(self, active: ActiveSpan, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        check_arguments(function, args, kwargs)
        call = self._reply_to(active, function)
        active.span.model = call.model or active.span.model
        for field, amount in call.usage.items():
            setattr(active.span, field, amount)
        has_rows = call.kind == "tool" and bool(call.request) and not isinstance(active, CallSpan)
        stub = Stub(function, call, self._note_inexact, has_rows=has_rows)
        if isinstance(active, CallSpan):  # it rebuilds the reply itself
            active.span.request, active.rejection = call.request, call.rejection
        elif stub.returns is Any and not has_rows and b"{" in (call.output or b"")[:2]:
            self.untyped.add(call.name)
        return stub.reply()

    def _recorded_response(self, active: ActiveSpan, send: Function, /, request: Any, **options: Any) -> Any:
        call = self._reply_to(active, send)
        streamed = bool(isinstance(active.span.request, bytes) and decode(active.span.request).get("stream"))

        async def respond() -> Any:
            if call.status == "cancelled" and call.output is None:
                await until_cancelled(call)
            response = http.recorded_response(request, call, streamed)
            if not options.get("stream"):
                await response.aread()
            return response

        if inspect.iscoroutinefunction(send):
            return respond()
        response = http.recorded_response(request, call, streamed)
        if not options.get("stream"):
            response.read()
        return response

    def _reply_to(self, active: ActiveSpan, function: Function) -> RecordedCall:
        span, call = active.span, self._match(active, function)
        if call is None:
            if self._recording.timed_out and self.replies.all_given and active.meters:
                self._time_out(active)
            what = f"{span.name} has no recorded reply"
            if active.owner and (self._recording.calls or self._is_beside_a_run(active)):
                what += f" (it is called outside the run, as from a bare thread or a queue. {_JOIN_THE_RUN})"
                self.outcome.inexact = f"{_JOIN_THE_RUN}."  # the original may have made the same call
            nearest = self.replies.nearest(self._as_call(active))
            self.halt(Divergence(why="unanswered", what=what, span=span.id, nearest=nearest))
        if (start := self._recording.start) and start.reply is not None and self._is_chosen(span):
            call = self._edit(active, partial(with_reply, active, call, start.reply))
        if call.not_kept:
            what = f"the reply of {span.name} is not in the vault ({call.not_kept})"
            self.halt(Divergence(why="not_kept", what=what, span=span.id))
        if call.stand_in:
            self._note_inexact(f"The reply of {span.name} had no JSON form, so it came as a description.")
        if call.kind == "tool" and withheld_in(call.output or b""):
            note = f"The reply of {span.name} came without its credentials and confidential text."
            self._note_inexact(note, READ_IT_LIVE)
        return call

    def _is_beside_a_run(self, active: ActiveSpan) -> bool:
        return bool(
            active.run.thread_of or any(not span.span.outside for span in self.open_spans.copy().values())
        )

    def _match(self, active: ActiveSpan, function: Function) -> RecordedCall | None:
        span, outcome = active.span, self.outcome
        with self.lock:
            if span.id not in outcome.matches:  # otherwise the client is retrying
                defaults = Arguments(function).defaults if span.kind == "tool" else {}
                if (match := self.replies.take(self._as_call(active), defaults)) is None:
                    return None
                outcome.matches[span.id] = match.place
                span.input = match.arguments or span.input
                if (start := self._recording.start) and match.place == start.live_from:
                    self._past_start = True
                elif match.changed:
                    outcome.changed_requests.append(span.id)
        call = self._recording.calls[outcome.matches[span.id]]
        span.idempotency_key = call.idempotency_key
        return call

    def _time_out(self, active: ActiveSpan) -> NoReturn:
        self._not_made.add(active.span.id)
        if run := active.nearest("run"):
            run.span.brake = "timeout"
        raise Braked("timeout", "as in the recorded run")


class _LiveCall:
    """Brings back the calls made inside a live call. Those that may not run live get recorded replies."""

    def __init__(self, interceptor: ReplayInterceptor, active: ActiveSpan) -> None:
        self._interceptor = interceptor
        self._open = OpenSpans(active)

    def begin(self, finish: Callable[[], NoReturn]) -> None:
        interceptor = self._interceptor
        interceptor.outcome = Outcome(spans=[], stop="running")
        interceptor.lock = threading.RLock()  # another thread may have held it
        around = set(interceptor.open_spans)

        def halt(divergence: Divergence) -> NoReturn:
            interceptor.outcome.divergence = divergence
            for inner in interceptor.open_spans.keys() - around:
                interceptor.open_spans[inner].end("cancelled")
            finish()

        interceptor.halt = halt

    def collect(self) -> Any:
        return self._interceptor.outcome, self._interceptor.prompts.replaced, self._open.changes()

    def apply(self, changes: Any) -> None:
        interceptor, (inner, prompts, changed) = self._interceptor, changes
        self._open.apply(changed[0], changed[1], inner)
        with interceptor.lock:
            interceptor.outcome.extend(inner)
            interceptor.prompts.replaced |= prompts
            for index in inner.matches.values():
                interceptor.replies.mark_used(index)
        if inner.divergence:
            interceptor.halt(inner.divergence)


def _as_call(active: ActiveSpan) -> RecordedCall:
    span, step, nested = active.span, None, False
    outer = active.parent
    while outer:
        kind = outer.span.kind
        nested = nested or kind in ("tool", "model")
        if step is None and outer.parent and kind in ("step", "run"):
            step = outer.span.name
        outer = outer.parent
    return RecordedCall(
        kind="tool" if span.kind == "tool" else "model",
        name=span.name,
        input=span.input if isinstance(span.input, bytes) else None,
        request=span.request if isinstance(span.request, bytes) else None,
        step=step,
        nested=nested,
    )


def _reply_changed(call: RecordedCall, span: RawSpan) -> bool:
    if call.not_kept or "cancelled" in (call.status, span.status):
        return False
    if bool(call.error or call.rejection) != (span.status != "ok"):
        return True
    return span.status == "ok" and isinstance(span.output, bytes) and not alike_json(call.output, span.output)
