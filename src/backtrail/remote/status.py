"""Reports what waits in this host's outbox, for `outbox` and `doctor`."""

from contextlib import closing
from pathlib import Path

from backtrail.remote.queue import OutboxQueue, OutboxStatus
from backtrail.store.sqlite.audit import Journal

STALE_SECONDS = 60


def read_status(folder: Path) -> OutboxStatus:
    if not folder.exists():
        return OutboxStatus()
    with closing(OutboxQueue(folder)) as queue, closing(Journal(folder)) as journal:
        backlog = queue.backlog()
        backlog.audit_entries = journal.pending()
    return backlog


def summary_of(backlog: OutboxStatus) -> str:
    if not (backlog.batches or backlog.audit_entries):
        return "Nothing is waiting to be sent."
    since = f", the oldest for {backlog.oldest_s:,.0f} s" if backlog.oldest_s is not None else ""
    return (
        f"Waiting to be sent: {backlog.spans:,} spans and {backlog.audit_entries:,} audit entries "
        f"({backlog.bytes / 2**20:,.1f} MiB){since}."
    )


def problems_of(backlog: OutboxStatus) -> list[str]:
    """Return what is wrong with the outbox, and how to put each thing right."""
    problems = []
    if backlog.trouble and (backlog.batches or backlog.audit_entries):
        problems.append(f"The last attempt to send failed. {backlog.trouble}")
    elif (backlog.oldest_s or 0) > STALE_SECONDS:
        problems.append("Batches have waited for over a minute. `backtrail outbox --send` sends them now.")
    if backlog.refused_batches:
        problems.append(
            f"Batches that the server refused: {backlog.refused_batches}. {backlog.refused_because} "
            "Then run `backtrail outbox --send`, or give them up with `backtrail outbox --drop-refused`."
        )
    if backlog.losses:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in backlog.losses.items())
        problems.append(f"Given up on this host: {counts}. BACKTRAIL_OUTBOX_MB sets the outbox's cap.")
    return problems
