"""Defines the open span. This code runs on the agent's thread, so it only takes snapshots and times."""

import os
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from itertools import count
from typing import Any

from backtrail.errors import is_from_signal
from backtrail.forks import notice_fork, on_fork
from backtrail.native import loaded
from backtrail.sdk import child_processes, freezegun_clock, guard, interceptor, runtime, thread_pools
from backtrail.sdk.exceptions import Braked, Rejected, describe, messages_behind
from backtrail.sdk.histories import LONG_MESSAGES, snapshot_history
from backtrail.sdk.limits import Meter
from backtrail.trace.framework_errors import control_flow_status
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Kind, Rejection, RunInfo, Status
from backtrail.trace.values import MAX_BYTES, CutSnapshot, encode, full_snapshot, snapshot

current: ContextVar["ActiveSpan | None"] = ContextVar("backtrail", default=None)
clock: Callable[[], float] = time.perf_counter
choose_parent: Callable[["ActiveSpan | None"], "ActiveSpan | None"] | None = None
"""Lets `instrument()` choose another tracer's span as the parent."""

_MOST_OTHERS = 50  # users, and sessions, of one run besides its own
_order = count(1)
_span_ids: list[str] = []  # drawn ahead from the system, so an agent's seed neither repeats nor feels them
on_fork(in_child=_span_ids.clear)


def new_run_id() -> str:
    return _new_span_id() + _new_span_id()


def _new_span_id() -> str:
    while True:
        try:
            return _span_ids.pop()
        except IndexError:
            _span_ids.extend(os.urandom(4096).hex(" ", 8).split())


def parent_span() -> "ActiveSpan | None":
    return choose_parent(current.get()) if choose_parent else current.get()


def _link_to_current() -> child_processes.Link | None:
    if interceptor.active or (active := parent_span()) is None:
        return None
    run = active.run
    return child_processes.Link(
        run.id, active.span.id, run.info, run.sensitive.copy(), runtime.configured(), active.span.confidential
    )


def _continue_from(link: child_processes.Link | None) -> None:
    """Make a span of the parent process the current one."""
    outer = current.get()
    if link is None:
        current.set(None)
    elif outer is None or outer.span.id != link.span:  # else a fork has brought the span itself
        if runtime.exporter is None:
            runtime.use_overrides(link.settings | runtime.configured())
        run = ActiveRun(link.run, link.info)
        # The child may outlive the run. So each call is sent as it ends, and `run()` starts a linked run.
        run.sensitive, run.ended = link.sensitive, True
        stand_in = ActiveSpan("step", "", None, run)
        stand_in.span.id, stand_in.span.confidential = link.span, link.confidential
        current.set(stand_in)


class ActiveRun:
    """Holds what all spans of one run share."""

    __slots__ = ("ended", "failed_calls", "handle", "id", "info", "is_implicit", "sensitive", "thread_of")

    def __init__(self, run_id: str, info: RunInfo) -> None:
        self.id = run_id
        self.info = info
        self.sensitive: list[str] = []
        self.thread_of = thread_pools.thread_of.get()
        self.handle: Any = None
        self.ended = self.is_implicit = False
        self.failed_calls: dict[tuple[str, object], str] = {}  # their idempotency keys, for the retry

    @classmethod
    def here(cls, run_id: str, agent: str, **details: Any) -> "ActiveRun":
        notice_fork()
        exporter = runtime.exporter or runtime.get()
        if not thread_pools.patched and (exporter.recording or interceptor.active):
            thread_pools.patch(current)
        if not child_processes.patched and exporter.recording:
            child_processes.patch(_link_to_current, _continue_from, partial(thread_pools.for_run_of, current))
        if "freezegun.api" in sys.modules and exporter.recording:
            freezegun_clock.read_without_ticking(loaded("freezegun.api"))
        details["version"] = details.get("version") or exporter.version
        return cls(
            run_id, RunInfo(agent=agent, env=exporter.settings.env, process=exporter.process, **details)
        )

    @classmethod
    def implicit(cls, name: str) -> "ActiveRun":
        """Return the run that stands for a call outside any run."""
        run = cls.here(new_run_id(), name)
        run.is_implicit = True
        return run


class ActiveSpan:
    """Records one span. Create it, fill in `span`, call `open`, and end it with `finish` or `fail`."""

    __slots__ = (
        *("charged", "holds", "iterated", "keeps_output", "meters", "notes"),
        *("owner", "parent", "prompt", "run", "span", "started"),
    )

    def __init__(
        self, kind: Kind, name: str, parent: "ActiveSpan | None", run: ActiveRun | None = None
    ) -> None:
        """Create the span. A step or call with no parent gets an implicit run, its `owner`."""
        self.owner: ActiveSpan | None = None
        if run is None:
            if parent is None:
                parent = self.owner = ActiveSpan("run", name, None, ActiveRun.implicit(name))
            run = parent.run
        self.parent = parent
        self.run: ActiveRun = run
        self.meters: tuple[Meter, ...] = parent.meters if parent else ()
        self.prompt: tuple[str, str] | None = parent.prompt if parent else None
        self.notes: dict[str, Any] | None = None
        self.holds = 1  # its body, and any streams, must all end before it does
        self.keeps_output = False  # its output was set, or is streamed, so what the body returns is not it
        self.iterated = self.charged = False
        self.started = 0.0
        self.span: RawSpan = RawSpan(
            run=run.id,
            id=_new_span_id(),
            parent=parent.span.id if parent else None,
            kind=kind,
            name=name,
            status="open",
            instrumentation="decorator",
            info=run.info,
            sensitive=run.sensitive,
            thread_of=run.thread_of,
            outside=run.is_implicit or run.ended,
        )
        if parent and parent.span.confidential:
            self.span.confidential = self.span.within_confidential = True

    def set(self, field: str, value: Any) -> None:
        """Take the snapshot of `input`, `output` or `request`."""
        span = self.span
        if (
            type(value) is list
            and len(value) >= LONG_MESSAGES
            and field == "input"
            and self._set_history(value)
        ):
            return
        named: list[Any] = []
        data, lossy = snapshot(value, budget=MAX_BYTES, named=named)
        if (
            (lossy or named)
            and field == "output"
            and span.kind == "tool"
            and not isinstance(data, CutSnapshot)
        ):
            from backtrail.trace.typed_values import flatten_rows

            if rows := flatten_rows(value):  # a replay builds them again from their columns and classes
                data, lossy = snapshot(rows[0], budget=MAX_BYTES)
                span.request = snapshot({"types": rows[1]})[0]
                named = []
        if span.confidential and field == "output":
            data = self.confidential_reply(value, data)
        if named:
            span.unstored += (encode(named),)
        setattr(span, field, data)
        if lossy:
            span.stand_ins += (field,)
            if isinstance(data, CutSnapshot):
                setattr(span, field, bytes(data))
                span.cut = {**(span.cut or {}), field: data.size}
                self.withhold_later_values()

    def confidential_reply(self, value: Any, described: bytes) -> bytes:
        """Return all the text of a reply, even what a snapshot leaves out, since the agent may quote it."""
        if self.span.within_confidential:
            return described
        if (whole := full_snapshot(value, described, MAX_BYTES)) is None:
            self.withhold_later_values()
            return described
        return whole

    def withhold_later_values(self) -> None:
        """Keep no more values of the session if this call's confidential text cannot all be learnt."""
        if self.span.confidential and not self.span.within_confidential:
            runtime.get().queue.withhold_after(self.span)

    def streamed(self, item: Any) -> Any:
        """Return what to record of an item that the span's generator yields."""
        return item

    def streamed_output(self) -> bytes | None:
        """Return the output of a stream, if it is something other than its items."""
        return None

    def open(self) -> None:
        """Start the span. Raises `Braked` for a model or tool call that the run's limits forbid."""
        span = self.span
        if self.prompt and span.kind == "model":
            span.prompt, span.prompt_version = self.prompt
        if self.meters and span.kind in ("model", "tool") and not self._is_nested_model_call():
            for meter in self.meters:
                meter.admit(span)
        if owner := self.owner:
            owner.span.input, owner.span.mask, owner.span.confidential = (
                span.input,
                span.mask,
                span.confidential,
            )
            owner.open()
        exporter = runtime.exporter or runtime.get()
        span.order = next(_order)
        span.started_at = datetime.now(UTC)
        self.started = clock()
        if exporter.recording and not interceptor.active:
            exporter.open[span.id] = span
            if not exporter.started:
                exporter.start()

    def finish(self, output: Any = None) -> None:
        try:
            if (output is not None or self.span.kind == "tool") and not self.keeps_output:
                self.set("output", output)
            self.end("ok")
        except BaseException as error:
            if isinstance(error, Exception) and not is_from_signal(error):
                return guard.on_error(error)
            self.fail(error)  # or a timeout or Ctrl+C during the snapshot would leave the span open
            raise

    def fail(self, error: BaseException) -> None:
        try:
            self.end(self._note_failure(error), error)
        except Exception as own_error:
            guard.on_error(own_error)

    def end(self, status: Status, error: BaseException | None = None) -> None:
        span = self.span
        self.holds -= 1
        if span.status != "open" or (self.holds and status == "ok"):
            return
        span.duration_s = (clock() - self.started) * 1e6 // 1 / 1e6
        reply = span.output if span.kind == "tool" and status == "ok" else None
        if type(reply) is bytes and reply.rfind(b"rror") >= 0:  # which is faster than `in`
            from backtrail.llm.tool_results import flagged_rejection

            span.rejection = flagged_rejection(reply)
            status = "rejected" if span.rejection else status
        span.status = status
        if self.notes:
            span.notes = bytes(snapshot(self.notes, budget=MAX_BYTES)[0])
        if self.meters and span.kind == "model":
            self._charge()
        if span.idempotency_key and status != "ok":
            self.run.failed_calls[span.name, span.input] = span.idempotency_key
        if self.parent is None:
            self.run.ended = True
            self.run.handle = None  # which would otherwise keep the run's values alive in a cycle
        self._hand_over()
        if owner := self.owner:
            owner.span.output = span.output
            owner.end(status if error is None else owner._note_failure(error))

    def idempotency_key(self) -> str:
        """Return the key of this call's last attempt if that failed, and otherwise a new one."""
        span, run = self.span, self.run
        if span.idempotency_key is None:
            retried = run.failed_calls.pop((span.name, span.input), None)
            # The span's id rather than a counter, which the forked workers of one run would repeat.
            span.idempotency_key = retried or f"{self.shown_run_id()}-{span.id}"
        return span.idempotency_key

    def identify(self, user: str | None, session: str | None) -> None:
        """Give the run a user and a session, unless it has them. Further ones count for masking."""
        info = self.run.info
        info.user, info.session = info.user or user, info.session or session
        root = self.outermost().span
        users = _with_other(root.other_users, user, info.user)
        sessions = _with_other(root.other_sessions, session, info.session)
        if (users, sessions) != (root.other_users, root.other_sessions):
            root.other_users, root.other_sessions = users, sessions
            runtime.get().changed(root)

    def shown_run_id(self) -> str:
        return interceptor.active.run_id(self) if interceptor.active else self.run.id

    def nearest(self, *kinds: Kind) -> "ActiveSpan | None":
        active: ActiveSpan | None = self
        while active and active.span.kind not in kinds:
            active = active.parent
        return active

    def outermost(self) -> "ActiveSpan":
        active = self
        while active.parent:
            active = active.parent
        return active

    def _set_history(self, history: list[Any]) -> bool:
        """Take a model's input message by message. Return False if it has to be taken in one piece."""
        if self.span.kind != "model" or self.owner or interceptor.active:
            return False
        self.span.input = snapshot_history(self.run.info.session or self.run.id, history)
        return self.span.input is not None

    def _hand_over(self) -> None:
        span, exporter = self.span, runtime.exporter or runtime.get()
        if interceptor.active:
            interceptor.active.record(span)
        # A forked child that leaves its parent's block finds the span gone: it is the parent's to end.
        elif exporter.open.pop(span.id, None) is not None:
            # A forked child may be terminated as soon as it has answered, as a pool's processes are.
            ends_run = self.parent is None or self.run.ended or self.run.info.process != exporter.process
            exporter.add(span, ends_run)
            if ends_run and runtime.exiting:
                runtime.finish_late_run()

    def _is_nested_model_call(self) -> bool:
        """Tell whether a `@model` function made this call through a wrapped client. The two count once."""
        return self.span.kind == "model" and self.parent is not None and self.parent.span.kind == "model"

    def _charge(self) -> None:
        if not self.charged:
            from backtrail.llm.usage import set_returned_usage

            set_returned_usage(self.span)
            for meter in self.meters:
                meter.charge(self.span)
        if self.parent and self._is_nested_model_call() and (self.charged or self.span.tokens_in is not None):
            self.parent.charged = True

    def _note_failure(self, error: BaseException) -> Status:
        span = self.span
        if span.confidential:
            span.causes = messages_behind(error)
        if span.rejection:
            return "rejected"
        if isinstance(error, Braked):
            span.brake = span.brake or (error.brake if span.kind == "run" else None)
            return "cancelled"
        if isinstance(error, Rejected) and span.kind == "tool":
            span.rejection = Rejection(str(error.kind), str(error.reason))
            return "rejected"
        if isinstance(error, SystemExit) and not error.code:
            return "ok"
        if not isinstance(error, Exception | SystemExit):  # a cancelled task, a closed generator, Ctrl-C
            return "cancelled"
        if status := control_flow_status(type(error).__name__):
            return status
        span.error = describe(error)
        return "error"


def _with_other(others: tuple[str, ...], given: str | None, own: str | None) -> tuple[str, ...]:
    return (*others[1 - _MOST_OTHERS :], given) if given and given != own and given not in others else others
