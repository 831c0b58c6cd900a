"""Keeps the audit log in its own file, so that a busy or damaged trace store never stops a write tool."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import apsw
from msgspec import json

from backtrail.audit.entries import PAGE, AuditQuery, ChainEntry, Damaged, Entry, Head, chained, new_chain
from backtrail.store.sqlite.database import Connection, SQLiteDatabase

MIGRATIONS = (
    """
    CREATE TABLE audit_links (
        n INTEGER PRIMARY KEY,
        chain TEXT NOT NULL, seq INTEGER NOT NULL, previous TEXT NOT NULL,
        content_hash TEXT NOT NULL, hash TEXT NOT NULL,
        id TEXT NOT NULL, kind TEXT NOT NULL, run TEXT NOT NULL,
        at_us INTEGER NOT NULL, entered_us INTEGER NOT NULL, facts TEXT NOT NULL,
        line TEXT NOT NULL, sealed BLOB NOT NULL, terms TEXT NOT NULL,
        UNIQUE (chain, seq, hash)
    ) STRICT;
    CREATE INDEX audit_by_run ON audit_links (run, id);
    CREATE INDEX audit_by_time ON audit_links (at_us);
    CREATE TABLE audit_terms (term TEXT, link INTEGER, PRIMARY KEY (term, link)) STRICT, WITHOUT ROWID;

    -- Where this file's own chain ends, which must outlast the links that expire or are sent on.
    CREATE TABLE own_chain (
        chain TEXT PRIMARY KEY, seq INTEGER NOT NULL, hash TEXT NOT NULL
    ) STRICT, WITHOUT ROWID;
    """,
)

_CHAIN_FIELDS = ChainEntry.__struct_fields__[:-1]
_ENTRY_FIELDS = Entry.__struct_fields__[:-1]
_COLUMNS = ", ".join(_CHAIN_FIELDS + _ENTRY_FIELDS)
# Text is read as bytes, so that one entry with invalid UTF-8 does not fail the query for all the others.
_READ_COLUMNS = ", ".join(
    name if name in ("seq", "at_us", "entered_us") else f"CAST({name} AS BLOB)"
    for name in _CHAIN_FIELDS + _ENTRY_FIELDS
)
_INSERT = (
    f"INSERT OR IGNORE INTO audit_links ({_COLUMNS}, terms) "
    f"VALUES ({'?, ' * len(_CHAIN_FIELDS + _ENTRY_FIELDS)}?) RETURNING n"
)
_TERMS = "json_each(iif(json_valid(terms), terms, '[]'))"
# Terms are read through their index, so that a link hidden from `why` no longer matches its hash.
_SELECT = (
    f"SELECT {_READ_COLUMNS}, (SELECT group_concat(term, ' ') FROM {_TERMS} "
    "CROSS JOIN audit_terms ON term = value AND link = n) FROM audit_links"
)
_DELETE, _CHAIN_START = "DELETE FROM audit_links", "chain = ? AND seq <= ?"
_DAMAGE = (apsw.CorruptError, apsw.NotADBError, apsw.SQLError, UnicodeDecodeError)
_CONDITIONS = {
    "runs": "run IN (SELECT value FROM json_each(:runs))",
    "run_prefix": "run >= :run_prefix AND run < :run_prefix || 'g'",  # ids are hexadecimal
    "kinds": "kind IN (SELECT value FROM json_each(:kinds))",
    "terms": "n IN (SELECT link FROM audit_terms WHERE term IN (SELECT value FROM json_each(:terms)))",
    "since_us": "at_us >= :since_us",
    "until_us": "at_us < :until_us",
}


class SQLiteAudit:
    """The audit log in audit.db. Reading does not create the file: most agents never call a write tool."""

    FILE_NAME = "audit.db"

    def __init__(self, folder: Path) -> None:
        self.database = SQLiteDatabase(folder / self.FILE_NAME, MIGRATIONS)

    def append(self, entries: Sequence[Entry]) -> None:
        with self.database.write() as connection:
            held = "SELECT 1 FROM audit_links WHERE run = ? AND id = ? LIMIT 1"
            new = [entry for entry in entries if not connection.execute(held, (entry.run, entry.id)).get]
            own = list(connection.execute("SELECT chain, seq, hash FROM own_chain"))
            if records := chained(Head(*own[0]) if own else new_chain(), new):
                _insert(connection, records)
                last = records[-1]
                connection.execute(
                    "REPLACE INTO own_chain VALUES (?, ?, ?)", (last.chain, last.seq, last.hash)
                )

    def receive(self, records: Sequence[ChainEntry]) -> None:
        with self.database.write() as connection:
            _insert(connection, records)

    def heads(self) -> list[Head]:
        # Hops from chain to chain along the index, where GROUP BY would read every link.
        rows = self._rows(
            """
            WITH RECURSIVE chains (name) AS (
                SELECT min(chain) FROM audit_links
                UNION ALL SELECT (SELECT min(chain) FROM audit_links WHERE chain > name) FROM chains
                WHERE name IS NOT NULL
            )
            SELECT chain, seq, hash FROM chains CROSS JOIN audit_links
            ON n = (SELECT n FROM audit_links WHERE chain = name ORDER BY seq DESC LIMIT 1)
            UNION ALL SELECT chain, seq, hash FROM own_chain ORDER BY 1, 2
            """
        )
        return list({row[0]: Head(*row) for row in rows}.values())

    def read(self, chain: str, after: int, limit: int) -> list[ChainEntry]:
        sql = f"{_SELECT} WHERE chain = ? AND seq > ? ORDER BY seq LIMIT ?"
        return [_chain_entry(row) for row in self._rows(sql, (chain, after, limit))]

    def find(self, query: AuditQuery) -> list[ChainEntry]:
        given = {name: getattr(query, name) for name in _CONDITIONS}
        values = {
            name: value if isinstance(value, int | str) else _as_json(value)
            for name, value in given.items()
            if value or value == 0
        }
        where = " AND ".join(_CONDITIONS[name] for name in values) or "1"
        sql = f"{_SELECT} WHERE {where} ORDER BY at_us DESC LIMIT :limit"
        return [_chain_entry(row) for row in self._rows(sql, values | {"limit": query.limit or -1})]

    def erase(self, hashes: Sequence[str]) -> None:
        emptied = "UPDATE audit_links SET line = '', sealed = x'', terms = '[]'"
        self._remove(emptied, "hash IN (SELECT value FROM json_each(?))", (_as_json(hashes),))
        self.database.compact()

    def drop(self, chain: str, through: int) -> None:
        self._remove(_DELETE, _CHAIN_START, (chain, through))
        self.database.compact()

    def close(self) -> None:
        self.database.close()

    def _remove(self, change: str, where: str, values: tuple[Any, ...]) -> None:
        """Remove entries in short transactions, since an agent may be waiting to record an intent."""
        records = self._rows(f"SELECT n, hash FROM audit_links WHERE {where} ORDER BY n", values)
        for start in range(0, len(records), PAGE):
            with self.database.write() as connection:
                # Another process may have removed the link, and its number been taken again.
                connection.executemany(
                    "DELETE FROM audit_terms WHERE link = ?1 AND term IN "
                    f"(SELECT value FROM audit_links, {_TERMS} WHERE n = ?1 AND hash = ?2)",
                    records[start : start + PAGE],
                )
                connection.executemany(f"{change} WHERE n = ? AND hash = ?", records[start : start + PAGE])

    def _rows(self, sql: str, values: Any = ()) -> list[tuple[Any, ...]]:
        if not self.database.path.exists():
            return []
        try:
            with self.database.read() as connection:
                return connection.execute(sql, values).fetchall()
        except Exception as error:
            if isinstance(fault := error.__cause__ or error, _DAMAGE):
                raise Damaged(
                    f"{self.database.path} is damaged: {fault}. Restore it from a backup."
                ) from error
            raise


class Journal(SQLiteAudit):
    """Holds entries on their way to another audit log. It avoids audit.db, which may be that very log."""

    FILE_NAME = "journal.db"

    def pending(self) -> int:
        return sum(count for (count,) in self._rows("SELECT count(*) FROM audit_links"))

    def forward(self, deliver: Callable[[list[ChainEntry]], object], page: int = PAGE) -> int:
        """Deliver the waiting entries, oldest first, and return how many.

        A page is deleted once `deliver` has returned. The receiver ignores repeats.
        """
        sent, waiting = 0, self.pending()
        while sent < waiting and (rows := self._rows(f"{_SELECT} ORDER BY n LIMIT ?", (page,))):
            records = [_chain_entry(row) for row in rows]
            deliver(records)
            self._remove(_DELETE, _CHAIN_START, (records[-1].chain, records[-1].seq))
            sent += len(records)
        if sent:  # an entry may hold a value that is masked only later
            self.database.truncate_log()
        return sent


def _insert(connection: Connection, records: Sequence[ChainEntry]) -> None:
    for record in records:
        entry = record.entry
        row = [getattr(record, name) for name in _CHAIN_FIELDS] + [
            getattr(entry, name) for name in _ENTRY_FIELDS
        ]
        terms = _as_json(entry.terms)
        for (number,) in connection.execute(_INSERT, (*row, terms)).fetchall():
            connection.execute(
                "INSERT OR IGNORE INTO audit_terms SELECT value, ? FROM json_each(?)", (number, terms)
            )


def _chain_entry(row: tuple[Any, ...]) -> ChainEntry:
    *columns, sealed, terms = row
    decoded = (value.decode(errors="replace") if isinstance(value, bytes) else value for value in columns)
    values: list[Any] = [*decoded, sealed]
    chain, seq, previous, content_hash, own_hash, *fields = values
    entry = Entry(**dict(zip(_ENTRY_FIELDS, fields, strict=True)), terms=(terms or "").split())
    return ChainEntry(chain, seq, previous, content_hash, own_hash, entry)


def _as_json(items: Sequence[str]) -> str:
    return json.encode(items).decode()
