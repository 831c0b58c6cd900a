"""Defines a case, field for field as in its file: a recording plus expectations."""

import re
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from backtrail.errors import BacktrailError
from backtrail.privacy.pseudonyms import SHOWN
from backtrail.trace.records import Stop
from backtrail.trace.times import parse_time
from backtrail.trace.values import encode

CHECKS = ("exact", "contains", "pattern", "subset", "number", "function", "judge")
BLANK = re.compile(rb"<([a-z][a-z0-9_]{0,39}):any>")
DIGEST_KEY = b"a case holds only stand-ins"  # so the hashes of its requests need no secret

Count = Annotated[int, Meta(ge=0)]
Text = Annotated[str, Meta(min_length=1)]
RunId = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]


class CaseSection(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """A misspelt key is an error: ignoring one would drop a check."""


class Check(CaseSection):
    exact: Any = UNSET
    contains: Text | int | float | UnsetType = UNSET
    pattern: Text | UnsetType = UNSET
    subset: dict[str, Any] | list[Any] | UnsetType = UNSET
    number: float | UnsetType = UNSET
    function: Text | UnsetType = UNSET
    judge: Text | UnsetType = UNSET
    tolerance: Annotated[float, Meta(ge=0)] = 0
    path: str | None = None  # the part of the result to check
    negate: bool = field(default=False, name="not")

    def __post_init__(self) -> None:
        if sum(getattr(self, kind) is not UNSET for kind in CHECKS) != 1:
            raise ValueError(f"A check has exactly one of {', '.join(CHECKS)}; start each with its own `- `")
        if self.subset in ({}, []):
            raise ValueError("An empty subset fits anything; give it a field")
        try:
            re.compile(self.pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"The pattern is not a valid regular expression ({error})") from error

    @property
    def kind(self) -> str:
        return next(kind for kind in CHECKS if getattr(self, kind) is not UNSET)

    @property
    def label(self) -> str:
        return " ".join(filter(None, ("not" * self.negate, self.kind, self.path and f"at {self.path}")))


class ExpectedStep(CaseSection):
    name: str
    arguments: dict[str, Any] | None = None  # those named must agree


class Expect(CaseSection):
    result: list[Check] = []
    tools: list[ExpectedStep | str] | None = None
    order: Literal["exact", "any", "within"] = "exact"
    forbidden: list[str] = []
    most_turns: Count | None = None
    stop: Stop | None = None
    least_score: dict[str, float] = {}

    @property
    def is_empty(self) -> bool:
        names_tools = bool(self.tools) or (self.tools is not None and self.order != "within")
        others = self.result or self.forbidden or self.stop or self.least_score
        return not (names_tools or others or self.most_turns is not None)


class Refusal(CaseSection):
    kind: str = "rejected"
    reason: str = ""


class Raised(CaseSection):
    type: str = "Exception"
    message: str = ""


class CaseReply(CaseSection):
    """A recorded call as a case file spells it."""

    name: str
    step: str | None = None
    arguments: dict[str, Any] | None = None  # None matches any
    request: str | None = None  # a digest of what the model was sent
    usage: dict[
        Literal["tokens_in", "tokens_cached", "tokens_cache_write", "tokens_out", "cost"], int | float
    ] = {}
    repeat: bool = False
    cancelled: bool = False
    missing: str | None = None  # why there is no reply
    rejected: Refusal | None = None
    error: Raised | None = None
    reply: Any = UNSET
    types: list[tuple[str, list[str]]] = []  # the classes in a framework tool's reply, and where they are


class Round(CaseSection):
    """Messages for the model, which then calls tools until it answers."""

    messages: list[dict[str, Any]]
    fresh: bool = False  # they replace the conversation so far
    turns: Annotated[int, Meta(gt=0)] | None = None  # it ends after so many, answered or not
    parameters: dict[str, Any] | None = None  # tool definitions and sampling; by default the last round's
    prompt: str | None = None  # NAME/VERSION of the prompt in the messages, for `--prompt`
    has_data: bool = False  # the system message holds data that replacing it would drop
    not_kept: list[str] = []  # what the recorded requests had, and this round lacks


class EarlierRun(CaseSection):
    """A run before the case's own, in the same conversation. Only `eval update` plays it."""

    run: RunId | None = None
    at: str | None = None
    input: Any = UNSET
    tools: list[CaseReply] = []
    model: list[CaseReply] = []
    state: list[CaseReply] = []

    def __post_init__(self) -> None:
        if self.at:
            _check_time(self.at)


class Case(CaseSection):
    backtrail_case: Literal[1]
    agent: str
    run: RunId | None = None
    at: str | None = None
    input: Any = UNSET
    expect: Expect | None = None
    instrumented: bool = False  # `instrument()` recorded the run
    wait_s: float = 0  # for calls that the run leaves to a task or a thread
    conversation: list[Round] = []  # in place of the agent's code
    tools: list[CaseReply] = []
    model: list[CaseReply] = []
    state: list[CaseReply] = []  # what the run read from checkpointers, sessions and MCP servers
    earlier: list[EarlierRun] = []

    def __post_init__(self) -> None:
        if self.at:
            _check_time(self.at)


def _check_time(text: str) -> None:
    try:
        parse_time(text)
    except BacktrailError as error:
        raise ValueError("`at` is not a valid time; write it like 2026-09-21T02:00:00Z") from error


def blank(kind: str) -> str:
    return f"<{kind}:any>"


def as_recorded(value: Any) -> bytes:
    """Encode a case's value for a replay, turning each blank into a pseudonym, which matches any text."""
    return BLANK.sub(rb"<\1:%b>" % (b"0" * SHOWN), encode(value))
