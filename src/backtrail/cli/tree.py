"""Formats a run's tree, or one whole span, for the terminal."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from backtrail.api.runs import RunView
from backtrail.cli.output import inert
from backtrail.render import outline
from backtrail.render.conversation import last_said
from backtrail.render.formatting import clipped, counted, dollars, number, seconds
from backtrail.render.outline import Flag, OutlineLine
from backtrail.render.problems import assessment_text, problem_title, report_text
from backtrail.trace.records import Source, Span, Summary, Value

Part = tuple[str, str]  # text and style
Row = list[Part]

TONES = {"bad": "bold red", "warn": "bold yellow", "note": "bold magenta"}
_TOP_SUSPECTS = 3
_TOP_DOCUMENTS = 10
_LONGEST_ARGUMENT = 60
_NARROWEST = 30


def run_rows(view: RunView, width: int, *, ids: bool, everything: bool) -> Iterator[Row]:
    yield from _wrapped(_heading(view.run), width, "", "  ")
    suspects = view.suspects[:_TOP_SUSPECTS]
    for place, suspect in enumerate(suspects, 1):
        where = f"{suspect.name}, turn {suspect.turn}:" if suspect.turn else f"{suspect.name}:"
        parts = [(f"Suspect {place}", "bold red"), (where, "bold"), *_words(suspect.reason)]
        if suspect.run != view.run.id:
            parts += _words("(earlier in this session)", "dim")
            parts.append((f"backtrail show {suspect.run[:12]} {suspect.span}", "dim"))
        yield from _wrapped(parts, width, "", "  ", gap=" ")
    for report in view.feedback:
        yield from _wrapped(_words(report_text(report), "italic"), width, "", "  ", gap=" ")
    for each in view.assessments:
        outcome, text = assessment_text(each)
        style = {"failed": "bold red", "not made": "yellow"}.get(outcome, "dim")
        yield from _wrapped(
            _words(text + (f": {each.comment}" if each.comment else ""), style), width, "", "  ", gap=" "
        )
    for symptom in (each for each in view.run.symptoms if each.id in view.run.problems):
        yield from _wrapped(
            _words(f"problem {symptom.id}: {problem_title(symptom)}", "dim"), width, "", "  ", gap=" "
        )
    if view.gone:
        yield from _wrapped(_words(view.gone), width, "", "", gap=" ")
        return
    lines = outline.folded(view.spans, everything=everything)
    marks = {suspect.span: place for place, suspect in enumerate(suspects, 1) if suspect.run == view.run.id}
    for line, branch, stem in _branches(lines[1:]):
        parts = _span_parts(line)
        if line.span.id in marks:
            parts.append((f"◀ suspect {marks[line.span.id]}", "bold red"))
        if ids:
            parts.append((line.span.id, "dim"))
        yield from _wrapped(parts, width, branch, stem + "  ")
        yield from _document_rows(line.span, width, stem + "  ")
    yield from _ending(view, width)


def _document_rows(span: Span, width: int, indent: str) -> Iterator[Row]:
    documents = (span.output and span.output.documents) or []
    for document in documents[:_TOP_DOCUMENTS]:
        facts = [(fact, "") for fact in outline.document_facts(document)]
        words = [(f"“{clipped(document.text, _LONGEST_ARGUMENT)}”", "italic")] if document.text else []
        yield from _wrapped(facts + words, width, indent + "· ", indent + "  ")
    if more := len(documents[_TOP_DOCUMENTS:]):
        yield [(f"{indent}· {more} more", "dim")]


def span_rows(span: Span, width: int) -> Iterator[Row]:
    yield from _wrapped([(outline.title(span), "bold"), (span.kind, ""), *_flags(span)], width, "", "  ")
    for label, text in _fields(span):
        for place, paragraph in enumerate(text.splitlines() if text else ()):
            first = f"{label if place == 0 else '':<10} "
            yield from _wrapped(_words(paragraph), width, first, " " * 11, gap=" ")


def stop_part(run: Summary) -> Part:
    flag = outline.stop_flag(run)
    return _part(flag) if flag else ("answered", "green")


def _heading(run: Summary) -> Row:
    parts: Row = [(run.name, "bold"), *([(run.trigger, "")] if run.trigger else []), stop_part(run)]
    if run.wrong:
        parts.append(("WRONG", TONES["bad"]))
    if run.lost:
        parts.append((f"{counted(run.lost, 'span')} LOST", TONES["warn"]))
    if run.replay_of:
        parts.append((f"replay of {run.replay_of[:8]}", ""))
    return parts + [(fact, "") for fact in outline.run_facts(run)]


def _ending(view: RunView, width: int) -> Iterator[Row]:
    root = view.spans[0]
    last = last_said(view.spans)
    for label, text in (
        ("input", view.run.question),
        ("user" if last and last.role == "user" else "output", last and last.text),
        ("error", root.error and f"{root.error.type}: {root.error.message}"),
        ("scores", ", ".join(outline.scores(root))),
    ):
        if text:
            yield from _wrapped(_words(clipped(text, 2 * width - 20)), width, f"{label:<7}", " " * 7, gap=" ")


def _branches(lines: Sequence[OutlineLine]) -> Iterator[tuple[OutlineLine, str, str]]:
    """Yield each line with the branches to draw before it, and before its continuation."""
    is_last: list[bool] = []
    later_sibling: list[bool] = []
    for line in reversed(lines):
        later_sibling = later_sibling[: line.depth] + [False] * (line.depth - len(later_sibling))
        is_last.append(not later_sibling[-1])
        later_sibling[-1] = True
    stems = [""]
    for line, last in zip(lines, reversed(is_last), strict=True):
        above = stems[line.depth - 1]
        stems[line.depth :] = [(above + ("   " if last else "│  "))[-_NARROWEST:]]
        yield line, above + ("└─ " if last else "├─ "), stems[-1]


def _span_parts(line: OutlineLine) -> Row:
    span = line.span
    name = outline.title(span) if line.number is None else f"{line.number} {span.name}"
    parts: Row = [(name, {"step": "bold", "model": "blue", "tool": "cyan"}.get(span.kind, "dim"))]
    if span.duration_s is not None:
        parts.append((seconds(span.duration_s), "dim"))
    for place, (key, value) in enumerate(outline.arguments(span)):
        shown = clipped(f"{key}={value}" if key else value, len(key) + _LONGEST_ARGUMENT)
        parts.append((shown, "joined" if place else ""))
    parts += [(fact, "dim") for fact in outline.facts(line)]
    if span.output and span.purpose == "guardrail":
        parts.append((f"→ {clipped(span.output.text, _LONGEST_ARGUMENT)}", "dim"))
    elif span.output and (span.kind == "tool" or span.purpose) and span.status == "ok":
        parts.append((f"→ {outline.outcome(span.output)}", "dim"))
    elif span.output and span.kind == "model" and not span.asks and span.instrumentation == "transcript":
        parts.append((f"“{clipped(span.output.preview, 44)}”", "italic"))
    return parts + _flags(span)


def _flags(span: Span) -> Row:
    return [_part(flag) for flag in outline.flags(span)]


def _part(flag: Flag) -> Part:
    return flag.text, TONES[flag.tone]


def _fields(span: Span) -> Iterator[tuple[str, str | None]]:
    yield "id", span.id
    yield "parent", span.parent
    yield "started", span.started_at.isoformat() if span.started_at else None
    yield "took", None if span.duration_s is None else seconds(span.duration_s)
    yield "status", span.status
    yield "turn", (span.turn and str(span.turn)) or None
    yield "asked for", span.requested_model if span.requested_model != span.model else None
    yield "prompt", span.prompt and f"{span.prompt} {span.prompt_version or ''}"
    yield "version", span.version
    cached = [f"{number(span.tokens_cached)} cached"] if span.tokens_cached else []
    yield "tokens", ", ".join([*outline.tokens(span), *cached])
    yield "cost", dollars(span.cost) if span.kind == "model" else None
    yield "key", span.idempotency_key
    for label, value in (("input", span.input), ("request", span.request), ("output", span.output)):
        yield label, value and f"{value.text}\n({_about(value)})".lstrip()
    yield from _parts(span)
    yield "rejection", span.rejection and f"{span.rejection.kind}: {span.rejection.reason}"
    yield "error", span.error and "\n".join([f"{span.error.type}: {span.error.message}", *span.error.frames])
    yield "retries", "\n".join(span.retry_reasons or ())
    yield "sources", "\n".join(map(_source, span.sources or ()))
    yield "scores", ", ".join(outline.scores(span))
    yield "notes", "\n".join(f"{key}: {note}" for key, note in (span.notes or {}).items())
    yield "adjusted", span.adjusted


def _parts(span: Span) -> Iterator[tuple[str, str | None]]:
    """Yield what a trace holds of a span's values apart from their previews."""
    if span.input and span.input.system:
        yield "system", f"{outline.size(span.input.system.size)}, #{span.input.system.hash}"
    for message in (span.input and span.input.messages) or ():
        if span.input and message.text != span.input.text:
            yield message.role, message.text + " (cut)" * message.cut
    for ask in span.asks or ():
        yield "calls", f"{ask.name} {ask.input.text if ask.input else ''}"
    for document in (span.output and span.output.documents) or ():
        yield "document", "\n".join(["  ".join(outline.document_facts(document)), document.text]).strip()


def _about(value: Value) -> str:
    items = None if value.items is None else counted(value.items, "item")
    stand_in = "holds a stand-in" if value.stand_in else None
    remarks = (
        "cut" if value.cut else None,
        outline.size(value.size),
        items,
        value.hash and f"#{value.hash}",
        stand_in,
        outline.not_kept(value),
    )
    return ", ".join(filter(None, remarks))


def _source(source: Source) -> str:
    what = f"{source.argument}={source.value}" if source.argument else source.value
    origin = source.tool or {"user": "the user", "prompt": "the prompt"}.get(source.origin, source.origin)
    origin += f", document {source.document}" if source.document else ""
    return f"{what} from {origin}" + (f" ({source.detail})" if source.detail else "")


def _words(text: str, style: str = "") -> Row:
    return [(word, style) for word in text.split()]


def _wrapped(parts: Row, width: int, first: str, later: str, gap: str = "  ") -> Iterator[Row]:
    """Breaks only between parts, so that no argument or flag is split, unless one alone is too long."""
    row: Row = [(first, "dim")]
    used = len(first)
    room = max(width - len(later), _NARROWEST)
    for whole, style in parts:
        text = inert(whole)
        for piece in (text[start : start + room] for start in range(0, len(text), room)):
            before = "" if len(row) == 1 else " " if style == "joined" else gap
            if before and used + len(before) + cell_len(piece) > width:
                yield row
                row, used, before = [(later, "dim")], len(later), ""
            row.append((before + piece, "" if style == "joined" else style))
            used += len(before) + cell_len(piece)
    yield row
