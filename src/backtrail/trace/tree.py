"""Builds a run's tree. It depends only on the set of spans, so a span that arrives late corrects it."""

from collections.abc import Sequence

from msgspec import structs

from backtrail.trace.duplicates import merge_duplicates
from backtrail.trace.format1_previews import upgrade_previews
from backtrail.trace.framework_errors import brake_in
from backtrail.trace.records import Document, RunInfo, Source, Span
from backtrail.trace.repair import adjust, derived_id, extent, rooted, walk
from backtrail.trace.turns import link_turns

_QUOTE_CHARS = 40

Owners = dict[str | None, Span]
"""Maps a parent's id to the nearest run, step or tool at or above it."""


def build_tree(spans: Sequence[Span]) -> list[Span]:
    """Return copies of the spans, and the spans derived from them, in tree order with one root first."""
    if not spans:
        return []
    timeline, ordered = rooted(spans)
    root = timeline[0]
    for span in timeline:
        upgrade_previews(span)
    _cite_late_documents(timeline)
    merge_duplicates(timeline, ordered)
    _gather_info(ordered)
    owners = _owners(ordered)
    if agents := [span for span in ordered[1:] if span.kind == "run"]:
        _hide_wrapper_agents(agents, ordered, owners)
        owners = _owners(ordered)
    _copy_brake_to_root(ordered, owners)
    root.kind = "run"
    timeline = link_turns(timeline)
    _mark_retries_and_turns(timeline, owners)
    if any(span.kind == "step" and owners[span.parent] is root for span in timeline):
        _join_declared_steps(timeline, owners)
    else:
        timeline = _with_implicit_steps(timeline, owners)
    for agent in agents:
        if agent.kind == "run":
            agent.kind = "step"
    return walk(timeline)


def _owners(ordered: Sequence[Span]) -> Owners:
    owners: Owners = {None: ordered[0]}
    for span in ordered:
        owners[span.id] = owners[span.parent] if span.kind in ("other", "model") else span
    return owners


def _cite_late_documents(timeline: Sequence[Span]) -> None:
    """Point figures at the documents that arrived after their answer. The latest retrieval wins."""
    cited = {
        (held.call, held.value): (span, document, number)
        for span in timeline
        if span.output and span.output.documents
        for number, document in reversed(list(enumerate(span.output.documents, 1)))
        for held in document.holds or ()
    }
    for turn in timeline if cited else ():
        sources = turn.sources = turn.sources and list(turn.sources)
        for place, source in enumerate(sources or ()):
            if sources and (found := cited.get((turn.id, source.value))):
                span, document, number = found
                if source.doubt or source.origin != "user" or _quotes(turn, document):
                    label = document.label or f"#{number}"
                    sources[place] = Source(None, source.value, "tool", span.name, span.id, document=label)


def _quotes(turn: Span, document: Document) -> bool:
    """Return whether the user's message may be a prompt that holds this document."""
    start = document.text.strip().partition("\n")[0][:_QUOTE_CHARS]
    return any(each.cut or start in each.text for each in (turn.input and turn.input.messages) or ())


def _gather_info(ordered: Sequence[Span]) -> None:
    """Collect on the root what the spans say about the run. The span nearest to the root wins."""
    root = ordered[0]
    others = [span for span in ordered[1:] if span.info]
    if not others:
        return
    root.info = whole = structs.replace(root.info) if root.info else RunInfo()
    for info in (span.info for span in sorted(others, key=lambda span: span.depth) if span.info):
        for field in ("agent", "trigger", "user", "session", "env", "version"):
            if getattr(whole, field) is None:
                setattr(whole, field, getattr(info, field))
        whole.tags = info.tags | whole.tags
    for span in others:
        if span.kind != "run":  # which of these repeat the facts depends on the batches in which they came
            span.info = None
    if root.instrumentation == "derived" and whole.agent:
        root.name = whole.agent


def _hide_wrapper_agents(agents: Sequence[Span], ordered: Sequence[Span], owners: Owners) -> None:
    """Hide an agent span that holds all of its parent's turns. It is the run itself, not a sub-agent."""
    root = ordered[0]
    busy = {owners[span.parent].id for span in ordered[1:] if span.kind != "other"}
    for agent in agents:
        # LangChain reports any component named "agent" as an agent.
        if agent.instrumentation == "otel" and agent.id not in busy:
            agent.kind = "other"
    shares: dict[str, int] = {}
    for span in ordered[1:]:
        if span.kind in ("run", "step", "model"):
            owner = owners[span.parent].id
            shares[owner] = shares.get(owner, 0) + 1
    whole_run = {root.id}
    for agent in agents:
        around = owners[agent.parent]
        if (
            agent.kind == "run"
            and agent.instrumentation == "otel"
            and around.kind != "tool"
            and shares[around.id] == 1
        ):
            agent.kind = "other"
            if around.id in whole_run and root.instrumentation == "otel":
                whole_run.add(agent.id)
                _copy_outcome_to_run(agent, root)


def _copy_outcome_to_run(agent: Span, root: Span) -> None:
    root.input, root.output = root.input or agent.input, root.output or agent.output
    if root.status == "ok" and agent.status in ("error", "cancelled"):
        root.status, root.error = agent.status, agent.error


def _copy_brake_to_root(ordered: Sequence[Span], owners: Owners) -> None:
    """Copy a framework's limit to the root from whichever span reported it, unless it is a sub-agent's."""
    root = ordered[0]
    for span in ordered:
        if (
            root.brake
            or not (span.brake or span.error)
            or not (span is root or span.instrumentation == "otel")
        ):
            continue
        if span.error and span.kind != "tool":
            span.brake = span.brake or brake_in(span.error)
        if span.brake:
            owner = owners[span.parent]
            while owner is not root and owner.kind != "tool":
                owner = owners[owner.parent]
            if owner is root:
                root.brake = span.brake


def _mark_retries_and_turns(timeline: Sequence[Span], owners: Owners) -> None:
    """Count a call repeated after its failure as a retry, and give a turn to calls requested in prose."""
    last_turn: dict[str, Span] = {}
    last_call: dict[tuple[str, str | None], Span] = {}
    for span in timeline:
        if span.kind not in ("model", "tool"):
            continue
        owner = owners[span.parent]
        line = span.kind, owner.id if owner.kind == "tool" else None
        before = last_call.get(line)
        last_call[line] = span
        if before and before.status == "error" and _repeats(before, span):
            span.retries += 1
            span.turn = span.turn or before.turn
        if span.kind == "model":
            last_turn[owner.id] = span
        elif span.turn is None and (turn := last_turn.get(owner.id)) and not turn.asks:
            span.turn = turn.turn


def _repeats(before: Span, span: Span) -> bool:
    if before.name != span.name or not (before.input and span.input and span.input.hash):
        return False
    return before.input.hash == span.input.hash


def _join_declared_steps(timeline: Sequence[Span], owners: Owners) -> None:
    """Move a tool call to the step of the turn that requested it. Graphs run tools in a separate node."""
    steps: dict[int | None, Span] = {}
    for span in timeline:
        if span.kind == "model" and owners[span.parent].kind == "step":
            steps[span.turn] = owners[span.parent]
        step = steps.get(span.turn) if span.kind == "tool" else None
        if step and step.instrumentation == "otel" and owners[span.parent] is owners[step.parent]:
            span.parent = step.id
            adjust(span, "moved to the step that asked for it")


def _with_implicit_steps(timeline: Sequence[Span], owners: Owners) -> list[Span]:
    root = timeline[0]
    steps: dict[int | None, list[Span]] = {}  # by turn: the step, then its calls
    latest: list[Span] | None = None
    whole = []
    # A tool called inside a decorated model function stays there: a replay must know that it does not recur.
    asking = {
        span.id
        for span in timeline
        if span.instrumentation == "decorator" and span.kind in ("model", "other")
    }
    for span in timeline:
        if span.kind == "model" and owners[span.parent] is root:
            step = Span(
                run=span.run,
                id=derived_id(span.id),
                parent=span.parent,
                kind="step",
                name="turn",
                order=span.order,
                instrumentation="derived",
                turn=span.turn,
            )
            latest = steps[span.turn] = [step, span]
            whole.append(step)
        elif span.kind == "tool" and owners[span.parent] is root and span.parent not in asking:
            (steps.get(span.turn, latest) or []).append(span)
        whole.append(span)
    for step, *calls in steps.values():
        step.started_at, step.duration_s = extent(calls)
        for call in calls:
            call.parent = step.id
            if call.status == "open" and root.status == "open":
                step.status, step.duration_s = "open", None
    return whole
