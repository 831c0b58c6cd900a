"""The input and the outcome of a replay. Their values are whole and unmasked, so they stay in memory."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct, field, structs

from backtrail.llm.requests import SAMPLING
from backtrail.replay.histories import in_envelope, join_pieces
from backtrail.trace.raw import RawSpan, Snapshot
from backtrail.trace.records import Failure, Rejection, SpanFields, Status, Stop

ANY_MODEL = "*"
_USAGE = ("tokens_in", "tokens_cached", "tokens_cache_write", "tokens_out", "cost")

READ_IT_LIVE = 'If that tool has effect="read", --live-reads runs it.'


class RecordedCall(Struct, kw_only=True):
    """A tool or model call with its reply. A pseudonym in `input` matches any text."""

    kind: Literal["tool", "model"]
    name: str
    input: Snapshot | None = None  # None matches any arguments, unless there is an `input_hash`
    messages: list[Snapshot] | None = None  # in place of `input`, where a model's input is a list
    envelope: tuple[Snapshot, str] | None = None  # where that list is one field of an object: both of them
    output: Snapshot | None = None
    error: Failure | None = None
    rejection: Rejection | None = None
    request: Snapshot | None = None
    status: Status = "ok"  # `error` and `rejection` count whatever this says
    repeatable: bool = False  # it answers any number of calls
    never_live: bool = False  # also if it is a read
    span: str = ""
    step: str | None = None  # the name of the nearest declared step
    nested: bool = False  # made inside another call, so it recurs only if that one runs live
    model: str | None = None
    usage: dict[str, int | float] = {}  # fields of the span, so that limits are met as they were
    duration_s: float | None = None
    idempotency_key: str | None = None
    input_hash: str | None = None  # of arguments that the vault does not hold
    not_kept: str | None = None  # why there is no output
    stand_in: bool = False  # a part of the reply had no JSON form

    @property
    def context(self) -> Snapshot | list[Snapshot] | None:
        """Return a model's input, in the form in which a replay's span holds it."""
        return (
            in_envelope(*self.envelope, self.messages or []) if self.envelope else self.messages or self.input
        )

    @property
    def failure(self) -> str | None:
        return self.rejection.reason if self.rejection else self.error.message if self.error else None

    @property
    def failed(self) -> bool:
        return self.status != "ok" or self.failure is not None


def usage_of(span: SpanFields) -> dict[str, int | float]:
    return {name: amount for name in _USAGE if (amount := getattr(span, name)) is not None}


class Start(Struct, kw_only=True):
    """Where a replay leaves its recording, and what it changes there."""

    place: int  # of the chosen call in `Recording.calls`
    live_from: int  # the same, or the place of the outermost call around it
    arguments: dict[str, Any] = {}
    reply: str | None = None


class Recording(Struct, kw_only=True):
    run: str
    agent: str
    started_at: datetime | None = None
    input: Snapshot | None = None
    timed_out: bool = False  # by its own `Limits`, which a replay is too quick to meet
    wait_s: float = 0  # how long after its end it still began calls
    calls: list[RecordedCall] = []  # in the order they began
    instrumented: bool = False  # `instrument()` recorded its framework calls, so a replay calls it too
    state: list[RecordedCall] = []  # what it read from checkpointers, sessions and MCP servers
    hash_secrets: list[bytes] = []  # only where a call has an `input_hash`
    start: Start | None = None  # no call before it is live
    earlier: list["Recording"] = []  # played first; this one then only finds the state that they leave


class Experiment(Struct, frozen=True, kw_only=True):
    """What a replay changes. By default only the code can differ from the recorded run."""

    model: str | None = None
    prompts: tuple[str, ...] = ()  # each `v7`, `classify=v7`, a file or `classify=FILE`
    base_url: str | None = None
    live_model: bool = False
    live_reads: bool = False
    timeout_s: float = 600
    # These hold everything but one change still, for `bisect`.
    models: dict[str, str] = {}  # what to ask in place of each requested model, or of `ANY_MODEL`
    instructions: tuple[tuple[str, str], ...] = ()  # passages of the system prompt, and what replaces each
    new_turns_only: bool = False  # a request that was recorded still gets its recorded reply
    new_reads: tuple[str, ...] | None = None  # only these may be live, and only where no reply is recorded

    def model_for(self, span: SpanFields) -> str | None:
        """Return the model to ask in place of the one that this call requests, if any."""
        other = self.models.get(ANY_MODEL) if span.instrumentation == "wrap" else None
        other = self.models.get(span.requested_model or "", other)
        return self.model or (other if other != span.requested_model else None)

    @property
    def asks_model(self) -> bool:
        return bool(self.live_model or self.model or self.prompts or self.base_url)

    @property
    def is_live(self) -> bool:
        return self.asks_model or self.live_reads


class Divergence(Struct, kw_only=True):
    """Why a replay ended early. Only `unanswered` says something about the agent."""

    why: Literal["unanswered", "not_kept", "timeout", "crash", "not_changed"]
    what: str  # holds no values
    span: str | None = None  # the replay's call
    nearest: RecordedCall | None = None


class FreshValues(Struct):
    """What tells the times and ids that a replay made from those in its data."""

    ids: dict[str, bool] = {}  # the hexadecimal digits of each random one, and whether it is a UUID
    pairs: set[tuple[str, str]] = set()  # each fresh value, and the recorded one that it stood for
    ended_at: float | None = None  # on the replay's clock; None while it runs


class Outcome(Struct, kw_only=True):
    """One run of the agent's code."""

    spans: list[RawSpan]  # one run under a new id, in the order they began, the root first
    stop: Stop
    divergence: Divergence | None = None
    matches: dict[str, int] = {}  # span id to its index in `Recording.calls`
    changed_requests: list[str] = []  # ids of model calls that got the reply to another request
    changed_data: list[str] = []  # ids of live reads whose reply differs from the recorded one
    edited: list[str] = []  # ids of the calls whose arguments, reply or instructions the experiment changed
    live: list[str] = []  # ids of the calls that really ran
    undeclared: set[str] = set()  # the tools that might have been read live, had their effect been known
    refusals: list[str] = []  # what the sandbox refused
    notes: list[str] = []  # where the replay could not be faithful
    inexact: str | None = None  # what to do about a reply that the replay itself may have changed
    input_remade: bool = False  # a web application made each argument that was recorded as a description
    varies: bool = False  # a second replay, with nothing changed, gave another result
    fresh: FreshValues = field(default_factory=FreshValues)
    lost: list[str] = []  # what a recorded request had, and the one that was sent lacks
    unused_prompt: str | None = None  # says which `--prompt` replaced nothing
    pieces: dict[str, dict[str, list[bytes]]] = {}  # large values taken out of spans, by span id and field
    earlier: list["Outcome"] = []  # of the earlier recordings that were played to their end

    def restored(self, span: RawSpan) -> RawSpan:
        """Return the span with its large values. Take one span at a time, since each may repeat a history."""
        taken = self.pieces.get(span.id, {})
        return structs.replace(span, **{name: join_pieces(each) for name, each in taken.items()})

    def lose(self, parts: Iterable[str]) -> None:
        self.lost = list(dict.fromkeys([*self.lost, *parts]))

    def leave_out(self, model: str, parameters: Sequence[str]) -> None:
        """Note the parameters that a model refuses. Going without sampling is part of using that model."""
        self.lose(name for name in parameters if name not in (*SAMPLING, "seed", "max_tokens"))
        for name in parameters:
            if (
                name != "max_tokens"
                and (note := f"{model} refuses {name}, so it was left out.") not in self.notes
            ):
                self.notes.append(note)

    def unused_option(self, experiment: Experiment) -> str | None:
        """Say which part of the experiment did not take place."""
        turns = [span for span in self.spans if span.kind == "model"]
        if experiment.model and turns and all(span.requested_model != experiment.model for span in turns):
            return "--model changed nothing: give the @backtrail.model function a `model` parameter."
        return self.unused_prompt

    def undeclared_tools(self) -> list[str]:
        """Return a note on the tools that live reads passed over, if there are any."""
        names = ", ".join(sorted(self.undeclared))
        note = f'Not run, since the effect is unknown: {names}. Say "read" or "write" under [tools].'
        return [note] if names else []

    def extend(self, inner: "Outcome") -> None:
        """Add what happened inside a live call."""
        self.spans += inner.spans
        self.pieces |= inner.pieces
        self.matches |= inner.matches
        self.changed_requests += inner.changed_requests
        self.changed_data += inner.changed_data
        self.edited += inner.edited
        self.live += inner.live
        self.inexact = self.inexact or inner.inexact
        self.notes += [note for note in inner.notes if note not in self.notes]

    @property
    def output(self) -> Snapshot | None:
        output = self.spans[0].output
        return output if isinstance(output, bytes) else None

    @property
    def cost(self) -> float | None:
        """Return the cost of the live model calls, or None if one of them has no price."""
        live = set(self.live)
        turns = [span for span in self.spans if span.kind == "model" and span.id in live]
        counted_within = {span.parent for span in turns if span.cost is not None}
        costs = [span.cost for span in turns if span.status == "ok" and span.id not in counted_within]
        return total_cost(costs)

    @property
    def live_model_failure(self) -> Failure | None:
        live = set(self.live)
        turns = (span for span in self.spans if span.kind == "model" and span.id in live)
        return next((span.error for span in turns if span.error), None)


def total_cost(costs: Sequence[float | None]) -> float | None:
    return None if None in costs else round(sum(filter(None, costs)), 12)
