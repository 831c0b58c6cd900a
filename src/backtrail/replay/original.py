"""Loads a stored run with its whole values, and makes a recording from it."""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Literal

from msgspec import Struct, structs

from backtrail.api.runs import show
from backtrail.api.vault import whole_values
from backtrail.errors import BacktrailError, Expired
from backtrail.integrations.framework_run import CONVERSATION_STATES
from backtrail.llm.messages import as_text, parse_embedded_json, read_reply
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.processing.vault import VaultValues, private_handle, why_handle
from backtrail.render.outline import not_kept
from backtrail.replay.earlier_turns import has_answers
from backtrail.replay.matching import hidden_in
from backtrail.replay.recording import RecordedCall, Recording, usage_of
from backtrail.trace.paths import leaves
from backtrail.trace.records import WRITES, Feedback, Span, Summary, Value
from backtrail.trace.values import decode
from backtrail.workspace import Workspace

_NO_REPLY = {"open": "the call never ended", "paused": "only instrument() records a pause"}
_LONGEST_HISTORY = 10 * 2**20
_LONGEST_WAIT_S = 10
_WITHHELD = b'"<confidential:0000000000>"'  # a pseudonym, which fits any text
_SECRET_CHARS = range(3, 200)


class Original(Struct):
    run: Summary
    tree: list[Span]
    feedback: list[Feedback]
    values: VaultValues
    hash_secrets: list[bytes]

    def handle(self, value: Value | None) -> str | None:
        """Return the value's key in the vault, or None if the vault does not hold it."""
        return value.hash if value and value.hash and value.hash in self.values else None

    def whole(self, value: Value | None) -> bytes | None:
        return self.values[handle] if (handle := self.handle(value)) else None

    def messages(self, value: Value | None) -> list[bytes] | None:
        """Return the items of a whole value that is a list. Histories share the messages they repeat."""
        return self.values.messages(handle) if (handle := self.handle(value)) else None

    def why_missing(self, value: Value | None) -> str | None:
        if value is None or self.handle(value):
            return None
        return not_kept(value) or "not kept whole"

    @property
    def is_instrumented(self) -> bool:
        return bool(self.tree[0].info and self.tree[0].info.instrumented)

    def continues_conversation(self) -> bool:
        root, *others = self.tree
        loaded = (span.output for span in others if span.kind == "tool" or span.name in CONVERSATION_STATES)
        wholes = filter(None, map(self.whole, (root.input, *loaded)))
        return any(len(whole) < _LONGEST_HISTORY and has_answers(decode(whole)) for whole in wholes)

    def uninterceptable(self) -> Span | None:
        """Return the first call that could not be intercepted if the agent's code ran again."""
        decorated = {
            span.name for span in self.tree if span.kind == "tool" and span.instrumentation == "decorator"
        }
        for span, _, nested in placed(self.tree):
            if (
                nested
                or span.kind not in ("tool", "model")
                or span.is_from_sdk
                or span.instrumentation == "reported"
            ):
                continue
            # A call that the model asked for, and that the loop either never made or turned down itself.
            unmade = span.instrumentation == "derived" and (span.status == "open" or span.name in decorated)
            # The framework answered it itself, as it does a structured output or an unknown tool.
            if self.is_instrumented and span.instrumentation == "derived":
                unmade = unmade or span.status != "ok" or span.effect not in WRITES
            if not (unmade or (span.status == "rejected" and span.name in decorated)):
                return span
        return None

    def recording(self) -> Recording:
        root = self.tree[0]
        if why := self.why_missing(root.input):
            raise BacktrailError(
                f"{self.run.name} cannot be run again: its input is not in the vault ({why}). "
                "`--no-code` replays its model's turns alone."
            )
        calls = [self._call(span, step, nested) for span, step, nested in placed(self.tree) if is_call(span)]
        return Recording(
            run=self.run.id,
            agent=self.run.agent,
            started_at=root.started_at,
            input=self.whole(root.input),
            timed_out=root.brake == "timeout",
            wait_s=_seconds_after_the_end(self.tree),
            calls=calls,
            instrumented=self.is_instrumented,
            state=[self._call(span, None, False) for span in self.tree if span.instrumentation == "state"],
            hash_secrets=self.hash_secrets if any(call.input_hash for call in calls) else [],
        )

    def private(self, what: Literal["keys", "values"]) -> list[str]:
        """Return the keys or values that the agent's author asked to mask, with `mask=` or `sensitive()`."""
        entries = (decode(self.values[each]) for each in self.values if each.endswith(private_handle("")))
        return list(dict.fromkeys(item for entry in entries for item in entry[what]))

    def masked_values(self) -> dict[str, str]:
        """Return the values that previews mask, and their kinds. Some were detected only in earlier runs."""
        return {
            text: kind
            for span in self.tree
            for masked, whole in self._masked_texts(span)
            for text, (kind, _) in zip(hidden_in(masked, whole), PSEUDONYM.findall(masked), strict=False)
            if len(text) in _SECRET_CHARS
        }

    def _masked_texts(self, span: Span) -> Iterator[tuple[str, str]]:
        """Yield each text of the span's previews with the whole text that it shows."""
        for value in (span.output,) if span.kind == "model" else (span.input, span.output):
            if not (value and "<" in value.preview and (whole := self.whole(value))):
                continue
            raw = read_reply(decode(whole)).text if span.kind == "model" else decode(whole)
            if (shown := value.data) is None:
                yield value.preview, as_text(raw)
                continue
            parts = dict(leaves(parse_embedded_json(raw)))
            for path, part in leaves(shown):
                if type(part) is str and path in parts:
                    yield part, as_text(parts[path])

    def _call(self, span: Span, step: str | None, nested: bool) -> RecordedCall:
        is_tool = span.kind == "tool" or span.instrumentation == "state"
        messages, envelope = None if is_tool else self.messages(span.input), None
        if not is_tool and (handle := self.handle(span.input)) and (split := self.values.envelope(handle)):
            messages, envelope = split[2], split[:2]
        given = None if messages else self.whole(span.input)
        error, rejection = span.error, span.rejection
        is_confidential = span.input and span.input.not_kept == "confidential"
        if why := _WITHHELD if is_confidential else self.values.get(why_handle(span.id)):
            error = error and structs.replace(error, message=decode(why))
            rejection = rejection and structs.replace(rejection, reason=decode(why))
        return RecordedCall(
            kind="tool" if is_tool else "model",
            name=span.name,
            input=given,
            messages=messages,
            envelope=envelope,
            output=self.whole(span.output),
            error=error,
            rejection=rejection,
            request=self.whole(span.request),
            status=span.status,
            span=span.id,
            step=step,
            nested=nested,
            model=span.model,
            usage=usage_of(span),
            duration_s=span.duration_s,
            idempotency_key=span.idempotency_key,
            input_hash=span.input.hash if span.input and not (given or messages) else None,
            not_kept=self.why_missing(span.output) if span.output else _NO_REPLY.get(span.status),
            stand_in=bool(span.output and span.output.stand_in),
        )


def _seconds_after_the_end(tree: list[Span]) -> float:
    """Return how long after the run's end its last call began, rounded up to a tenth."""
    root = tree[0]
    if root.started_at is None or root.duration_s is None:
        return 0
    starts = (span.started_at - root.started_at for span in tree if is_call(span) and span.started_at)
    late = max(starts, default=timedelta()).total_seconds() - root.duration_s
    return min(max(math.ceil(late * 10) / 10, 0), _LONGEST_WAIT_S)


def load_original(workspace: Workspace, run: str, purpose: Literal["replay", "eval"] = "replay") -> Original:
    """Load a run and its whole values. Raises `Expired` instead of falling back on previews."""
    view = show(workspace, run)
    values = whole_values(workspace, view.run.id, purpose)
    if not view.spans:
        raise Expired(f"The spans of {view.run.name} have expired. {view.gone}")
    return Original(view.run, view.spans, view.feedback, values, workspace.keys.hash_secrets())


def is_call(span: Span) -> bool:
    """Return whether a replay intercepts this span.

    The tree merges a decorated model call with the wrapped one inside it, but a replay sees both.
    """
    if span.kind == "other":
        return span.is_from_sdk
    return span.kind in ("tool", "model") and span.instrumentation not in ("reported", "derived")


def placed(tree: list[Span]) -> Iterator[tuple[Span, str | None, bool]]:
    """Yield each span with the name of its declared step, and whether it is inside an intercepted call."""
    within: dict[str | None, tuple[str | None, bool]] = {None: (None, False)}
    for span in tree:
        step, nested = within[span.parent]
        yield span, step, nested
        declares = span.kind == "step" and span.instrumentation == "decorator"
        within[span.id] = (
            span.name if declares else step,
            nested or (is_call(span) and span.is_from_sdk),
        )
