"""Defines the conversation that every transcript reader returns, and reads the fields that they share."""

import re
from datetime import datetime
from typing import Any

from msgspec import Struct

from backtrail.errors import BacktrailError
from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.json_size import MAX_DECODED, TOO_LARGE, decoded_size
from backtrail.ingest.payloads import Scalar, to_json
from backtrail.llm.usage import amount, find_usage, read_usage
from backtrail.trace.records import Stop
from backtrail.trace.times import from_us, parse_time
from backtrail.trace.values import as_dict

MAX_MESSAGES = 50_000
FREE_TURN = {"tokens_in": 0, "tokens_out": 0, "cost": 0.0}
"""The fields of a turn that the program wrote itself, without calling a model."""

_MODEL_FIELDS = ("model", "model_name", "modelVersion", "model_version", "modelId")


class LoggedMessage(Struct):
    """One message, with what the file says about it outside the message itself."""

    message: Any
    time: datetime | None = None
    fields: dict[str, Any] = {}  # of its turn's span, such as the model and the tokens
    continues_turn: bool | None = None  # None leaves it to the message's own format


class Conversation(Struct, kw_only=True):
    identity: Any  # what the run's id is made from
    entries: list[LoggedMessage] = []
    request: dict[str, Any] = {}
    tags: dict[str, Scalar] = {}
    other_fields: dict[str, Any] = {}  # of its record, which are too large or nested to be tags
    agent: str | None = None
    user: str | None = None
    session: str | None = None
    model: str | None = None
    question: str | None = None  # if it is not the first thing that the user's role says
    started_at: datetime | None = None
    stop: Stop = "answered"
    error: str | None = None
    usage: dict[str, Any] = {}  # the run's totals, as fields of a span
    size: int = 0  # in memory, of what was read line by line

    @property
    def is_too_large(self) -> bool:
        return self.size > MAX_DECODED

    @property
    def refusal(self) -> str | None:
        """Why the conversation cannot be imported, if it cannot."""
        if self.is_too_large:
            return TOO_LARGE
        if len(self.entries) > MAX_MESSAGES:
            return f"it has over {MAX_MESSAGES:,} messages. Split it into shorter conversations"
        return None if self.entries else "it has no messages"

    def add(self, entry: LoggedMessage) -> None:
        """Add a message that was read from a line of its own. Past the size limit, nothing more is kept."""
        if self.has_room_for(entry.message):
            self.entries.append(entry)

    def has_room_for(self, value: Any) -> bool:
        """Count the value towards the size limit, and return whether it fits."""
        self.size += decoded_size(to_json(value))
        return not self.is_too_large


def model_fields(reply: Any) -> dict[str, Any]:
    """Return the model, provider, tokens and cost that a response or a message states, as a span's fields."""
    found = find_usage(reply)
    message = found[0] if found else as_dict(reply)
    body = as_dict(message.get("kwargs") or message.get("data")) or message  # LangChain's envelopes
    stated = as_dict(body.get("response_metadata")) | body
    fields = read_usage(reply) if found or "role" in message else {}
    if (cost := amount(stated.get("cost"))) is not None and (fields or not cost):
        fields = {"cost": cost} | (fields or FREE_TURN)
    model = next(filter(None, (text(stated.get(name)) for name in _MODEL_FIELDS)), None)
    provider = text(stated.get("provider_name") or stated.get("model_provider"))
    return fields | present(model=model, provider=provider)


def time_in(value: Any) -> datetime | None:
    """Read an ISO 8601 time, or a time since 1970 in seconds, milliseconds, microseconds or nanoseconds."""
    if type(value) is str and re.fullmatch(r"\d{9,19}(\.\d+)?", value):
        value = float(value)
    if type(value) in (int, float) and 10**8 < value < 10**19:
        while value >= 10**11:
            value /= 1000
        return from_us(round(value * 10**6))
    try:
        return parse_time(value) if type(value) is str and value.strip()[:4].isdigit() else None
    except BacktrailError:
        return None
