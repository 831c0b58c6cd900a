"""Describes arrays, data frames and images, whose cells are too many to record."""

import math
from hashlib import sha256
from typing import Any

_MAX_ARRAY_CELLS = 100
_MAX_FRAME_CELLS = 10_000
_MAX_HASHED_BYTES = 4 * 2**20
_MAX_COLUMNS = 30

# By package and class, because the lazy tables of other packages compute their shape when asked for it.
_KINDS = {
    ("numpy", "ndarray"): "numpy",
    ("numpy", "generic"): "numpy",
    ("pandas", "Series"): "array",
    ("pandas", "Index"): "array",
    ("polars", "Series"): "array",
    ("torch", "Tensor"): "tensor",
    ("pandas", "DataFrame"): "pandas",
    ("polars", "DataFrame"): "polars",
    ("pyarrow", "Table"): "arrow",
    ("PIL", "Image"): "image",
}


def array_kind(kind: type) -> str | None:
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_KINDS[name] for name in names if name in _KINDS), None)


def small_array_data(value: Any, *, numbers_too: bool = False) -> Any:
    """Return a small array or table as data, so that its column names guide the masking, or else None.

    With `numbers_too`, an array of numbers may be as large as one of text.
    """
    kind = array_kind(type(value))
    if kind in ("image", "tensor"):  # reading one may decode a file, or wait for a GPU
        return None
    cells = math.prod(max(length, 1) for length in value.shape)
    if kind in ("numpy", "array"):
        # Text counts as a table does, since the masking has to learn the personal values in it.
        is_text = getattr(value.dtype, "kind", "O") in "OUT"
        if cells > (_MAX_FRAME_CELLS if is_text or numbers_too else _MAX_ARRAY_CELLS):
            return None
        return value.tolist() if kind == "numpy" else _series_data(value)
    if cells > _MAX_FRAME_CELLS:
        return None
    if kind == "pandas":
        return value.to_dict(orient="index") if _has_labels(value) else _records(value)
    return value.to_dicts() if kind == "polars" else value.to_pylist()


def _series_data(series: Any) -> Any:
    if hasattr(series, "index") and _has_labels(series):
        return series.to_dict()
    if hasattr(series, "index") and _has_keys(series):
        return _records(series.to_frame())
    return {series.name: series.to_list()} if type(series.name) is str and series.name else series.to_list()


def _records(frame: Any) -> Any:
    if _has_keys(frame):
        frame = frame.reset_index(drop=any(name in frame.columns for name in frame.index.names))
    return frame.to_dict(orient="records")


def _has_labels(table: Any) -> bool:
    """Tell whether its index names its cells or rows, as that of one row or of a transposed table does."""
    return table.index.name is None and table.index.inferred_type == "string" and bool(table.index.is_unique)


def _has_keys(table: Any) -> bool:
    """Tell whether its index is data, as after `groupby`, and not the numbers of its rows."""
    return bool(table.index.name) or table.index.inferred_type not in ("integer", "empty")


def describe_array(value: Any) -> str:
    """Return the type and shape, and a hash of the content where that takes a few milliseconds at most."""
    kind, name = array_kind(type(value)), type(value).__name__
    if kind == "image":
        return f"<{name} {value.mode} {value.width}×{value.height}>"
    shape = "×".join(map(str, value.shape))
    if kind in ("pandas", "polars", "arrow"):
        columns = value.column_names if kind == "arrow" else value.columns
        more = ", …" * (len(columns) > _MAX_COLUMNS)
        return f"<{name} {shape}: {', '.join(map(str, columns[:_MAX_COLUMNS]))}{more}>"
    if name == "ndarray" and value.nbytes <= _MAX_HASHED_BYTES and not value.dtype.hasobject:
        return f"<{name} {shape} {value.dtype} #{sha256(value.tobytes()).hexdigest()[:12]}>"
    return f"<{name} {shape} {value.dtype}>"
