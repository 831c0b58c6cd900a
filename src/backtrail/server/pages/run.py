"""Serves a run's page: its suspects, its tree, and the forms to pin and triage it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api import feedback, triage
from backtrail.api.audit import run_prefix_in
from backtrail.api.explanations import explanation
from backtrail.api.retention import pin
from backtrail.api.runs import RunView, find_run, runs, show
from backtrail.audit.chain import admin_events
from backtrail.audit.entries import AuditQuery
from backtrail.errors import BacktrailError, Conflict, Expired, NotFound, StoreUnavailable
from backtrail.render.conversation import conversation_of
from backtrail.render.outline import is_plumbing
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages.conversation import ConversationView, Exchange, exchanges
from backtrail.server.pages.forms import Form, with_form
from backtrail.server.pages.outline import Outline
from backtrail.server.pages.rendering import parameters, render, see, url
from backtrail.server.pages.trail import Trail
from backtrail.server.parameters import takes
from backtrail.store.interface import StoredRun
from backtrail.store.query import RunQuery
from backtrail.workspace import Workspace

_REPLAYS_LISTED = 20
_LONG_RUN_SPANS = 2000
_MOST_HELD_SPANS = 40_000  # about 100 MB
_EARLIER_RUNS = 10
_PARAMETERS = ("span", "view", "other", "blame")


class Focus:
    """Holds the view of a run that a URL asks for, and the chosen span."""

    def __init__(self, view: RunView, query: QueryParams) -> None:
        self.path, self.mode = f"/runs/{view.run.id}", parameters(query, "view", "other")
        self.trail = Trail(view.spans, view.suspects, url(self.path, self.mode, span=""))
        self.is_conversation = self.mode.get("view") == "conversation"
        self.named = query.get("span") or None
        if self.named and view.spans and self.named not in self.trail.places:
            raise NotFound(f"{view.run.name} has no such span. Open it without `?span=` to see those it has.")
        triaged = [
            report.span for report in view.feedback if report.span and report.span in self.trail.places
        ]
        telling = [*triaged, *self.trail.suspects, *(root.id for root in view.spans[:1])]
        self.default = next(iter(telling), None)
        self.in_view = {*telling, *filter(None, [self.named])}
        self.chosen = self.trail.span(self.named or self.default)
        self.blamed = self.chosen if "blame" in query else None

    def url(self, **changes: object) -> str:
        return url(self.path, {**self.mode, "span": self.named}, **changes)

    def layout(self, earlier: Sequence[Exchange]) -> ConversationView | Outline:
        if self.is_conversation:
            said = {line.text for each in earlier for line in each.read.lines if line.role == "user"}
            return ConversationView(conversation_of(self.trail.tree, said), self.trail, self.in_view)
        everything = "other" in self.mode or bool(self.chosen and is_plumbing(self.chosen))
        return Outline(self.trail.tree, self.in_view, everything)


class LongRun:
    """Caches the last long run that was served, so that choosing a span does not rebuild its tree."""

    def __init__(self) -> None:
        self._held: tuple[StoredRun, RunView] | None = None

    def read(self, workspace: Workspace, run: StoredRun) -> RunView:
        view = show(workspace, run.summary.id)
        if _LONG_RUN_SPANS <= len(view.spans) <= _MOST_HELD_SPANS:
            self._held = run, view
        return view

    def recall(self, workspace: Workspace, run: StoredRun) -> RunView:
        held = self._held
        return held[1] if held and held[0] == run else self.read(workspace, run)


_long_run = LongRun()


def _find(workspace: Workspace, name: str) -> StoredRun:
    """Find the run that a link names, or explain what may have become of it."""
    try:
        return find_run(workspace, name)
    except NotFound:
        if not (prefix := run_prefix_in(name)):
            raise
    kept = f"A run is kept for {workspace.settings.retention.summary_months} months"
    if workspace.store.audit.find(AuditQuery(run_prefix=prefix, limit=1)):
        raise Expired(
            f"This run has expired, or its trace never arrived. {kept}. Its audit entries are still there: "
            f"see the Audit page, or `backtrail audit list --run {prefix}`."
        )
    raise NotFound(f"No run is called {prefix}. It may have expired, or not have arrived yet. {kept}.")


def _read(request: Request, view_of: Callable[[Workspace, StoredRun], RunView]) -> dict[str, Any]:
    found = _find(workspace_of(request), request.path_params["run"])
    view = view_of(workspace_of(request), found)
    focus = Focus(view, request.query_params)
    return {"kept": found, "view": view, "run": view.run, "focus": focus, "trail": focus.trail}


@needs("reader")
@takes(*_PARAMETERS)
def one_run(request: Request) -> Response:
    return _run_page(request)


def _run_page(
    request: Request, status: int = 200, entered: Form | None = None, problem: str = ""
) -> Response:
    """Render a run. After a triage that was refused, `entered` fills the form again."""
    workspace, read = workspace_of(request), _read(request, _long_run.read)
    run, cursor = read["run"], read["kept"].cursor
    if any(feedback.is_open(report) and not report.opened_at for report in read["view"].feedback):
        with suppress(StoreUnavailable):  # a full disk must not keep anyone from reading
            feedback.open_reports(workspace, run.id)
    in_session = RunQuery(session=run.session, before=cursor, limit=_EARLIER_RUNS + 1)
    before = workspace.store.runs(in_session) if run.session and not run.replay_of else []
    return render(
        request,
        "run.html",
        status,
        entered=entered or {},
        problem=problem,
        pinned_by=_pinned_by(workspace, read["kept"]),
        triage=triage,
        explanation=explanation(workspace, run.id),
        proposals=triage.proposals(workspace, read["view"]),
        older=workspace.store.runs(RunQuery(agent=run.agent, before=cursor, limit=1)),
        newer=workspace.store.runs(RunQuery(agent=run.agent, after=cursor, limit=1)),
        replays=runs(workspace, replay_of=run.id, limit=_REPLAYS_LISTED),
        earlier=exchanges(workspace, before[:_EARLIER_RUNS][::-1]),
        has_more_earlier=len(before) > _EARLIER_RUNS,
        feedback=feedback,
        **read,
    )


@needs("reader")
@takes(*_PARAMETERS)
def pane(request: Request) -> Response:
    """Serve only the part of the page that changes when another span is chosen."""
    read = _read(request, _long_run.recall)
    if not read["focus"].chosen:
        raise Expired(read["view"].gone)
    return render(request, "run/chosen.html", **read)


@needs("reader")
@with_form
def set_pin(request: Request, form: Form) -> Response:
    run = pin(workspace_of(request), request.path_params["run"], form.get("pinned") != "0")
    return _back(request, run.summary.id)


@needs("reader")
@with_form
def save_triage(request: Request, form: Form) -> Response:
    workspace, run = workspace_of(request), request.path_params["run"]
    if "close" in form:  # from the inbox, for a run that has not arrived
        triage.triage(workspace, run, seen=form.get("seen"))
        return see("/feedback")
    if not (cause := form.get("own_cause", "").strip() or form.get("cause")):
        return _run_page(request, 422, form, "Choose a cause, or type your own.")
    try:
        reports = triage.triage(
            workspace, run, cause, form.get("action"), form.get("span"), True, form.get("seen")
        )
    except StoreUnavailable:
        raise
    except BacktrailError as error:
        return _run_page(request, 409 if isinstance(error, Conflict) else 422, form, str(error))
    return _back(request, reports[0].run)


def _back(request: Request, run_id: str) -> Response:
    """Redirect to the run's page, in the view and at the span that the form was sent from."""
    sent_from = QueryParams(urlsplit(request.headers.get("referer", "")).query)
    return see(url(f"/runs/{run_id}", parameters(sent_from, "view", "other", "span")))


def _pinned_by(workspace: Workspace, run: StoredRun) -> str | None:
    if run.pinned:
        with suppress(StoreUnavailable, StopIteration):
            return next(admin_events(workspace.store.audit, "pin", run.summary.id)).by
    return None


ROUTES: list[BaseRoute] = [
    Route("/runs/{run}", one_run),
    Route("/runs/{run}/pane", pane),
    Route("/runs/{run}/pin", set_pin, methods=["POST"]),
    Route("/runs/{run}/triage", save_triage, methods=["POST"]),
    Route("/runs/{run}/triage", one_run),
]
