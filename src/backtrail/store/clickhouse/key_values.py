"""Small records, ordered by the server's clock. A deleted one leaves a NULL, so no older copy returns."""

from backtrail.store.clickhouse.database import ClickHouseDatabase


def kv_put(database: ClickHouseDatabase, shelf: str, key: str, document: bytes | None) -> None:
    database.insert("documents", ("shelf", "key", "document"), [(shelf, key, document)])


def read_namespace(database: ClickHouseDatabase, shelf: str, *, deleted: bool = False) -> dict[str, bytes]:
    """`deleted` gives those too, as empty."""
    rows = database.rows(
        "SELECT key, document FROM documents FINAL "
        "WHERE shelf = :shelf AND (document IS NOT NULL OR :deleted) ORDER BY key",
        shelf=shelf,
        deleted=int(deleted),
    )
    return {key: document or b"" for key, document in rows}


def read_namespaces(database: ClickHouseDatabase) -> list[str]:
    sql = "SELECT DISTINCT shelf FROM documents FINAL WHERE document IS NOT NULL ORDER BY shelf"
    return [shelf for (shelf,) in database.rows(sql)]
