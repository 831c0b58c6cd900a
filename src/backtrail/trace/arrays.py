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


def small_array_data(value: Any) -> Any:
    """Return a small array or table as data, so that its column names guide the masking, or else None."""
    kind = array_kind(type(value))
    if kind in ("image", "tensor"):  # reading one may decode a file, or wait for a GPU
        return None
    cells = math.prod(max(length, 1) for length in value.shape)
    if kind in ("numpy", "array"):
        # Text counts as a table does, since the masking has to learn the personal values in it.
        is_text = getattr(value.dtype, "kind", "O") in "OUT"
        if cells > (_MAX_FRAME_CELLS if is_text else _MAX_ARRAY_CELLS):
            return None
        if _has_labels(value):
            return value.to_dict()
        return value.tolist() if kind == "numpy" else value.to_list()
    if cells > _MAX_FRAME_CELLS:
        return None
    if kind == "pandas":
        return value.to_dict(orient="records")
    return value.to_dicts() if kind == "polars" else value.to_pylist()


def _has_labels(array: Any) -> bool:
    """Tell whether it is a pandas series with names for its cells, as a row of a table is."""
    index = getattr(array, "index", None)
    return index is not None and getattr(index, "inferred_type", None) == "string" and bool(index.is_unique)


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
