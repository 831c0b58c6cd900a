"""Defines the unmasked span. It exists only in memory: no store accepts this type."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from backtrail.trace.records import SpanFields, Value
from backtrail.trace.values import snapshot

Snapshot = bytes
"""A value as UTF-8 JSON, keys in their own order: see `trace/values.py`."""

UNLISTED_PROVIDER = "unlisted"
"""As a span's `provider`, says that only `[prices]` may price it."""


class Billing(Struct, omit_defaults=True):
    """What a model call's price depends on, besides its model and the span's four token counts."""

    units: dict[str, int] = {}  # further usage, under the names of genai-prices: `input_audio_tokens`
    options: dict[str, str] = {}  # what selects other rates: `{"service_tier": "flex"}`
    usage: dict[str, Any] | None = None  # the provider's usage object, if it holds further counts
    estimate: float | None = None  # the library's price, if the source asked it with details that we lack


class RawSpan(SpanFields, kw_only=True, omit_defaults=True):
    """Holds a span before it is masked.

    A model call's `input` is its message list in any provider's format, whole or as one snapshot for each
    message, and its `output` is the reply in any format. A tool's `input` is an object of its arguments.

    A `Value` stands for one that was cut elsewhere; its preview is masked again, as are any `asks`,
    `replies` and `sources` given. Left unset, those three are worked out from the values.
    """

    input: Snapshot | list[Snapshot] | Value | None = None
    output: Snapshot | Value | None = None
    request: Snapshot | Value | None = None
    notes: Snapshot | None = None  # an object
    hash_key: str | None = None  # of the values that were cut elsewhere
    stand_ins: tuple[str, ...] = ()  # which of `input`, `output` and `request` hold a placeholder
    cut: dict[str, int] | None = None  # which of them were too large for a snapshot, and their least sizes
    mask: tuple[str, ...] = ()  # further keys to mask
    confidential: bool = False
    within_confidential: bool = False  # confidential as part of such a call, whose reply is all that gets out
    confidential_tools: Sequence[str] = ()  # of its process, whose calls its messages may hold
    causes: list[str] | None = None  # the messages behind a confidential call's error, to be masked too
    sensitive: list[str] | None = None  # values to mask throughout the run
    credentials: tuple[str, ...] = ()  # values to keep out of the vault too
    unstored: tuple[Snapshot, ...] = ()  # values that are not kept, but whose keys may label private ones
    thread_of: str | None = None  # the run that left work to this one, and shares known values with it
    other_sessions: tuple[str, ...] = ()  # further conversations that share known values with its run
    other_users: tuple[str, ...] = ()  # further users that its run has served
    outside: bool = False  # it began outside any run or after its run's end, and may hold any run's data
    audited: bool = False  # the audit log needs no entry after the fact
    provider: str | None = None  # who served a model call, such as "groq"
    provider_url: str | None = None  # the address of its API, which is better evidence
    billing: Billing | None = None

    def error_messages(self) -> list[Snapshot]:
        """Return each text that says why the call, or an attempt at it, failed."""
        own = self.error and self.error.message, self.rejection and self.rejection.reason
        return [
            snapshot(text)[0] for text in (*own, *(self.causes or ()), *(self.retry_reasons or ())) if text
        ]
