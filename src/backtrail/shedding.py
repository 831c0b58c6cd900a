"""Decides what a filling queue drops: whole values first, then previews, and spans last."""

from typing import Literal

Drop = Literal["values", "previews", "spans"]
_THRESHOLDS: tuple[tuple[float, Drop], ...] = ((1.0, "spans"), (0.9, "previews"), (0.8, "values"))


def what_to_drop(fill: float) -> Drop | None:
    """Return what to give up when this share of the queue's capacity is in use."""
    return next((drop for threshold, drop in _THRESHOLDS if fill >= threshold), None)
