"""The seam of a replay: it decides, for each call of the agent, between the recording and the real thing."""

import inspect
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from backtrail.replay import http
from backtrail.replay.matching import alike_json
from backtrail.replay.prompts import Prompts
from backtrail.replay.recorded_replies import RecordedReplies
from backtrail.replay.recording import Divergence, Experiment, Outcome, RecordedCall, Recording
from backtrail.replay.stubs import Stub, check_arguments, until_cancelled
from backtrail.sdk.arguments import Arguments
from backtrail.sdk.exceptions import Braked
from backtrail.sdk.span import ActiveSpan, current
from backtrail.trace.raw import RawSpan
from backtrail.trace.values import decode

Function = Callable[..., Any]


class ReplayInterceptor:
    """`halt` ends the process, so that no `except` or `finally` of the agent can go on after a divergence."""

    def __init__(
        self,
        recording: Recording,
        experiment: Experiment,
        prompts: Prompts,
        halt: Callable[[Divergence], NoReturn],
    ) -> None:
        self.outcome = Outcome(spans=[], stop="running")
        self.open_frames: dict[str, ActiveSpan] = {}
        self.stray_runs: set[str] = set()  # made for a call that was in no run, as a bare thread's is
        self.untyped: set[str] = set()  # calls whose object came back as a dict for want of an annotation
        self.answers = RecordedReplies(recording)
        self.prompt = prompts.choose
        self._recording = recording
        self._experiment = experiment
        self._halt = halt
        self._live: set[str] = set()
        self._unmade: set[str] = set()
        self._lock = threading.RLock()

    def is_live(self) -> bool:
        """Whether the code now running is within a call that really runs."""
        frame = current.get()
        call = frame and frame.nearest("tool", "model")
        return bool(call and call.span.id in self._live)

    def note(self, note: str) -> None:
        if note not in self.outcome.notes:
            self.outcome.notes.append(note)

    def run_id(self, frame: ActiveSpan) -> str:
        return self._recording.run

    def idempotency_key(self) -> str | None:
        keys = self.answers.loose_keys
        return keys.popleft() if keys else None

    def body(self, frame: ActiveSpan, function: Function) -> Function:
        self._follow(frame)
        span, experiment = frame.span, self._experiment
        if span.kind == "model" and experiment.asks_model:
            return partial(self._ask_model, frame, function)
        if span.kind == "tool" and span.effect == "read" and experiment.live_reads:
            self._match(frame, function)
            self._go_live(span)
            return function
        return partial(
            self._send_nothing if span.instrumentation == "wrap" else self._answer, frame, function
        )

    def record(self, span: RawSpan) -> None:
        self.open_frames.pop(span.id, None)
        place = self.outcome.matches.get(span.id)
        if span.id in self._live:
            self._live.discard(span.id)
            if place is not None and _answers_otherwise(self._recording.calls[place], span):
                self.outcome.changed_data.append(span.id)
        elif place is not None and span.kind == "model":  # the limits have counted it, and nothing was spent
            span.cost = 0.0
        if span.id not in self._unmade:
            self.outcome.spans.append(span)

    def _follow(self, frame: ActiveSpan | None) -> None:
        while frame and frame.span.id not in self.open_frames:
            if frame.span.status == "open":
                self.open_frames[frame.span.id] = frame
            if frame.owner:
                self.stray_runs.add(frame.owner.span.id)
            frame = frame.parent

    def _go_live(self, span: RawSpan) -> None:
        if span.id not in self._live:
            self._live.add(span.id)
            self.outcome.live.append(span.id)

    def _ask_model(self, frame: ActiveSpan, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        span, model = frame.span, self._experiment.model
        self._go_live(span)
        if span.instrumentation == "wrap":
            args = (http.redirected(args[0], span.name, self._experiment), *args[1:])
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
                frame.set("request", request | {"model": model})
        return function(*args, **kwargs)

    def _answer(self, frame: ActiveSpan, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        check_arguments(function, args, kwargs)
        call = self._reply_to(frame, function)
        frame.span.model = call.model or frame.span.model
        for field, amount in call.usage.items():
            setattr(frame.span, field, amount)
        double = Stub(function, call, self.note)
        if double.returns is Any and b"{" in (call.output or b"")[:2]:
            self.untyped.add(call.name)
        return double.reply()

    def _send_nothing(self, frame: ActiveSpan, send: Function, /, request: Any, **options: Any) -> Any:
        call = self._reply_to(frame, send)
        streamed = bool(isinstance(frame.span.request, bytes) and decode(frame.span.request).get("stream"))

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

    def _reply_to(self, frame: ActiveSpan, function: Function) -> RecordedCall:
        span, call = frame.span, self._match(frame, function)
        if call is None:
            if self._recording.timed_out and self.answers.all_given and frame.meters:
                self._time_out(frame)
            what = f"{span.name} has no recorded reply"
            if frame.owner and self._recording.calls:
                what += " (it is called outside the run, as from a bare thread, where no run records it)"
            nearest = self.answers.nearest(_asked(frame))
            self._halt(Divergence(why="unanswered", what=what, span=span.id, nearest=nearest))
        if call.not_kept:
            what = f"the reply of {span.name} is not in the vault ({call.not_kept})"
            self._halt(Divergence(why="not_kept", what=what, span=span.id))
        if call.stand_in:
            self.note(f"A value of {span.name} had no JSON form, so the replay used its stand-in.")
        return call

    def _match(self, frame: ActiveSpan, function: Function) -> RecordedCall | None:
        span, outcome = frame.span, self.outcome
        with self._lock:
            if span.id not in outcome.matches:  # else this is a client trying again
                defaults = Arguments(function).defaults if span.kind == "tool" else {}
                if (match := self.answers.take(_asked(frame), defaults)) is None:
                    return None
                outcome.matches[span.id] = match.place
                if match.changed:
                    outcome.changed_requests.append(span.id)
        call = self._recording.calls[outcome.matches[span.id]]
        span.idempotency_key = call.idempotency_key
        return call

    def _time_out(self, frame: ActiveSpan) -> NoReturn:
        self._unmade.add(frame.span.id)
        if run := frame.nearest("run"):
            run.span.brake = "timeout"
        raise Braked("timeout", "as in the recorded run")


def _asked(frame: ActiveSpan) -> RecordedCall:
    span, step, nested = frame.span, None, False
    around = frame.parent
    while around:
        kind = around.span.kind
        nested = nested or kind in ("tool", "model")
        if step is None and around.parent and kind in ("step", "run"):
            step = around.span.name
        around = around.parent
    return RecordedCall(
        kind="tool" if span.kind == "tool" else "model",
        name=span.name,
        input=span.input if isinstance(span.input, bytes) else None,
        request=span.request if isinstance(span.request, bytes) else None,
        step=step,
        nested=nested,
    )


def _answers_otherwise(call: RecordedCall, span: RawSpan) -> bool:
    if call.not_kept or "cancelled" in (call.status, span.status):
        return False
    if bool(call.error or call.rejection) != (span.status != "ok"):
        return True
    return span.status == "ok" and isinstance(span.output, bytes) and not alike_json(call.output, span.output)
