"""Recognises retrieved documents in the shapes that retrievers, rerankers and vector stores return."""

import math
from typing import Any, NamedTuple

from backtrail.llm.messages import parse_embedded_json
from backtrail.trace.values import as_dict

MAX_DOCUMENTS = 100
_LISTS = ("documents", "docs", "results", "matches", "hits", "chunks", "nodes", "points", "passages", "data")
_WRAPPERS = ("metadata", "meta", "payload", "_source", "document", "node", "kwargs")
_TEXTS = ("text", "page_content", "content", "pageContent", "document", "chunk", "passage", "snippet")
_IDS = ("id", "id_", "_id", "doc_id", "document_id", "chunk_id")
_SOURCES = ("source", "url", "uri", "file_path", "path", "file_name", "filename", "title", "name")
_SCORES = ("score", "relevance_score", "_score", "similarity", "distance")


class RetrievedDocument(NamedTuple):
    id: str | None
    source: str | None
    score: float | None
    text: str


def read_documents(value: Any, *, expected: bool = False) -> list[RetrievedDocument]:
    """Return the documents in an output. `expected` says that it is a retriever's, so plain texts count."""
    value = parse_embedded_json(value)
    if type(value) is dict:
        value = next((value[key] for key in _LISTS if type(value.get(key)) is list), None)
    if type(value) is not list or not value or not (expected or _is_document(value[0])):
        return []
    return [_document(item) for item in value[:MAX_DOCUMENTS]]


def _is_document(item: Any) -> bool:
    fields = as_dict(item[0] if type(item) is list and item else item)
    if "role" in fields or "tool_calls" in fields or fields.keys().isdisjoint((*_TEXTS, *_WRAPPERS)):
        return False
    found = _document(item)
    is_named = found.id or found.source or found.score is not None or "page_content" in fields
    return bool(found.text and is_named) and fields.get("type") not in (
        "text",
        "human",
        "ai",
        "system",
        "tool",
    )


def _document(item: Any) -> RetrievedDocument:
    score = None
    if type(item) is list and len(item) == 2:  # a document with its score
        item, score = item
    fields = {"text": item} if type(item) is str else _flattened(item, depth=2)
    score = _first(fields, _SCORES, (int, float)) if score is None else score
    is_number = type(score) in (int, float) and abs(score) < 1e300 and math.isfinite(score)
    name, source = (_first(fields, keys, (str, int)) for keys in (_IDS, _SOURCES))
    return RetrievedDocument(
        None if name is None else str(name),
        None if source is None else str(source),
        float(score) if is_number else None,
        _first(fields, _TEXTS, (str,)) or "",
    )


def _flattened(item: Any, depth: int) -> dict[str, Any]:
    """Return an item's fields, and behind them those of its metadata and of a document that it wraps."""
    own = as_dict(item)
    fields: dict[str, Any] = {}
    for key in _WRAPPERS:
        if depth and key in own:
            fields |= _flattened(parse_embedded_json(own[key]), depth - 1)
    return fields | {key: part for key, part in own.items() if type(part) in (str, int, float) and part != ""}


def _first(fields: dict[str, Any], keys: tuple[str, ...], types: tuple[type, ...]) -> Any:
    return next((fields[key] for key in keys if type(fields.get(key)) in types), None)
