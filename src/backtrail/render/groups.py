"""Formats the figures of a group of runs, for the terminal and the pages."""

from backtrail.render.formatting import dollars, number, seconds
from backtrail.store.interface import RunGroup

GROUP_HEADINGS = ("runs", "failed", "cost", "tokens in", "tokens out", "p50", "p95")


def group_figures(group: RunGroup) -> list[str]:
    """Format a group's runs, failures, cost, tokens and durations. A cost with gaps is a lower bound."""
    bound = "≥ " if group.unpriced and group.known_cost is not None else ""
    return [
        *(number(group.runs), number(group.failed), bound + dollars(group.known_cost)),
        *(number(group.tokens_in), number(group.tokens_out)),
        *(seconds(group.duration_p50), seconds(group.duration_p95)),
    ]
