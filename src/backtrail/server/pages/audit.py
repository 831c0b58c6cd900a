"""The audit log's masked lines, and the `why` search. Sealed arguments stay with the command line."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.audit import audit_list, audit_verify
from backtrail.api.why import why
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages import searching
from backtrail.server.pages.forms import Form, with_form
from backtrail.server.pages.rendering import parameters, render, see

PAGE = 100


@needs("auditor")
def show_audit(request: Request) -> Response:
    workspace, query = workspace_of(request), request.query_params
    filters, words = parameters(query, "run", "tool", "since", "until"), searching.searched(workspace, query)
    return render(
        request,
        "audit.html",
        filters=filters,
        search=searching.echoed(workspace, words),
        causes=why(workspace, words, PAGE) if words else None,
        calls=[] if words else audit_list(workspace, limit=PAGE, everything=True, **filters),
        page=PAGE,
        verdict=audit_verify(workspace) if "verify" in query else None,
    )


@needs("auditor")
@with_form
def ask_why(request: Request, form: Form) -> Response:
    return see(searching.address_of(workspace_of(request), "/audit", form))


ROUTES: list[BaseRoute] = [Route("/audit", show_audit), Route("/audit", ask_why, methods=["POST"])]
