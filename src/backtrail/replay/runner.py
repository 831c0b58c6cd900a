"""Running an agent's code against recordings, in worker processes. It needs no store and no keys."""

import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue

import msgspec
import psutil
from msgspec import structs

from backtrail.errors import BacktrailError
from backtrail.processing.pricing import Pricing
from backtrail.replay.prompts import read_choices
from backtrail.replay.protocol import CAN_FORK, WorkerReport, WorkerRequest, read_reports
from backtrail.replay.recording import Divergence, Experiment, Outcome, Recording
from backtrail.sdk.span import new_run_id
from backtrail.settings import Settings
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import RunInfo
from backtrail.trace.times import now

# -P: the working folder must not shadow what the worker itself imports.
_COMMAND = (sys.executable, "-P", "-m", "backtrail.replay.worker")


def run_agent(
    app: str,
    recordings: Sequence[Recording],
    experiment: Experiment,
    settings: Settings,
    *,
    concurrency: int = 4,
    quiet: bool = False,
) -> Iterator[tuple[int, Outcome]]:
    """Each recording's place and outcome, as they finish. The agent's prints go to stderr unless `quiet`."""
    batches = _batches(recordings)
    order = WorkerRequest(
        app=app,
        project=str(settings.project),
        experiment=experiment,
        prompts=read_choices(experiment.prompts, settings.project),
        recordings=list(recordings),
        concurrency=max(1, concurrency // max(1, len(batches))),
    )
    crew, pricing = _WorkerPool(order, quiet), Pricing(settings)
    with ThreadPoolExecutor(max(1, concurrency)) as pool:
        for batch in batches:
            pool.submit(crew.work, batch)
        try:
            for _ in recordings:
                report = crew.next_report()
                yield report.place, _finished(report.outcome or _crash(recordings[report.place]), pricing)
        finally:
            crew.dismiss()


def _batches(recordings: Sequence[Recording]) -> list[list[int]]:
    """Those of one day share an import, since a module may note today's date as it loads."""
    days: defaultdict[object, list[int]] = defaultdict(list)
    for place, recording in enumerate(recordings):
        day = recording.started_at and recording.started_at.astimezone().date()
        days[day if CAN_FORK else place].append(place)
    return list(days.values())


class _WorkerPool:
    def __init__(self, order: WorkerRequest, quiet: bool) -> None:
        self._order = order
        self._stderr = subprocess.DEVNULL if quiet else None
        self._reports: SimpleQueue[WorkerReport | Exception] = SimpleQueue()
        self._workers: set[subprocess.Popen[bytes]] = set()
        self._dismissed = False

    def work(self, places: list[int]) -> None:
        try:
            while places and not self._dismissed:
                done = set(self._one_worker(places))
                if not done:
                    self._reports.put(WorkerReport(places[0]))
                places = [place for place in places if place not in done] if done else places[1:]
        except Exception as error:
            self._reports.put(error)

    def next_report(self) -> WorkerReport:
        report = self._reports.get()
        if isinstance(report, Exception):
            raise report
        if report.error:
            raise BacktrailError(report.error)
        return report

    def dismiss(self) -> None:
        self._dismissed = True
        for worker in self._workers.copy():
            with suppress(psutil.Error):
                if worker.poll() is None:
                    forks = psutil.Process(worker.pid).children()
                    worker.kill()
                    for fork in forks:
                        fork.kill()

    def _one_worker(self, places: list[int]) -> Iterator[int]:
        order = structs.replace(self._order, recordings=[self._order.recordings[place] for place in places])
        pipe = subprocess.PIPE
        with subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, stderr=self._stderr) as worker:
            assert worker.stdin and worker.stdout
            self._workers.add(worker)
            with worker.stdin:
                if not self._dismissed:
                    worker.stdin.write(msgspec.msgpack.encode(order))
                else:
                    worker.kill()
            for report in read_reports(worker.stdout):
                report.place = places[report.place]
                self._reports.put(report)
                yield report.place
        self._workers.discard(worker)


def _finished(outcome: Outcome, pricing: Pricing) -> Outcome:
    """Moves the spans from the recorded clock to the real one, and prices the live calls."""
    root, live = outcome.spans[0], set(outcome.live)
    ended = now()
    shift = ended - (root.started_at or ended) - timedelta(seconds=root.duration_s or 0)
    for span in outcome.spans:
        span.started_at = span.started_at and span.started_at + shift
        if span.kind == "model" and span.id in live:
            pricing.price(span)
    return outcome


def _crash(recording: Recording) -> Outcome:
    run, info = new_run_id(), RunInfo(agent=recording.agent, replay_of=recording.run)
    root = RawSpan(
        run=run, id=run[:16], kind="run", name=recording.agent, started_at=now(), status="error", info=info
    )
    return Outcome(
        spans=[root], stop="error", divergence=Divergence(why="crash", what="the agent's process died")
    )
