"""One run: its suspects, its tree, and what can be done about it."""

from contextlib import suppress
from typing import Any

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.errors import NotFound, StoreUnavailable
from backtrail.questions import feedback
from backtrail.questions.keeping import pin
from backtrail.questions.runs import RunView, find_run, runs, show
from backtrail.server.access import needs, workspace_of
from backtrail.server.pages import conversation, markup
from backtrail.server.pages.forms import Form, with_form
from backtrail.server.pages.outline import Outline
from backtrail.server.pages.rendering import parameters, render, see, url
from backtrail.server.pages.trail import Trail

_REPLAYS_LISTED = 20


@needs("reader")
def one_run(request: Request) -> Response:
    workspace = workspace_of(request)
    found = find_run(workspace, request.path_params["run"])
    view = show(workspace, found.summary.id)
    run = view.run
    if any(feedback.is_open(report) and not report.opened_at for report in view.feedback):
        with suppress(StoreUnavailable):  # a full disk must not keep anyone from reading
            feedback.open_reports(workspace, run.id)
    return render(
        request,
        "run.html",
        view=view,
        run=run,
        kept=found,
        older=runs(workspace, agent=run.agent, before=found.cursor, limit=1),
        newer=runs(workspace, agent=run.agent, after=found.cursor, limit=1),
        replays=runs(workspace, replay_of=run.id, limit=_REPLAYS_LISTED),
        feedback=feedback,
        **_spans(view, request.query_params),
    )


def _spans(view: RunView, query: QueryParams) -> dict[str, Any]:
    mode = parameters(query, "view", "other")
    trail = Trail(view.spans, view.suspects, url(f"/runs/{view.run.id}", mode, span=""))
    if not view.spans:
        return {"trail": trail, "chosen": None, "blamed": None}
    named = trail.span(query.get("span"))
    if query.get("span") and not named:
        raise NotFound(
            f"{view.run.name} has no such span. Open the run without `?span=` to see those it has."
        )
    triaged = [report.span for report in view.feedback if report.span in trail.places]
    telling = [*triaged, *trail.suspects, view.spans[0].id]
    in_view = [named.id, *telling] if named else telling
    chosen = view.spans[trail.places[in_view[0]]]
    return {
        "trail": trail,
        "mode": mode,
        "named": named and named.id,
        "chosen": chosen,
        "blamed": named if "blame" in query else None,
        "first": telling[0],
        "in_view": in_view,
        "outline": Outline(view.spans, set(in_view), everything="other" in mode or chosen.kind == "other"),
        "talk": conversation.Conversation(view.spans) if mode.get("view") == "conversation" else None,
        "conversation": conversation,
        "markup": markup,
    }


@needs("reader")
@with_form
def set_pin(request: Request, form: Form) -> Response:
    run = pin(workspace_of(request), request.path_params["run"], form.get("pinned") != "0")
    return see(f"/runs/{run.summary.id}")


@needs("reader")
@with_form
def save_triage(request: Request, form: Form) -> Response:
    cause = form.get("own_cause", "").strip() or form.get("cause")
    run, action = request.path_params["run"], form.get("action", "none")
    reports = feedback.triage(workspace_of(request), run, cause, action, form.get("span"), report=True)
    return see(f"/runs/{reports[0].run}")


ROUTES: list[BaseRoute] = [
    Route("/runs/{run}", one_run),
    Route("/runs/{run}/pin", set_pin, methods=["POST"]),
    Route("/runs/{run}/triage", save_triage, methods=["POST"]),
]
