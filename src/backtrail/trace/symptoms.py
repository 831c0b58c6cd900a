"""Says what went wrong in a run, without numbers and ids, so that runs which failed alike can be grouped."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from hashlib import blake2b

from msgspec import structs

from backtrail.trace.counters import LOOP_CALLS, without_ids
from backtrail.trace.records import BRAKES, Feedback, Span, Summary, Symptom, SymptomKind
from backtrail.trace.summary import has_failed

SpanLoader = Callable[[], Sequence[Span]]

MODEL_CALL = "a model call"  # as a place
MAX_SYMPTOMS = 10  # from one run's spans
_VARYING = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|<\w+:\w+>|[^\s,;()\[\]{}]+""")
_IDENTIFIES = re.compile(r"""(?<!\w)'|["<\d@]|^[A-Z]{6}\W?$""")
_KIND_CHARS = 80
_VAGUE = ("", "refused", "rejected", "error", "exception", "_other")  # then the message tells them apart
_FAILED = ("error", "rejected")
FROM_FEEDBACK: tuple[SymptomKind, ...] = ("triage", "check", "suspect")
# One fault often shows in several ways, so a run counts only under the first of these that it has.
_PRECEDENCE = (("triage",), ("check",), ("error", "rejection"), ("suspect",))


def kind_of(reason: str) -> str:
    """Return the reason's first line without numbers, ids and quoted values, to group similar rejections."""
    line = reason.partition("\n")[0]
    # Cut between words: half of a personal value would get past the masking.
    words = line if len(line) <= 1000 else line[:1000].rpartition(" ")[0]
    kind = _VARYING.sub(lambda word: "#" if _IDENTIFIES.search(word[0]) else word[0], words)
    if len(kind) > _KIND_CHARS:
        kind = kind[: _KIND_CHARS + 1].rpartition(" ")[0]
    return kind.strip(" .") or "error"


def symptoms_in(run: Summary, tree: Sequence[Span]) -> list[Symptom]:
    """Return what stopped a run or, if nothing did, each kind of error and rejection that it met."""
    if run.stop == "running":
        return []
    if run.stop in BRAKES:
        return [_at(run, "brake", run.stop, _repeated_call(tree))]
    if run.stop == "abandoned":
        return [_at(run, "abandoned", "", [span for span in tree if span.status == "open"][-1])]
    if run.stop == "error":
        return [_failure(run, _fatal_span(tree))]
    failed = [span for span in tree if span.status in _FAILED and span.kind != "other"]
    passed_up = {span.parent for span in failed}
    found: dict[str, Symptom] = {}
    for symptom in (_failure(run, span) for span in failed if span.id not in passed_up):
        found.setdefault(symptom.id, symptom)
    return list(found.values())[:MAX_SYMPTOMS]


def with_symptoms(run: Summary, symptoms: list[Symptom]) -> Summary:
    """Return the summary with these symptoms, and with the problems that they put it in."""
    ranks = ([each for each in symptoms if each.kind in kinds] for kinds in _PRECEDENCE)
    stopped = (
        [each for each in symptoms if each.kind not in FROM_FEEDBACK] if has_failed(run.stop, False) else []
    )
    chosen = stopped or next(filter(None, ranks), [])
    return structs.replace(run, symptoms=symptoms, problems=sorted({each.id for each in chosen}))


def symptoms_after(run: Summary, feedback: Sequence[Feedback], spans: SpanLoader) -> list[Symptom]:
    """Return the run's symptoms as feedback leaves them. Spans are read only for the name of a new one."""
    earlier = {(each.kind, each.name, each.span): each for each in run.symptoms}
    spans_by_id = cache(lambda: {span.id: span for span in spans()})

    def symptom(kind: SymptomKind, name: str, span: str | None) -> Symptom:
        place = _place(found) if span and (found := spans_by_id().get(span)) else ""
        return _symptom(run, kind, name, place, span)

    own = [each for each in run.symptoms if each.kind not in FROM_FEEDBACK]
    return own + [earlier.get(key) or symptom(*key) for key in _named_in(feedback)]


def without_text(symptoms: Sequence[Symptom]) -> list[Symptom]:
    """Return the symptoms without what they quote from spans. The run stays in its problems."""
    return [
        structs.replace(each, name="" if each.kind in ("error", "rejection") else each.name, place="")
        for each in symptoms
    ]


def _named_in(feedback: Sequence[Feedback]) -> Iterator[tuple[SymptomKind, str, str | None]]:
    triaged = [each for each in feedback if each.verdict == "wrong" and each.cause]
    if latest := max(triaged, key=lambda each: (each.triaged_at or each.at, each.id), default=None):
        yield "triage", latest.cause or "", latest.span
    for each in sorted(feedback, key=lambda each: each.id):
        if each.assessment and each.verdict == "check" and each.assessment.value == 0:
            yield "check", each.assessment.name, None
        elif each.assessment and each.verdict == "suspect" and each.span:
            yield "suspect", each.assessment.name, each.span


def _symptom(run: Summary, kind: SymptomKind, name: str, place: str, span: str | None) -> Symptom:
    fingerprint = "\0".join((run.agent, kind, name.casefold(), place)).encode(errors="replace")
    return Symptom(blake2b(fingerprint, digest_size=6).hexdigest(), kind, name, place, span)


def _at(run: Summary, kind: SymptomKind, name: str, span: Span | None) -> Symptom:
    return _symptom(run, kind, name, _place(span) if span else "", span.id if span else None)


def _place(span: Span) -> str:
    """Name a span. A model call's own name may hold the model's, and a new model brings no new problem."""
    return MODEL_CALL if span.kind == "model" else without_ids(span.name)


def _failure(run: Summary, span: Span) -> Symptom:
    if rejection := span.rejection:
        is_vague = rejection.kind.lower() in _VAGUE and rejection.reason
        return _at(run, "rejection", kind_of(rejection.reason if is_vague else rejection.kind), span)
    if not (error := span.error):
        return _at(run, "rejection" if span.status == "rejected" else "error", "", span)
    name = without_ids(error.type)
    if name.lower() in _VAGUE and error.message and not error.frames:
        name = f"Error “{kind_of(error.message)}”"
    place = _place(span)
    # The line is left out, as any edit above it would make a new problem.
    if error.frames and (function := error.frames[-1].rpartition(":")[0]).rpartition(":")[2] != span.name:
        place += f" ({function})"
    return _symptom(run, "error", name, place, span.id)


def _fatal_span(tree: Sequence[Span]) -> Span:
    """Return the innermost span that raised the error which ended the run."""
    root, failed = tree[0], [span for span in tree if span.status in _FAILED] or [tree[0]]
    if not (root.error and root.error.message) or root.error.type.endswith("Rejected"):
        return next((span for span in reversed(failed) if span.kind != "other"), root)
    same = (span for span in reversed(failed) if span.error and span.error.message == root.error.message)
    return next((span for span in same if span.kind != "other"), root)


def _repeated_call(tree: Sequence[Span]) -> Span | None:
    """Return the first of the calls made most often with the same arguments, or else to the same tool."""
    calls = [span for span in tree if span.kind == "tool"]
    same_call = [(span.name, span.input and span.input.hash) for span in calls]
    same_tool: list[tuple[str, str | None]] = [(span.name, None) for span in calls]
    for keys, least in ((same_call, 2), (same_tool, LOOP_CALLS)):
        for key, times in Counter(keys).most_common(1):
            if times >= least:
                return calls[keys.index(key)]
    return None
