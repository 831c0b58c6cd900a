"""One run of the agent against one recording, in a process that ends with it."""

import threading
import time
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NoReturn

from backtrail.errors import BacktrailError
from backtrail.replay.entry import run_to_its_end, with_input
from backtrail.replay.interceptor import ReplayInterceptor
from backtrail.replay.prompts import Prompts
from backtrail.replay.recording import Divergence, Experiment, Outcome, Recording
from backtrail.replay.side_effect_guard import SideEffectGuard
from backtrail.sdk import interceptor
from backtrail.sdk.span import ActiveRun, ActiveSpan, new_run_id
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import RunInfo, Stop
from backtrail.trace.values import printable

_THREADS_WAIT_S = 0.5
_TYPE_SLIPS = ("AttributeError", "TypeError")
_STOPS: dict[str, Stop] = {"ok": "answered", "cancelled": "cancelled"}


class ReplayAttempt:
    def __init__(
        self,
        recording: Recording,
        experiment: Experiment,
        prompts: Prompts,
        fence: SideEffectGuard,
        leave: Callable[[Outcome | str], NoReturn],
    ) -> None:
        self.interceptor = ReplayInterceptor(recording, experiment, prompts, self._end)
        self._recording = recording
        self._experiment = experiment
        self._prompts = prompts
        self._fence = fence
        self._leave = leave
        self._ending = threading.Lock()
        # Stands for the run where the function opens none.
        self._spare = ActiveSpan("run", recording.agent, None, ActiveRun.here(new_run_id(), recording.agent))

    def play(self, function: Callable[..., Any]) -> NoReturn:
        interceptor.active = self.interceptor
        limit = self._experiment.timeout_s
        late = Divergence(why="timeout", what=f"the agent did not end within {limit:g} s")
        threading.Timer(limit, self._end, [late]).start()
        try:
            agent = with_input(function, self._recording.input, self.interceptor.note)
        except BacktrailError as error:
            self._leave(str(error))
        self._spare.span.input = self._recording.input
        self._spare.open()
        try:
            self._spare.finish(run_to_its_end(agent))
        except BaseException as error:
            self._spare.fail(error)
        self._wait_for_threads()
        self._end(None)

    def _wait_for_threads(self) -> None:
        """A call that the agent left to another thread may be yet to come."""
        deadline = time.monotonic() + _THREADS_WAIT_S
        due = not (self._experiment.asks_model or self.interceptor.replies.all_given)
        while threading.active_count() > 2 and time.monotonic() < deadline:
            if not (self.interceptor.open_spans or (due and not self.interceptor.replies.all_given)):
                return
            time.sleep(0.01)

    def _end(self, divergence: Divergence | None) -> NoReturn:
        self._ending.acquire()  # for good: any other thread that gets here waits for the process to end
        for active in [*self.interceptor.open_spans.copy().values(), self._spare]:
            active.owner = None
            active.end("cancelled")
        outcome = self.interceptor.outcome
        outcome.spans = self._one_run(sorted(outcome.spans, key=attrgetter("order")))
        root = outcome.spans[0]
        outcome.stop = root.brake or _STOPS.get(root.status, "error")
        outcome.divergence, outcome.refusals = divergence, self._fence.refusals
        if root.error and root.error.type in _TYPE_SLIPS:
            untyped = ", ".join(["the run's arguments", *sorted(self.interceptor.untyped)])
            self.interceptor.note(
                f"Values come back as plain JSON unless annotated. Check the types of {untyped}."
            )
        fault = self._prompts.fault(ended=outcome.stop == "answered" and not divergence)
        self._leave(fault or outcome)

    def _one_run(self, spans: list[RawSpan]) -> list[RawSpan]:
        """Under one root and a new id, whatever runs the agent opened."""
        spare, strays = self._spare.span, self.interceptor.stray_runs
        spans = [span for span in spans if span is not spare and span.id not in strays]
        roots = [span for span in spans if span.parent is None and span.kind == "run"]
        named = [span for span in roots if span.name == self._recording.agent]
        root = (named or (roots if len(roots) == 1 else [spare]))[0]
        root.order, root.parent = 0, None
        known = {span.id for span in spans} | {root.id}
        spans = [root, *(span for span in spans if span is not root)]
        sensitive = list({value: None for span in spans for value in span.sensitive or ()})
        for span in spans:
            if span is not root and span.parent not in known:
                span.parent = root.id
            span.run, span.sensitive = spare.run, sensitive if span is root else None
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
