"""Stores the outbox in one file, which a host's processes share."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from backtrail.remote.wire import CHUNK_BYTES, UploadBatch, UploadChunk, edited_chunk, split_batch
from backtrail.store.interface import Batch
from backtrail.store.sqlite.database import Connection, SQLiteDatabase

# Sending twice does no harm, so a claim only spares work, and that of a dead process soon lapses.
CLAIM_SECONDS = 3.0
_SPARE_PAGES = 1000

_SCHEMA = """
CREATE TABLE pieces (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    queued_at REAL NOT NULL,
    size INTEGER NOT NULL,
    spans INTEGER NOT NULL,
    refused TEXT,
    frame BLOB NOT NULL
);
CREATE TABLE claims (id INTEGER PRIMARY KEY, at REAL NOT NULL);
CREATE TABLE losses (reason TEXT PRIMARY KEY, count INTEGER NOT NULL);
CREATE TABLE trouble (only INTEGER PRIMARY KEY CHECK (only = 1), message TEXT NOT NULL);
"""
_LOSE = "INSERT INTO losses VALUES (?, ?) ON CONFLICT DO UPDATE SET count = count + excluded.count"


class Queued(NamedTuple):
    id: int
    frame: bytes


class OutboxStatus(Struct):
    batches: int = 0
    spans: int = 0
    audit_entries: int = 0
    bytes: int = 0
    oldest_s: float | None = None  # how long it has waited
    trouble: str | None = None  # why the last attempt to send failed
    refused_batches: int = 0
    refused_because: str | None = None
    losses: dict[str, int] = {}  # not yet reported to the server


class OutboxQueue:
    def __init__(self, folder: Path) -> None:
        self._database = SQLiteDatabase(folder / "queue.db", [_SCHEMA])

    def restarts(self) -> int:
        """Return how often the file was found removed, with whatever waited in it."""
        with self._database.read():
            return self._database.restarts

    def used_bytes(self) -> int:
        with self._database.read() as connection:
            pages = connection.pragma("page_count") - connection.pragma("freelist_count")
            return int(pages * connection.pragma("page_size"))

    def put(self, batch: Batch, losses: Mapping[str, int]) -> range:
        """Queue a batch, and return the ids of its chunks."""
        parts = list(split_batch(batch)) if batch.runs or batch.feedback or batch.known else []
        with self._database.write() as connection:
            _insert(connection, parts)
            end = connection.last_insert_rowid() + 1
            connection.executemany(_LOSE, losses.items())
        return range(end - len(parts), end)

    def edit(self, ids: Iterable[int], edit: Callable[[Batch], Batch]) -> None:
        """Edit those of these chunks that are still waiting, and remove their old bytes from the disk."""
        edited = False
        for chunk in ids:
            while (old := self._frame(chunk)) and (new := edited_chunk(old, edit)):
                with self._database.write(synced=False) as connection:
                    sql = "UPDATE pieces SET frame = ?, size = ? WHERE id = ? AND frame = ?"
                    connection.execute(sql, (new.frame, new.size, chunk, old))
                    edited = True
                    if connection.changes():  # else another process has edited it meanwhile
                        break
        if edited:
            self.truncate_log()

    def frames(self, ids: Iterable[int]) -> Iterator[bytes]:
        """Yield those of these chunks that are still waiting."""
        return filter(None, map(self._frame, ids))

    def queue_losses(self) -> None:
        if self._scalar("SELECT count(*) FROM losses"):
            with self._database.write() as connection:
                if losses := dict(connection.execute("DELETE FROM losses RETURNING reason, count")):
                    _insert(connection, split_batch(UploadBatch(losses=losses, report=os.urandom(8).hex())))

    def is_empty(self) -> bool:
        return not self._scalar("SELECT EXISTS (SELECT 1 FROM pieces) OR EXISTS (SELECT 1 FROM losses)")

    def last_id(self) -> int:
        return self._scalar("SELECT coalesce(max(id), 0) FROM pieces")

    def first_id(self) -> int:
        """Return the id of the oldest chunk, or of the next one if there is none."""
        following = "SELECT seq + 1 FROM sqlite_sequence"
        return self._scalar(f"SELECT coalesce(min(id), ({following}), 0) FROM pieces")

    def first_waiting(self, through: int) -> int:
        """Return the id of the oldest chunk that is still to be sent, or 0."""
        return self._scalar(
            "SELECT coalesce(min(id), 0) FROM pieces WHERE refused IS NULL AND id <= ?", through
        )

    def claim(self, through: int) -> list[Queued]:
        """Claim the oldest chunks that nobody is sending, as many as fit in one request."""
        claimed: list[Queued] = []
        now, room = time.time(), CHUNK_BYTES
        with self._database.write(synced=False) as connection:
            connection.execute("DELETE FROM claims WHERE abs(? - at) > ?", (now, CLAIM_SECONDS))
            free = connection.execute(
                "SELECT id, size, frame FROM pieces"
                " WHERE refused IS NULL AND id <= ? AND id NOT IN (SELECT id FROM claims) ORDER BY id",
                (through,),
            )
            for chunk_id, size, frame in free:
                room -= size
                if claimed and room < 0:
                    break
                claimed.append(Queued(chunk_id, frame))
            free.close(force=True)
            connection.executemany("INSERT INTO claims VALUES (?, ?)", [(each.id, now) for each in claimed])
        return claimed

    def release(self, claimed: Sequence[Queued]) -> None:
        self._change("DELETE FROM claims WHERE id = ?", [(each.id,) for each in claimed])

    def remove(self, sent: Sequence[Queued]) -> None:
        # Ids start again in a new file, so an id alone could name a chunk that was never sent.
        self._change("DELETE FROM pieces WHERE id = ? AND frame = ?", sent)

    def set_aside(self, refused: Queued, why: str) -> None:
        self._change("UPDATE pieces SET refused = ? WHERE id = ?", [(why, refused.id)])

    def count_refused(self) -> int:
        return self._scalar("SELECT count(refused) FROM pieces")

    def retry_refused(self) -> None:
        self._change("UPDATE pieces SET refused = NULL WHERE refused IS NOT NULL; DELETE FROM claims", [()])

    def drop_refused(self) -> None:
        with self._database.write() as connection:
            dropped = connection.execute("DELETE FROM pieces WHERE refused IS NOT NULL RETURNING spans")
            if lost := sum(spans for (spans,) in dropped):
                connection.execute(_LOSE, ("spans_refused", lost))

    def note_error(self, message: str | None) -> None:
        if message:
            self._change("REPLACE INTO trouble VALUES (1, ?)", [(message,)])
        elif self._scalar("SELECT count(*) FROM trouble"):
            self._change("DELETE FROM trouble", [()])

    def truncate_log(self) -> None:
        """Remove the last bytes of old chunks, which may hold a value that was masked only later."""
        self._database.truncate_log()

    def shrink(self) -> None:
        """Give back the disk space that a backlog took."""
        if self._scalar("PRAGMA freelist_count") > _SPARE_PAGES:
            self._database.compact()

    def backlog(self) -> OutboxStatus:
        with self._database.read() as connection:
            batches, spans, oldest = connection.execute(
                "SELECT count(*), total(spans), min(queued_at) FROM pieces WHERE refused IS NULL"
            ).get
            refused, because = connection.execute("SELECT count(refused), max(refused) FROM pieces").get
            return OutboxStatus(
                batches=batches,
                spans=int(spans),
                bytes=int(connection.execute("SELECT total(length(frame)) FROM pieces").get),
                oldest_s=oldest and time.time() - oldest,
                trouble=connection.execute("SELECT message FROM trouble").get,
                refused_batches=refused,
                refused_because=because,
                losses=dict(connection.execute("SELECT reason, count FROM losses")),
            )

    def close(self) -> None:
        self._database.close()

    def _frame(self, chunk: int) -> bytes | None:
        with self._database.read() as connection:
            frame: bytes | None = connection.execute("SELECT frame FROM pieces WHERE id = ?", (chunk,)).get
        return frame

    def _scalar(self, query: str, *values: int) -> int:
        with self._database.read() as connection:
            return int(connection.execute(query, values).get)

    def _change(self, statement: str, rows: Sequence[tuple[int | str | bytes, ...]]) -> None:
        with self._database.write(synced=False) as connection:
            connection.executemany(statement, rows)


def _insert(connection: Connection, parts: Iterable[UploadChunk]) -> None:
    connection.executemany(
        "INSERT INTO pieces (queued_at, frame, size, spans) VALUES (?, ?, ?, ?)",
        [(time.time(), *part) for part in parts],
    )
