"""Stores key-value pairs, ordered by the server's clock. A deletion writes NULL, so no older copy returns."""

from backtrail.store.clickhouse.database import ClickHouseDatabase


def kv_put(database: ClickHouseDatabase, namespace: str, key: str, value: bytes | None) -> None:
    database.insert("documents", ("shelf", "key", "document"), [(namespace, key, value)])


def read_namespace(
    database: ClickHouseDatabase, namespace: str, *, deleted: bool = False
) -> dict[str, bytes]:
    """Return a namespace's pairs. With `deleted`, deleted keys are included with empty values."""
    rows = database.rows(
        "SELECT key, document FROM documents FINAL "
        "WHERE shelf = :namespace AND (document IS NOT NULL OR :deleted) ORDER BY key",
        namespace=namespace,
        deleted=int(deleted),
    )
    return {key: value or b"" for key, value in rows}


def read_namespaces(database: ClickHouseDatabase) -> list[str]:
    sql = "SELECT DISTINCT shelf FROM documents FINAL WHERE document IS NOT NULL ORDER BY shelf"
    return [namespace for (namespace,) in database.rows(sql)]
