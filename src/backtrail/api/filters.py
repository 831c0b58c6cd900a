"""The parameters that choose runs. Commands, the API, the pages, MCP and `connect()` all take this table.

To filter by something new, add a row to `store/fields.py`.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from backtrail.store.fields import FIELDS

F = TypeVar("F", bound=Callable[..., Any])


class FilterOption(NamedTuple):
    name: str
    help: str
    type: Any = str | None
    listed: bool = True  # False for one that only links and other code use


WHERE_EXAMPLE = "refund tool:refund_order cost>0.05 tag.plan:gold -stop:answered"
SORT_HELP = "A field to sort by, such as duration. -cost puts the largest first."
GROUP_BY_HELP = "Give figures for each value of a field, such as model, user or tag.plan."
_ROWS = (
    FilterOption("where", f"A query, such as '{WHERE_EXAMPLE}'."),
    FilterOption("search", "Words, a record number, a run's id or a raw personal value."),
    *(FilterOption(f.name, f"Only runs with this as {f.about}.") for f in FIELDS.values() if f.option),
    FilterOption("failed", "Only failed runs, or only the others.", bool | None),
    FilterOption("since", "From this time: 2026-09-21, 2026-09-21T02:00, 48h or 7d."),
    FilterOption("until", "Up to this time, written like since."),
    FilterOption(
        "counted", "Only runs with one of these counters of Signals, one on each line.", listed=False
    ),
    FilterOption("replay_of", "Only the replays of the run with this id.", listed=False),
)
FILTERS = {each.name: each for each in _ROWS}


def takes_filters(annotate: Callable[[FilterOption], Any] | None = None) -> Callable[[F], F]:
    """Replace `**filters` in a function's signature with a parameter for each filter.

    Typer, MCP and the HTTP API read signatures. With `annotate`, which returns a parameter's annotation, only
    the listed filters are added.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        added = [
            inspect.Parameter(
                each.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=annotate(each) if annotate else each.type,
            )
            for each in _ROWS
            if each.listed or not annotate
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *added])
        del function.__annotations__[rest.name]
        function.__annotations__ |= {parameter.name: parameter.annotation for parameter in added}
        return function

    return decorate
