"""Defines what every store does. The tests in `tests/store/` hold each store to it.

A method that cannot reach its data raises `StoreUnavailable`. All may be called from any thread.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Literal, Protocol

from msgspec import Struct

from backtrail.audit.entries import AuditLog
from backtrail.store.query import (
    RunQuery,
    RunScope,
)
from backtrail.trace.records import Feedback, Span, Summary
from backtrail.trace.run_metrics import Cohort

Grain = Literal["hour", "day", "month"]
Detail = Literal["kept", "sampled", "expired", "forgotten"]


class Sealed(Struct, gc=False):
    """Whole values of one run, encrypted. A history holds only what it adds to its base."""

    run: str
    id: str
    blob: bytes
    base_run: str | None = None
    base_id: str | None = None


class RunPart(Struct):
    """What one batch adds to one run."""

    id: str
    spans: list[Span]
    sealed: list[Sealed] = []
    mentions: list[str] = []  # long hashes of the personal values found anywhere in these spans
    masked_with: str = ""  # the `fingerprint` of the known values that its writer had: see `store/known.py`


class KnownRecord(Struct, gc=False):
    """Private values that a run has found, as encrypted hashes. Each writer of a run stores at least one."""

    run: str
    id: str
    session: str = ""  # a keyed hash
    holds: Literal["nothing", "personal", "withheld"] = "nothing"  # withheld values stay out of the vault too
    blob: bytes = b""


class RemaskTask(Struct, frozen=True):
    """Stored text that may hold a value which was not known when it was written."""

    run: str
    whole_session: bool
    sealed_too: bool
    nonce: int  # so that finishing a task does not remove the same one added meanwhile


# Takes spans, and returns their masked copies with the hashes that those mention, or None if nothing changes.
SpanEditor = Callable[[list[Span]], tuple[list[Span], set[str]] | None]


class Batch(Struct):
    runs: list[RunPart] = []
    feedback: list[Feedback] = []  # replaces feedback of the same id; may come before its run
    losses: dict[str, int] = {}  # what a writer gave up, by reason
    key_ids: list[str] = []  # the keys that this data needs, as `kind-id`
    known: list[KnownRecord] = []  # one that comes again is ignored
    resealed: list[Sealed] = []  # stored entries, without the credentials that their writer found later


class StoredRun(Struct):
    """A summary, with when it was stored and how much of the run is still kept."""

    summary: Summary
    at: datetime  # its start, else when it was stored: serves for order and ranges
    stored_at: datetime
    pinned: bool = False
    detail: Detail = "kept"  # anything else says why the spans are gone, and the summary is frozen
    vault: bool = True  # whether its whole values are still held
    position: int | None = None  # its place in a sorted list

    @property
    def cursor(self) -> str:
        """Name this place in a list, so that the next page can start there."""
        if self.position is not None:
            return f"@{self.position}"
        return f"{self.at.replace(tzinfo=None).isoformat()}~{self.summary.id}"


class RunGroup(Struct):
    """The figures of the runs that share a field's value. A sum is None if any part of it is unknown."""

    key: str | float | None  # None for the runs that have no value
    runs: int
    failed: int
    cost: float | None
    tokens_in: int | None
    tokens_out: int | None
    duration_p50: float | None  # by nearest rank, over the runs that have a duration
    duration_p95: float | None
    known_cost: float | None  # of the runs that have a price
    unpriced: int  # runs that called a model and have no price


class Rollup(Struct):
    """The summed counters of one cohort's runs in one UTC hour, day or month."""

    start: datetime
    cohort: Cohort
    counters: dict[str, int]


class ProblemTotals(Struct):
    """The runs of one problem. Replays count in none."""

    id: str
    runs: int
    users: int  # among the runs that name one
    first_at: datetime
    last_at: datetime


class ProblemIndex(Protocol):
    """Counts and finds the runs of each problem, without reading the others."""

    def totals(self, scope: RunScope) -> list[ProblemTotals]: ...

    def by_day(self, scope: RunScope) -> dict[str, dict[datetime, int]]:
        """Count each problem's runs by UTC day."""

    def examples(
        self, scope: RunScope, problems: Sequence[str], most: int, *, oldest: bool = False
    ) -> dict[str, list[StoredRun]]:
        """Return each problem's newest runs, or its oldest."""


class RetentionRow(Struct, gc=False):
    """What the retention policy needs to know about a stored trace."""

    id: str
    agent: str
    stored_at: datetime
    is_run: bool  # it has a model, tool or agent span
    notable: bool  # it failed, wrote or met an error
    pinned: bool
    detail: Detail
    vault: bool
    session: str | None  # a replay has none


class DiskUsage(Struct):
    runs: int
    runs_with_detail: int
    runs_sampled_out: int
    trace_bytes: int
    vault_bytes: int


class Sink(Protocol):
    """Receives the pipeline's batches. It is a store, or the outbox to a server."""

    def write(self, batch: Batch) -> None:
        """Store a batch durably.

        A span or vault entry that comes again replaces itself, but an open span never replaces an ended one.
        Spans of a run whose detail is gone are dropped.
        """

    def holds(self, run: str, sealed_id: str) -> bool:
        """Return whether a new history may name this entry as its base."""

    def close(self) -> None: ...


class MaskingSink(Sink, Protocol):
    """A sink that masks stored text again when a value in it becomes known."""

    def known_records(
        self, runs: Collection[str], sessions: Collection[str], have: Collection[str]
    ) -> list[KnownRecord]:
        """Return what `store.known.load_records` does, as far as a server can be reached."""


class Eraser(Protocol):
    """Removes data. `retention/policy.py` decides what to remove, for all stores alike."""

    def retention_rows(self, stored_before: datetime) -> Iterator[RetentionRow]:
        """Yield the traces that still have detail or whole values, in the order stored."""

    def summaries(self, is_wanted: Callable[[object], bool]) -> Iterator[list[Summary]]:
        """Yield the summaries of all runs and replays, a page at a time.

        A store may skip a page if `is_wanted` rejects a list of all the texts in it that `scrub` can change.
        """

    def drop_values(self, runs: Sequence[str]) -> None:
        """Drop whole values. An entry that another run's history builds on stays until that one goes."""

    def drop_detail(self, runs: Sequence[str], why: Detail) -> None:
        """Drop spans, whole values, search terms and the summary's question. The figures stay."""

    def scrub(self, summaries: Sequence[Summary]) -> None:
        """Give these expired runs the fields of these summaries that may name a person.

        A run whose symptoms change also loses the messages that its counters quote.
        """

    def scrub_labels(self, labels: Sequence[str], among: Collection[str] | None = None) -> None:
        """Take these rejection kinds and step, tool and score names out of these or all runs' counters."""

    def drop_summaries(self, stored_before: datetime) -> int:
        """Delete unpinned runs entirely, with their figures and feedback. Return how many."""

    def compact(self) -> None:
        """Remove dropped data from the disk."""


class RemaskingTables(Protocol):
    """Keeps the values that runs have found, and rewrites what was stored before they were found."""

    def records(self, runs: Collection[str]) -> list[KnownRecord]:
        """Return the records of these runs, oldest first and without their blobs."""

    def blobs(self, records: Sequence[KnownRecord]) -> list[KnownRecord]:
        """Return these records with their blobs."""

    def runs_in(self, sessions: Collection[str], most: int) -> list[str]:
        """Return the runs of the newest `most` records of each session."""

    def add_tasks(self, tasks: Collection[RemaskTask]) -> None: ...

    def tasks(self) -> list[RemaskTask]: ...

    def finish(self, tasks: Collection[RemaskTask]) -> None:
        """Make all replaced text leave the disk, and then remove these tasks."""

    def rewrite(self, editors: Mapping[str, SpanEditor]) -> None:
        """Edit every stored version of each run's spans, and bring its summary and index up to date."""

    def reseal(self, entries: Sequence[Sealed]) -> None:
        """Replace the blobs of vault entries that are stored."""

    def commented(self, runs: Collection[str]) -> list[Feedback]:
        """Return the feedback on these runs that has a comment."""


class KnownStore(RemaskingTables, Protocol):
    def pages(self) -> Iterator[list[KnownRecord]]:
        """Yield all records, with their blobs."""

    def drop(self, runs: Collection[str]) -> None: ...

    def expire(self, stored_before: datetime) -> None:
        """Delete old records, except those of runs that still have their detail.

        While a run has a summary, it keeps the record that names its caller, and an empty one under its
        session with `known.RETIRED` in front.
        """


class RemaskableStore(Sink, Protocol):
    """Holds masked runs that may need masking again. It is a store, or the outbox to a server."""

    @property
    def known(self) -> RemaskingTables: ...

    @property
    def audit(self) -> AuditLog: ...

    def spans(self, run: str) -> list[Span]:
        """Return a run's spans as stored, each once and in no order. `trace/tree.py` arranges them."""

    def sealed(self, run: str) -> list[Sealed]:
        """Return a run's vault entries and all that they build on, or none once its values are dropped."""


class Store(RemaskableStore, Protocol):
    @property
    def known(self) -> KnownStore: ...

    @property
    def eraser(self) -> Eraser: ...

    @property
    def problems(self) -> ProblemIndex: ...

    def runs(self, query: RunQuery) -> list[StoredRun]: ...

    def groups(self, query: RunQuery, field: str) -> list[RunGroup]:
        """Group the query's runs by a field. A run with several values counts under each.

        `query.sort` names one of `groups.ORDERS`, and `query.limit` counts groups. Ties go by key.
        """

    def breakdowns(self, query: RunQuery, fields: Sequence[str]) -> dict[str, list[RunGroup]]:
        """Return the `groups` of each of several fields, reading the runs once if the store can."""

    def run(self, run: str) -> StoredRun | None: ...

    def spans_of(self, runs: Sequence[str]) -> dict[str, list[Span]]:
        """Return the `spans` of several runs, leaving out the runs that have none."""

    def rollups(self, scope: RunScope, grain: Grain, keys: frozenset[str] | None = None) -> list[Rollup]:
        """Return exact sums for any range, oldest first. Replays are not counted.

        With `keys`, a store may leave out the other counters.
        """

    def feedback(
        self, run: str | None = None, *, assessments: bool = False, since: datetime | None = None
    ) -> list[Feedback]:
        """Return people's reports, oldest first. With `assessments`, those are included."""

    def reports_on(self, runs: Sequence[str]) -> list[Feedback]:
        """Return people's reports on several runs. Those on one run come oldest first."""

    def arrivals(self, after: tuple[int, str], limit: int) -> list[tuple[int, str]]:
        """List the runs with detail, in order, as (when the latest span came, in microseconds; id)."""

    def pin(self, run: str, pinned: bool) -> None: ...

    def losses(self, since: datetime | None = None) -> dict[str, int]: ...

    def usage(self) -> DiskUsage: ...

    def key_ids(self) -> list[str]:
        """Return the ids of the keys under which anything here was written."""

    def kv_put(self, namespace: str, key: str, value: bytes | None) -> None:
        """Store a small value with no customer data, such as a hashed token. None deletes it."""

    def kv_items(self, namespace: str) -> dict[str, bytes]: ...

    def kv_namespaces(self) -> list[str]: ...

    def tidy(self) -> bool:
        """Do a little of the work that reads would otherwise do first. Return whether more is left."""

    def check(self) -> None:
        """Raise `StoreUnavailable` unless the store can be read and written now."""
