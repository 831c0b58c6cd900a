"""Serves the Evals page: one suite's cases down, and its versions across."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.evals import CaseResult, EvalResult, eval_results
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages.rendering import number_in, render
from backtrail.server.parameters import takes

COLUMNS = 6
CaseKey = tuple[str, str | None, int]


class Cell(NamedTuple):
    outcome: CaseResult
    change: Literal["fixed", "broke"] | None


class CaseRow(NamedTuple):
    name: str
    cells: list[Cell | None]  # None where that result did not have the case


@needs("reader")
@takes("suite", "skip")
def show_evals(request: Request) -> Response:
    results, query = eval_results(workspace_of(request), limit=0), request.query_params
    suites = list(dict.fromkeys(_stable(result.suite) for result in results))
    suite, skip = query.get("suite") or next(iter(suites), None), number_in(query, "skip") or 0
    earlier = [result for result in results if _stable(result.suite) == suite][skip:]
    return render(
        request,
        "evals.html",
        suites=suites,
        suite=suite,
        results=earlier[:COLUMNS],
        cases=_rows(earlier),
        newer=max(skip - COLUMNS, 0) if skip else None,
        older=skip + COLUMNS if earlier[COLUMNS:] else None,
    )


def _stable(name: str) -> str:
    """Drop the digits of a name's pseudonyms, since each result is masked under a key of its own."""
    return PSEUDONYM.sub(r"<\1>", name)


def _by_key(result: EvalResult) -> dict[CaseKey, CaseResult]:
    """Tell cases apart by name. Masked names may be equal, and then by their run and their order."""
    cases, counts = {}, Counter[tuple[str, str | None]]()
    for case in result.cases:
        name = _stable(case.name)
        key = name, None if name == case.name else case.run
        counts[key] += 1
        cases[*key, counts[key]] = case
    return cases


def _cell(key: CaseKey, result: EvalResult, columns: Sequence[dict[CaseKey, CaseResult]]) -> Cell | None:
    """Compare a case in the first column with its last verdict here. A fresh checkout has none of its own."""
    if not (case := columns[0].get(key)):
        return None
    verdicts = (column[key].passed for column in columns[1:] if key in column and not column[key].skipped)
    passed_before = next(verdicts, None)
    if case.name in result.broke or (case.failed and passed_before):
        return Cell(case, "broke")
    return Cell(
        case, "fixed" if case.name in result.fixed or (case.passed and passed_before is False) else None
    )


def _rows(results: Sequence[EvalResult]) -> list[CaseRow]:
    """Return the cases, first those that fail in the newest result, then in the one before, and so on."""
    columns, shown = list(map(_by_key, results)), list(enumerate(results[:COLUMNS]))
    keys = sorted({key for column in columns[:COLUMNS] for key in column}, key=str)
    rows = [CaseRow(key[0], [_cell(key, result, columns[place:]) for place, result in shown]) for key in keys]
    return sorted(rows, key=lambda row: [cell is None or cell.outcome.passed for cell in row.cells])


ROUTES: list[BaseRoute] = [Route("/evals", show_evals)]
