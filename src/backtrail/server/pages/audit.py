"""Serves the Audit page: masked calls, the `why` search and the check of the chains."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.audit import audit_list, audit_verify
from backtrail.api.why import TRACES_SEARCHED, why
from backtrail.audit.calls import DAMAGE_NOTES, AuditedCall
from backtrail.audit.entries import Damaged
from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages import searching
from backtrail.server.pages.forms import Form, with_form
from backtrail.server.pages.rendering import date_range, number_in, parameters, render, see
from backtrail.server.parameters import takes
from backtrail.workspace import Workspace

PAGE = 100


@needs("auditor")
@takes("run", "tool", "entry", "since", "until", "from", "to", "find", "skip", "head", "verify")
def show_audit(request: Request) -> Response:
    workspace, query = workspace_of(request), request.query_params
    filters = parameters(query, "run", "tool", "entry") | date_range(query)
    words, skip = searching.searched(workspace, query), number_in(query, "skip") or 0
    head = parameters(query, "head").get("head")
    page: dict[str, Any] = {"rows": [], "older": None, "verdict": None, "problems": []}
    try:
        if words:
            causes = why(workspace, words, skip + PAGE + 1)
            page["rows"] = causes[skip : skip + PAGE]
            page["older"] = {"find": query["find"], "skip": skip + PAGE} if causes[skip + PAGE :] else None
        else:
            page["rows"], until = _page_of_calls(workspace, filters)
            page["older"] = until and filters | {"until": until.isoformat()}
    except BacktrailError as error:
        page["problems"].append(_explained(error))
    try:
        page["verdict"] = audit_verify(workspace, head) if head or "verify" in query else None
    except BacktrailError as error:
        page["problems"].append(_explained(error))
    runs = {row.run for row in page["rows"] if row.run}
    return render(
        request,
        "audit.html",
        filters=filters,
        head=head,
        search=searching.echoed(workspace, words),
        skip=skip,
        expired={run for run in runs if not workspace.store.run(run)},
        damage_notes=DAMAGE_NOTES,
        traces_searched=TRACES_SEARCHED,
        **page,
    )


def _page_of_calls(
    workspace: Workspace, filters: Mapping[str, Any]
) -> tuple[list[AuditedCall], datetime | None]:
    """Return a page of calls, and the time before which the next page starts if there is one."""
    calls = audit_list(workspace, limit=PAGE + 1, everything=True, **filters)
    if len(calls) <= PAGE:
        return calls, None
    # Calls that share a time stay on one page, or the next page would skip some of them.
    last = calls[PAGE - 1].at
    instant = {"since": last.isoformat(), "until": (last + timedelta(microseconds=1)).isoformat()}
    tied = audit_list(workspace, limit=0, everything=True, **{**filters, **instant})
    return [call for call in calls if call.at > last] + tied, last


def _explained(error: BacktrailError) -> str:
    """Return a message to show within the page, so that its forms stay usable."""
    if isinstance(error, Damaged):
        return "The log's file is damaged, so its rows cannot be listed. Restore it from a backup."
    if isinstance(error, StoreUnavailable):
        raise error
    return str(error)


@needs("auditor")
@with_form
def ask_why(request: Request, form: Form) -> Response:
    return see(searching.address_of(workspace_of(request), "/audit", form))


ROUTES: list[BaseRoute] = [Route("/audit", show_audit), Route("/audit", ask_why, methods=["POST"])]
