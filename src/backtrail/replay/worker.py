"""The process that runs the agent's code. It reads one request, and reports on each recording.

The agent is imported once, behind the fence. Each recording then gets a fork, and so a fresh module state.
"""

import os
import random
import selectors
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import msgspec

from backtrail.errors import BacktrailError
from backtrail.replay.attempt import ReplayAttempt
from backtrail.replay.entry import import_app
from backtrail.replay.interceptor import ReplayInterceptor
from backtrail.replay.prompts import Prompts
from backtrail.replay.protocol import CAN_FORK, WorkerReport, WorkerRequest, framed
from backtrail.replay.recording import Divergence, Experiment, Outcome, Recording
from backtrail.replay.side_effect_guard import SideEffectGuard
from backtrail.sdk import interceptor, runtime

_KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")


class ReplayWorker:
    def __init__(self, order: WorkerRequest, channel: BinaryIO) -> None:
        self._order = order
        self._channel = channel
        self._prompts = Prompts(order.prompts, Path(order.project))
        self._fence = SideEffectGuard(self._is_live, runtime.get().settings.dir.resolve())
        self._set_clock = _clock()
        self._seeded: tuple[Any, ...] | None = None

    def serve(self) -> NoReturn:
        unseeded = random.getstate()
        function = self._import()
        self._seeded = None if random.getstate() == unseeded else random.getstate()
        recordings = self._order.recordings
        # A fork would lose the threads that the import started. The runner sends the rest to new workers.
        if len(recordings) == 1 or not CAN_FORK or threading.active_count() > 1:
            self._play(0, function)
        if any(recording.hash_secrets for recording in recordings):
            import_module("backtrail.processing.parsed_values")  # once, rather than in each fork
        waiting = deque(range(len(recordings)))
        running = selectors.PollSelector()
        while waiting or running.get_map():
            while waiting and len(running.get_map()) < self._order.concurrency:
                place = waiting.popleft()
                child, pipe = self._fork(place, function)
                running.register(pipe, selectors.EVENT_READ, (place, child, pipe))
            for ready, _ in running.select():
                place, child, pipe = ready.data
                running.unregister(pipe)
                with pipe:  # a fork writes once, as it ends
                    self._channel.write(pipe.read() or framed(WorkerReport(place)))
                os.waitpid(child, 0)
            self._channel.flush()
        os._exit(0)

    def _import(self) -> Callable[..., Any]:
        order = self._order
        nothing = Recording(run=order.recordings[0].run, agent="")
        reads_alone = Experiment(live_reads=order.experiment.live_reads)
        interceptor.active = ReplayInterceptor(
            nothing, reads_alone, self._prompts, self._refuse_call_at_import
        )
        limit = order.experiment.timeout_s
        watch = threading.Timer(limit, self._leave, [0, f"Importing {order.app} took over {limit:g} s."])
        watch.start()
        self._set_clock(order.recordings[0])
        self._fence.put_up()
        try:
            function = import_app(order.app)
        except BacktrailError as error:
            self._leave(0, str(error))
        self._fence.importing = False
        watch.cancel()
        watch.join()
        return function

    def _refuse_call_at_import(self, divergence: Divergence) -> NoReturn:
        self._leave(
            0,
            f"Importing {self._order.app} calls a tool or model, and {divergence.what}. "
            'Move that call into the run, or under `if __name__ == "__main__":`.',
        )

    def _fork(self, place: int, function: Callable[..., Any]) -> tuple[int, BinaryIO]:
        """Its report holds raw values, so it comes through a pipe and never a file."""
        reading, writing = os.pipe()
        _flush_prints()
        with self._fence.lifted():
            child = os.fork()
        if child == 0:
            self._channel = os.fdopen(writing, "wb")
            if self._seeded:  # by the import; a fork seeds anew
                random.setstate(self._seeded)
            try:
                self._play(place, function)
            finally:
                os._exit(1)
        os.close(writing)
        return child, os.fdopen(reading, "rb")

    def _play(self, place: int, function: Callable[..., Any]) -> NoReturn:
        recording, leave = self._order.recordings[place], partial(self._leave, place)
        trial = ReplayAttempt(recording, self._order.experiment, self._prompts, self._fence, leave)
        self._set_clock(recording)
        trial.play(function)

    def _leave(self, place: int, result: Outcome | str) -> NoReturn:
        """At once, so that nothing the agent left for the end of its process runs."""
        try:
            _flush_prints()
            report = (
                WorkerReport(place, error=result) if isinstance(result, str) else WorkerReport(place, result)
            )
            self._channel.write(framed(report))
            self._channel.flush()
        finally:
            os._exit(0)

    def _is_live(self) -> bool:
        return isinstance(interceptor.active, ReplayInterceptor) and interceptor.active.is_live()


def _clock() -> Callable[[Recording], None]:
    # time-machine imports pytest wherever it is installed, which would double a replay's start-up.
    sys.modules["pytest"] = None  # type: ignore[assignment]
    import time_machine

    del sys.modules["pytest"]

    def set_clock(recording: Recording) -> None:
        if recording.started_at:  # as a number, which leaves the time zone alone
            time_machine.travel(recording.started_at.timestamp()).start()

    return set_clock


def _flush_prints() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _prepare_clients(experiment: Experiment) -> None:
    if experiment.base_url:  # for a decorated function that makes a client of its own
        os.environ["OPENAI_BASE_URL"] = experiment.base_url
    if not (experiment.asks_model or experiment.live_reads):  # a client wants a key even to send nothing
        for variable in _KEY_VARIABLES:
            os.environ.setdefault(variable, "replay")


def main() -> NoReturn:
    order = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=WorkerRequest)
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the agent's prints must not mix with reports, nor with `--json`
    sys.path[:0] = [str(Path.cwd()), order.project]
    sys.argv[:] = [order.app]
    _prepare_clients(order.experiment)
    runtime.configure(project=Path(order.project))
    ReplayWorker(order, channel).serve()


if __name__ == "__main__":
    main()
