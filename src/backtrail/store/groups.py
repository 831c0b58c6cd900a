"""Turns the sums that a store has computed for a group of runs into its figures."""

from collections.abc import Sequence
from typing import Any

from backtrail.store.interface import RunGroup
from backtrail.store.query import Sort

AMOUNTS = ("cost", "tokens_in", "tokens_out")
PERCENTILES = (50, 95)
ORDERS = ("key", "runs", "failed", *AMOUNTS, *(f"duration_p{p}" for p in PERCENTILES))
LARGEST_FIRST = Sort("runs", descending=True)
DECIMALS = 9  # of a sum, so that the order of adding does not show
# What a store computes for each group. `X_gaps` counts the runs that called a model and lack the amount X.
FIGURES = (*ORDERS, *(f"{amount}_gaps" for amount in AMOUNTS))


def run_group(row: Sequence[Any]) -> RunGroup:
    """Build a group from its `FIGURES`, in which an unknown value is None."""
    figures = dict(zip(FIGURES, row, strict=True))
    whole = {name: None if figures[f"{name}_gaps"] else figures[name] for name in AMOUNTS}
    return RunGroup(
        key=_whole_number(figures["key"]),
        runs=int(figures["runs"]),
        failed=int(figures["failed"]),
        cost=whole["cost"],
        tokens_in=_whole_number(whole["tokens_in"]),
        tokens_out=_whole_number(whole["tokens_out"]),
        duration_p50=figures["duration_p50"],
        duration_p95=figures["duration_p95"],
        known_cost=figures["cost"],
        unpriced=int(figures["cost_gaps"]),
    )


def _whole_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value
