"""Runs the agent once against one recording, in a process that ends with it."""

import threading
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

from backtrail.errors import BacktrailError
from backtrail.replay.entry import AgentCall, run_to_completion
from backtrail.replay.fresh_values import made
from backtrail.replay.interceptor import ReplayInterceptor
from backtrail.replay.live_calls import Forker
from backtrail.replay.prompts import Prompts
from backtrail.replay.recording import Divergence, Experiment, FreshValues, Outcome, Recording
from backtrail.replay.web_apps import application_of, run_in_application
from backtrail.sdk import interceptor
from backtrail.sdk.span import ActiveRun, ActiveSpan, new_run_id
from backtrail.trace.framework_errors import brake_in
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import RunInfo, Stop
from backtrail.trace.values import printable

_WAIT_S = 0.5
_TYPE_ERRORS = ("AttributeError", "TypeError")
_STOPS: dict[str, Stop] = {"ok": "answered", "cancelled": "cancelled"}


class ReplayAttempt:
    def __init__(
        self,
        recording: Recording,
        experiment: Experiment,
        prompts: Prompts,
        outside: Forker,
        leave: Callable[[Outcome | str], NoReturn],
    ) -> None:
        self.interceptor = ReplayInterceptor(recording, experiment, prompts, self._end, outside)
        self._recording = recording
        self._experiment = experiment
        self._prompts = prompts
        self._leave = leave
        self._ending = threading.Lock()
        self._deadline = 0.0  # for the calls that the agent leaves behind
        # The root span, in case the function opens no run.
        self._default_root = ActiveSpan(
            "run", recording.agent, None, ActiveRun.here(new_run_id(), recording.agent)
        )

    def play(self, function: Callable[..., Any]) -> Outcome:
        """Return the outcome. If the agent diverges or is late, the process ends through `leave` instead."""
        interceptor.active = self.interceptor
        made.pairs.clear()  # an earlier run may have been recorded by another process, with its own ids
        limit = self._experiment.timeout_s
        late = Divergence(why="timeout", what=f"the agent did not end within {limit:g} s")
        timer = threading.Timer(limit, self._end, [late])
        timer.start()
        try:
            call = AgentCall(function, self._recording.input, self.interceptor.note)
        except BacktrailError as error:
            self._leave(str(error))
        application = self._recording.instrumented and application_of(function)
        agent: Callable[[], Any] = call
        if application:
            agent = partial(run_in_application, application, call, self.interceptor.outcome)
        self._default_root.span.input = self._recording.input
        self._default_root.open()
        try:
            self._default_root.finish(run_to_completion(agent, self._awaits_late_calls))
        except BaseException as error:
            self._default_root.fail(error)
        self._wait_for_threads()
        timer.cancel()
        return self._summed_up(None)

    def _wait_for_threads(self) -> None:
        """Wait briefly for a call that the agent left to another thread."""
        while threading.active_count() > 2 and self._awaits_calls():
            time.sleep(0.01)

    def _awaits_late_calls(self) -> bool:
        return bool(self._recording.wait_s) and self._awaits_calls()

    def _awaits_calls(self) -> bool:
        """Tell whether calls are under way or still due, now that the agent has returned."""
        wait_s, interceptor = self._recording.wait_s, self.interceptor
        self._deadline = self._deadline or time.monotonic() + wait_s + _WAIT_S
        due = (wait_s or not self._experiment.asks_model) and not interceptor.replies.all_given
        return bool(interceptor.open_spans or due) and time.monotonic() < self._deadline

    def _end(self, divergence: Divergence | None) -> NoReturn:
        self._leave(self._summed_up(divergence))

    def _summed_up(self, divergence: Divergence | None) -> Outcome:
        self._ending.acquire()  # never released: any other thread that gets here waits for the process to end
        try:
            outcome = self._outcome(divergence)
        except Exception as error:
            self._leave(f"The replay could not be summed up: {type(error).__name__}: {error}")
        if error_text := self._prompts.ambiguous():
            self._leave(error_text)
        return outcome

    def _outcome(self, divergence: Divergence | None) -> Outcome:
        for active in [*self.interceptor.open_spans.copy().values(), self._default_root]:
            active.owner = None
            active.end("cancelled")
        outcome = self.interceptor.outcome
        outcome.spans = self._one_run(sorted(outcome.spans, key=attrgetter("order")))
        root = outcome.spans[0]
        root.brake = root.brake or (root.error and brake_in(root.error))
        outcome.stop = root.brake or _STOPS.get(root.status, "error")
        outcome.divergence = divergence
        outcome.fresh = FreshValues(made.ids.copy(), made.pairs.copy(), time.time())
        if root.error and root.error.type in _TYPE_ERRORS:
            untyped = ", ".join(["the run's arguments", *sorted(self.interceptor.untyped)])
            self.interceptor.note(
                f"Values come back as plain JSON unless annotated. Check the types of {untyped}."
            )
        outcome.unused_prompt = self._prompts.unused()
        return outcome

    def _one_run(self, spans: list[RawSpan]) -> list[RawSpan]:
        """Put the spans under one root and a new run id, whatever runs the agent opened."""
        default, strays = self._default_root.span, self.interceptor.stray_runs
        spans = [span for span in spans if span is not default and span.id not in strays]
        roots = [span for span in spans if span.parent is None and span.kind == "run"]
        named = [span for span in roots if span.name == self._recording.agent]
        root = (named or (roots if len(roots) == 1 else [default]))[0]
        root.order, root.parent = 0, None
        known = {span.id for span in spans} | {root.id}
        spans = [root, *(span for span in spans if span is not root)]
        sensitive = list({value: None for span in spans for value in span.sensitive or ()})
        for span in spans:
            if span is not root and span.parent not in known:
                span.parent = root.id
            span.run, span.sensitive = default.run, sensitive if span is root else None
            span.info = _info(root.info, self._recording) if span is root else None
            _make_encodable(span)
        return spans


def _info(info: RunInfo | None, recording: Recording) -> RunInfo:
    info = info or RunInfo()
    return RunInfo(
        agent=recording.agent,
        trigger=info.trigger,
        user=info.user,
        session=info.session,
        env=info.env,
        version=info.version,
        replay_of=recording.run,
    )


def _make_encodable(span: RawSpan) -> None:
    if span.error:
        span.error.message = printable(span.error.message)
    if span.rejection:
        span.rejection.reason = printable(span.rejection.reason)
