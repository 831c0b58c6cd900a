"""Serves the Evals page: one suite's cases down, and its versions across."""

from collections.abc import Sequence
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.evals import CaseResult, EvalResult, eval_results
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages.rendering import number_in, render

COLUMNS = 6


class CaseRow(NamedTuple):
    name: str
    outcomes: list[CaseResult | None]  # None where that result did not have the case


@needs("reader")
def show_evals(request: Request) -> Response:
    results, query = eval_results(workspace_of(request), limit=0), request.query_params
    suites = list(dict.fromkeys(result.suite for result in results))
    suite, skip = query.get("suite") or next(iter(suites), None), number_in(query, "skip") or 0
    earlier = [result for result in results if result.suite == suite][skip:]
    shown = earlier[:COLUMNS]
    return render(
        request,
        "evals.html",
        suites=suites,
        suite=suite,
        results=shown,
        cases=_rows(shown),
        newer=max(skip - COLUMNS, 0) if skip else None,
        older=skip + COLUMNS if earlier[COLUMNS:] else None,
    )


def _rows(results: Sequence[EvalResult]) -> list[CaseRow]:
    """Return the cases, first those that fail in the newest result, then in the one before, and so on."""
    columns = [{case.name: case for case in result.cases} for result in results]
    names = sorted({name for column in columns for name in column})
    rows = [CaseRow(name, [column.get(name) for column in columns]) for name in names]
    return sorted(rows, key=lambda row: [outcome is None or outcome.passed for outcome in row.outcomes])


ROUTES: list[BaseRoute] = [Route("/evals", show_evals)]
