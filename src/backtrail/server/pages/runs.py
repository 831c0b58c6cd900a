"""Serves the list of runs."""

from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.filters import FILTERS
from backtrail.api.runs import run_groups, runs
from backtrail.api.syntax import may_be_personal
from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages import searching
from backtrail.server.pages.forms import Form, with_form
from backtrail.server.pages.rendering import date_range, parameters, render, see, url
from backtrail.server.parameters import takes
from backtrail.store.fields import FIELDS, STOPS
from backtrail.workspace import Workspace

PAGE = 50
_GROUPS = 200
_KEPT_IN_LINKS = (*(name for name in FILTERS if name != "search"), "find", "sort", "group_by")
_GROUPINGS = [field.name for field in FIELDS.values() if field.kind in ("text", "list") and field.listed]


@needs("reader")
@takes(*_KEPT_IN_LINKS, "search", "from", "to", "before", "after")
def list_runs(request: Request) -> Response:
    workspace, query = workspace_of(request), request.query_params
    filters = _filters(workspace, query)
    if "search" in query or not filters.items() >= parameters(query, *_KEPT_IN_LINKS).items():
        return _submit(request, query)
    typed = " ".join(filter(None, (filters.get("where"), searching.searched(workspace, query))))
    try:
        found = _read(workspace, filters, typed, parameters(query, "before", "after"))
        return _page(request, filters, searching.echoed_query(workspace, typed), **found)
    except StoreUnavailable:
        raise
    except BacktrailError as error:
        return _page(request, filters, searching.echoed(workspace, typed), problem=str(error))


@needs("reader")
@with_form
def search(request: Request, form: Form) -> Response:
    return _submit(request, form)


def _submit(request: Request, form: Mapping[str, str]) -> Response:
    """Redirect to the results. A query that may hold a personal value is encrypted in their address."""
    workspace = workspace_of(request)
    filters, typed = _filters(workspace, form), form.get("search", "").strip()
    if request.method == "POST" and "group_by" in filters:
        filters.pop("sort", None)  # it was an order of runs
    try:
        is_private = may_be_personal(typed) or searching.echoed(workspace, typed) != typed
    except BacktrailError:  # the results' page explains it
        is_private = True
    if is_private:
        return see(searching.address_of(workspace, "/", filters | {"search": typed}, *filters))
    return see(url("/", filters, where=f"{filters.get('where', '')} {typed}".strip() or None))


def _filters(workspace: Workspace, given: Mapping[str, str]) -> dict[str, str]:
    """Return the parameters that links carry on. An address typed in place of an agent is masked."""
    filters = parameters(given, *_KEPT_IN_LINKS) | date_range(given)
    options = [name for name in filters if name in FIELDS and FIELDS[name].option]
    return filters | {name: searching.echoed(workspace, filters[name]) for name in options}


def _read(workspace: Workspace, filters: dict[str, str], typed: str, place: dict[str, str]) -> dict[str, Any]:
    given = {name: filters[name] for name in FILTERS if name in filters}
    chosen: dict[str, Any] = {
        **given,
        "where": typed,
        "failed": _failed(filters),
        "sort": filters.get("sort"),
    }
    if group_by := filters.get("group_by"):
        groups = run_groups(workspace, group_by=group_by, limit=_GROUPS + 1, **chosen)
        return {"groups": groups[:_GROUPS], "more_groups": len(groups) > _GROUPS}
    found = runs(workspace, limit=PAGE + 1, before=place.get("before"), after=place.get("after"), **chosen)
    # One run beyond the page tells whether more follow, in the direction that we are going.
    backwards, more = "after" in place, len(found) > PAGE
    return {
        "runs": found[-PAGE:] if backwards else found[:PAGE],
        "has_previous": more if backwards else bool(place),
        "has_next": backwards or more,
    }


def _failed(filters: Mapping[str, str]) -> bool | None:
    return filters["failed"].lower() not in ("0", "false") if "failed" in filters else None


def _page(request: Request, filters: dict[str, str], search: str, **found: object) -> Response:
    nothing = {"runs": [], "groups": [], "has_previous": False, "has_next": False, "problem": None}
    return render(
        request,
        "runs.html",
        400 if "problem" in found else 200,
        filters=filters,
        search=search,
        failed=_failed(filters),
        stops=STOPS,
        groupings=_GROUPINGS,
        chips=[
            name for name in FILTERS if name not in ("where", "agent", "stop", "failed", "since", "until")
        ],
        address=workspace_of(request).public_url,
        **nothing | found,
    )


ROUTES: list[BaseRoute] = [
    Route("/", list_runs),
    Route("/runs", list_runs),
    Route("/search", search, methods=["POST"]),
]
