"""Defines the masked records that stores keep and readers see. Only the pipeline makes them."""

from datetime import datetime
from hashlib import blake2b
from typing import Any, Literal, final

from msgspec import Struct, field, json, structs

Kind = Literal["run", "step", "tool", "model", "other"]
Status = Literal["ok", "error", "rejected", "cancelled", "paused", "open"]
FinishReason = Literal["length", "refusal"]  # why a model's reply is not a complete answer
Purpose = Literal["retriever", "reranker", "guardrail"]
Effect = Literal["read", "write", "irreversible"]
Trigger = Literal["user", "event", "schedule"]
Brake = Literal["turns", "budget", "timeout", "loop"]
Stop = Literal["answered", "error", "cancelled", "running", "abandoned"] | Brake
Origin = Literal["user", "prompt", "tool", "code", "nowhere"]
# Why a value looks wrong. `provenance/__init__.py` explains each.
Doubt = Literal[
    "unsourced",
    "miscalculated",
    "miscounted",
    "other_record",
    "inferred",
    "loose",
    "denied",
    # Only spans of format 1 have these:
    "passed_over",
    "unexamined",
    "not_discussed",
    "asked_otherwise",
]
SymptomKind = Literal["error", "brake", "abandoned", "rejection", "triage", "check", "suspect"]
# How a span was recorded. A replay can intercept `decorator` and `wrap`. `log` is content that was sent apart
# from its span, which is its parent. The tree adds `derived` spans, which are never stored.
Instrumentation = Literal["decorator", "wrap", "reported", "otel", "log", "transcript", "derived", "state"]

BRAKES: tuple[Brake, ...] = ("turns", "budget", "timeout", "loop")
WRITES: tuple[Effect, ...] = ("write", "irreversible")
ASSESSMENT_ID = "~"  # starts their ids, and sorts last, so that stores can list the reports alone
MAX_SCORE = 10**6  # so that the squares of millions of scores can be summed
PREVIEW_CHARS = 500
MESSAGE_CHARS = 8000  # of what a user said, what the agent answered, and a tool's arguments


@final
class NewMessage(Struct, gc=False):
    """A message that a model call was the first to be sent."""

    role: Literal["user", "agent"]  # the agent's are those that its code added to the history
    text: str
    cut: bool = False
    position: int = 0  # in the history
    id: str = ""  # the same in each call that is sent this message
    hash: str | None = None  # of the whole text, if it was cut


@final
class SystemPrompt(Struct, gc=False):
    size: int
    hash: str


@final
class Document(Struct, gc=False):
    """A document that a retriever or a reranker returned."""

    id: str | None
    source: str | None
    score: float | None
    text: str
    cut: bool = False
    size: int = 0
    hash: str | None = None  # of the whole text
    # Its figures in answers that were stored before it arrived. Each `call` is the id of the answer's span.
    holds: "list[Source] | None" = None

    @property
    def label(self) -> str | None:
        return self.id or self.source


@final
class Value(Struct, gc=False):
    """Describes an input or output. The whole value is in the vault."""

    preview: str  # masked. A string's own text, else valid JSON. An ellipsis stands where it was shortened
    size: int  # bytes of the whole canonical value
    hash: str | None  # the handle into the vault; None only where the SDK gave the value up
    items: int | None = None
    stand_in: bool = False  # some part had no JSON form, and is shown by a placeholder
    not_kept: Literal["size", "confidential", "pressure", "masking", "source"] | None = None
    cut: bool | None = None  # the preview leaves something out. None in format 1, until a tree is built
    text_hash: str | None = None  # of a model's whole text, if it was cut
    messages: list[NewMessage] | None = None  # of a model's input
    system: SystemPrompt | None = None
    documents: list[Document] | None = None
    history: str | None = None  # the handle of the messages that this question or answer was taken from

    @property
    def data(self) -> Any:
        """The preview as an object or a list, or None if it is text."""
        try:
            return json.decode(self.preview) if self.preview.lstrip()[:1] in ("{", "[") else None
        except (ValueError, RecursionError):
            return None

    @property
    def text(self) -> str:
        """The preview to show. Format 1 cut one at its full length, without an ellipsis."""
        is_unmarked = self.cut and len(self.preview) == PREVIEW_CHARS and "…" not in self.preview[-3:]
        return self.preview + "…" if is_unmarked and self.data is None else self.preview

    def without_text(self) -> "Value":
        kept = self.size, self.hash, self.items, self.stand_in, self.not_kept
        return Value("", *kept, cut=True, history=self.history)


@final
class Rejection(Struct, gc=False):
    kind: str
    reason: str


@final
class Failure(Struct):
    type: str
    message: str
    frames: list[str] = []  # module:function:line, outermost first


class Score(Struct, gc=False):
    value: float
    of: float | None = None


class Source(Struct, gc=False):
    """Where an argument value, or a figure in an answer, came from."""

    argument: str | None  # a path such as `flights[0].date`; None for a figure in an answer
    value: str
    origin: Origin
    tool: str | None = None  # the tool whose reply held it
    call: str | None = None  # that call's `call_id`, or its span's id
    detail: str | None = None  # how it was derived, or what it is at odds with
    doubt: Doubt | None = None
    document: str | None = None  # the label of the retrieved document that held it


class ToolCall(Struct):
    """A tool call that a model turn asked for."""

    call_id: str | None
    name: str
    input: Value | None
    sources: list[Source] = []
    effect: Effect | None = None


class ToolResult(Struct):
    """A tool's reply that a model turn was the first to see."""

    call_id: str | None
    name: str | None
    output: Value | None
    rejection: Rejection | None = None
    effect: Effect | None = None


class HostedCall(Struct):
    """A call that the provider ran itself during a model turn, such as a web search."""

    call: ToolCall
    result: ToolResult | None


@final
class RunInfo(Struct, kw_only=True, gc=False):
    """Facts about the whole run. Any span may carry some, and the root's take precedence."""

    agent: str | None = None
    trigger: Trigger | None = None
    user: str | None = None
    session: str | None = None
    env: str | None = None
    version: str | None = None
    tags: dict[str, str | int | float | bool | None] = {}
    parent: str | None = None  # the id of the run that started this one
    replay_of: str | None = None
    process: str | None = None  # see store/liveness.py
    lost: int = 0  # spans that the SDK had to drop
    instrumented: bool = False  # `instrument()` recorded the calls of its frameworks


class SpanFields(Struct, kw_only=True, gc=False):
    """The fields that raw and masked spans have in common."""

    run: str  # 32 lower-case hex digits
    id: str  # 16 lower-case hex digits
    parent: str | None = None
    kind: Kind
    name: str
    started_at: datetime | None = None  # UTC
    duration_s: float | None = None
    order: int = 0  # place in its source, which orders spans with equal or no start times
    status: Status = "ok"
    model: str | None = None
    requested_model: str | None = None
    response_id: str | None = None
    call_id: str | None = None
    prompt: str | None = None  # the prompt's name
    prompt_version: str | None = None
    version: str | None = None
    tokens_in: int | None = None  # cache reads and writes included
    tokens_cached: int | None = None
    tokens_cache_write: int | None = None
    tokens_out: int | None = None
    cost: float | None = None
    retries: int = 0
    retry_reasons: list[str] | None = None
    rejection: Rejection | None = None
    error: Failure | None = None
    brake: Brake | None = None
    effect: Effect | None = None
    idempotency_key: str | None = None
    scores: dict[str, Score] | None = None
    info: RunInfo | None = None
    instrumentation: Instrumentation = field(default="otel", name="via")  # stored and exported as `via`
    asks: list[ToolCall] | None = None
    replies: list[ToolResult] | None = None
    sources: list[Source] | None = None
    context_window: int | None = None
    finish_reason: FinishReason | None = None
    hosted_calls: list[HostedCall] | None = None
    purpose: Purpose | None = None

    @property
    def is_from_sdk(self) -> bool:
        """Whether a decorator or a wrapped client recorded it. Only such a call can be replayed."""
        return self.instrumentation in ("decorator", "wrap")

    @property
    def is_implicit_step(self) -> bool:
        """Whether the tree made this step to hold one turn, in a run that declares no steps."""
        return self.kind == "step" and self.instrumentation == "derived"

    @property
    def is_message(self) -> bool:
        """Whether it is a message at the end of a transcript, which no model call followed."""
        return self.kind == "other" and self.instrumentation == "transcript"

    @property
    def is_unanswered(self) -> bool:
        """Whether this call is known only from messages, which hold no reply to it."""
        return (
            self.status == "open"
            and self.kind == "tool"
            and self.instrumentation in ("derived", "transcript")
        )


class Span(SpanFields, kw_only=True):
    input: Value | None = None
    output: Value | None = None
    request: Value | None = None  # a model call's parameters other than its messages
    notes: dict[str, Any] | None = None
    hash_key: str | None = None  # hashes made under different keys are not comparable
    # Set by the tree:
    turn: int | None = None
    depth: int = 0
    adjusted: str | None = None  # what was repaired or merged, in a few words


class Symptom(Struct, gc=False):
    """Something that went wrong in a run. Runs with symptoms of the same id are one problem."""

    id: str
    kind: SymptomKind
    name: str  # the error's type, the brake, the kind of rejection, the rule, the check or the cause
    place: str = ""  # the tool, step or function
    span: str | None = None


class Summary(Struct, kw_only=True):
    id: str
    name: str
    agent: str
    trigger: Trigger | None = None
    user: str | None = None
    session: str | None = None
    env: str | None = None
    version: str | None = None
    models: list[str] = []
    prompts: list[str] = []  # `name@version`
    started_at: datetime | None = None
    duration_s: float | None = None
    stop: Stop = "running"
    failed: bool = False
    steps: int = 0
    turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    rejections: int = 0
    retries: int = 0
    irreversible: int = 0
    tokens_in: int | None = None
    tokens_cached: int | None = None
    tokens_out: int | None = None
    cost: float | None = None
    tags: dict[str, str | int | float | bool | None] = {}
    writes: int = 0  # write and irreversible calls that were not rejected
    wrong: bool = False  # someone marked it so
    question: str | None = None  # the start of the run's input; goes when the detail does
    parent: str | None = None
    replay_of: str | None = None
    lost: int = 0
    tools: list[str] = []  # the names of the tools that it called
    scores: dict[str, float] = {}  # the latest value of each
    documents: list[str] = []  # the ids and sources of what it retrieved
    symptoms: list[Symptom] = []
    problems: list[str] = []  # the ids of the symptoms that best explain it: see `trace/symptoms.py`
    finish_reason: FinishReason | None = None  # of its last model call


class Assessment(Struct):
    """A score, a check's result, a strong suspect or an explanation, added to a run from outside it."""

    name: str  # of the score, the check or the suspect's rule
    value: float | None = None  # None for a suspect, and for a check that could not be made
    of: float | None = None
    definition: str | None = None  # a hash of the check, which shows whether it has changed since
    # Of an explanation: who gave it and at what cost, and where a suspect is.
    model: str | None = None
    cost: float | None = None
    run: str | None = None
    turn: int | None = None


class Feedback(Struct, kw_only=True):
    """A person's report on a run, or an assessment of it. Either may arrive before the run does."""

    id: str
    run: str
    verdict: Literal["wrong", "right", "score", "check", "suspect", "explanation"]
    comment: str | None = None  # also why a check failed, or the judge's reason
    quote: str | None = None  # the judge's, from the recording
    at: datetime
    opened_at: datetime | None = None
    triaged_at: datetime | None = None
    triaged_by: str | None = None
    cause: str | None = None
    span: str | None = None
    action: str | None = None
    assessment: Assessment | None = None  # with any verdict but `wrong` and `right`

    @property
    def texts(self) -> dict[str, str]:
        """The fields that a person or a judge has written, by name."""
        return {
            name: text for name in ("comment", "quote", "cause", "action") if (text := getattr(self, name))
        }

    def keyed(self) -> "Feedback":
        """Give an assessment the id under which it replaces the run's earlier one of that kind and name."""
        if not self.assessment:
            return self
        about = f"{self.run} {self.verdict} {'' if self.verdict == 'suspect' else self.assessment.name}"
        return structs.replace(self, id=ASSESSMENT_ID + blake2b(about.encode(), digest_size=12).hexdigest())
