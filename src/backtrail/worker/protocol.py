"""Defines the messages between an agent's process and its worker.

Each process has connections of its own, so one that is killed in the middle of a message damages no other.
On its span connection it sends numbered frames, and reads `WorkerStatus` messages. A request has a
connection to itself until its `Reply`, so it never waits behind a frame.
"""

import _socket
import os
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from struct import Struct as BinaryFormat
from typing import Any

import msgspec
from msgspec import Raw, Struct

from backtrail.native import sleep
from backtrail.settings import Settings
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Feedback, RunInfo
from backtrail.trace.values import printable
from backtrail.worker.chats import ChatTable, ChatUpdate
from backtrail.workspace import STALL_SECONDS

HEADER = BinaryFormat("<IQ")  # the size of the body, and the frame's number; 0 for any other message
HURRY = HEADER.pack(0, 0)  # asks the worker to store what it has without waiting for more
NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)  # which would end an agent that restored its default action
SILENCE_SECONDS = 10  # a worker that is waited for sends a message twice a second
_HUNG_SECONDS = 60
_READ_BYTES = 2**20
_GATHER_S = 0.001


class Setup(Struct):
    settings: Settings
    retention: bool  # false where `[retention]` is wrong, since the defaults might delete too early


class Frame(Struct, array_like=True):
    """Holds the spans and other records that an agent's process sends at one time."""

    spans: list[Any]  # `RawSpan` when sent, and `Raw` when received, so that each is decoded by itself
    sensitive: dict[str, list[str]] = {}  # by run, in place of a copy on each span
    chats: list[ChatUpdate] = []  # in place of the inputs of model calls that continue a chat
    confidential_tools: list[str] = []
    feedback: list[Feedback] = []
    losses: dict[str, int] = {}


class _UndecodedFrame(Frame):
    spans: list[Raw]


class _ReceivedSpan(RawSpan, kw_only=True):
    info: Any = None  # its tags may be nested until they are masked


class WorkerStatus(Struct, array_like=True):
    stored: int  # acknowledges this frame and all before it
    failing: bool  # the store is unavailable
    warnings: list[str] = []


class Intent(Struct, tag=True):
    """Asks for the audit intent of a write tool to be stored."""

    span: str
    frames: list[bytes]  # the span itself, and those of its run or session that may not be stored yet


class PriceCalls(Struct, tag=True):
    """Asks for the total cost of the model calls in a frame."""

    frame: bytes


class Deliver(Struct, tag=True):
    """Asks whether all that the worker has written has reached the store or the server."""

    timeout: float
    stall: float | None


WorkerRequest = Intent | PriceCalls | Deliver


class Reply(Struct, array_like=True):
    """Answers a request. Until then the worker sends empty messages, to show that it is alive."""

    value: float = 0
    error: str | None = None


def _builtin(value: Any) -> Any:
    """Convert a subclass, such as freezegun's `datetime`, a path, or any other odd value."""
    if isinstance(value, str):
        return str.__str__(value)
    for base in (int, float, bytes):
        if isinstance(value, base):
            return base(value)  # type: ignore[arg-type]
    if isinstance(value, os.PathLike):
        return os.fsencode(value)
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


encode = msgspec.msgpack.Encoder(enc_hook=_builtin).encode
decode_status = msgspec.msgpack.Decoder(WorkerStatus).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode


def has_stalled(seconds: float, failing: bool) -> bool:
    """Tell whether to stop waiting for a worker that has stored nothing for this long."""
    return seconds > (STALL_SECONDS if failing else _HUNG_SECONDS)


def is_related(run: str, info: RunInfo | None, other_run: str, other_session: str | None) -> bool:
    """Tell whether a span's run is the other run, or belongs to the other session."""
    return run == other_run or bool(other_session and info and info.session == other_session)


def total_cost(calls: list[RawSpan], price: Callable[[RawSpan], None]) -> float:
    """Return what model calls count towards a limit. A service tier with no price counts as the usual one."""
    for call in calls:
        price(call)
        if call.cost is None and call.billing:
            call.billing = msgspec.structs.replace(call.billing, options={})
            price(call)
    return sum(call.cost or 0 for call in calls)


def message(body: bytes, number: int = 0) -> bytes:
    return HEADER.pack(len(body), number) + body


def receive(channel: _socket.socket) -> tuple[bytes, int]:
    """Read one message, and return its body and number. Raises `OSError` if the connection has ended."""
    size, number = HEADER.unpack(_receive_exactly(channel, HEADER.size))
    return _receive_exactly(channel, size), number


def receive_all(channel: _socket.socket) -> Iterator[tuple[bytes, int]]:
    """Yield each message as `receive` would, but take many with one read, since each waits for the GIL."""
    while data := channel.recv(_READ_BYTES):
        start = 0
        while start < len(data):
            header = data[start : start + HEADER.size]
            size, number = HEADER.unpack(header + _receive_exactly(channel, HEADER.size - len(header)))
            start += HEADER.size + size
            body = data[start - size : start]
            yield body + _receive_exactly(channel, size - len(body)), number
        if number and len(data) < _READ_BYTES // 16:
            sleep(_GATHER_S)  # waking a reader costs the sender more than the sending itself


def _receive_exactly(channel: _socket.socket, size: int) -> bytes:
    parts = []
    while size:
        if not (part := channel.recv(size, _socket.MSG_WAITALL if channel.gettimeout() is None else 0)):
            raise ConnectionResetError("the connection was closed")
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def encode_frame(frame: Frame) -> bytes:
    """Encode a frame. Its spans are left as they are, since the agent may still hold them."""
    spans = frame.spans
    for index, span in enumerate(spans):
        if span.sensitive:
            frame.sensitive[span.run] = span.sensitive
            spans[index] = msgspec.structs.replace(span, sensitive=None)
    try:
        return encode(frame)
    except (UnicodeError, OverflowError):
        plain = msgspec.to_builtins(frame, builtin_types=(bytes, datetime), enc_hook=_builtin)
        return encode(_encodable(plain))


def _encodable(value: Any) -> Any:
    """Spell out what MessagePack cannot hold: lone surrogates, and integers of over 64 bits."""
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    if isinstance(value, int) and value.bit_length() > 63:
        return str(value)
    return printable(value) if isinstance(value, str) else value


def decode_frame(body: bytes, chats: ChatTable | None = None) -> Frame:
    """Decode a frame. A span that is not valid is counted among its losses.

    `chats` is updated, so a connection's frames must come in order, and once each. Without it, a model call
    that continues a chat has only its new messages.
    """
    frame = msgspec.msgpack.decode(body, type=_UndecodedFrame)
    histories = {
        update.span: update.added if chats is None else chats.apply(update).copy() for update in frame.chats
    }
    spans = list(_decode_spans(frame, histories))
    if invalid := len(frame.spans) - len(spans):
        frame.losses["spans_unrecordable"] = frame.losses.get("spans_unrecordable", 0) + invalid
    return Frame(spans, {}, [], [], frame.feedback, frame.losses)


def count_losses(body: bytes, reason: str) -> Counter[str]:
    """Count what is lost with a frame: its ended spans, and the losses that it reports."""
    frame = decode_frame(body)
    return Counter(frame.losses) + Counter({reason: sum(span.status != "open" for span in frame.spans)})


def _decode_spans(frame: _UndecodedFrame, histories: dict[int | None, list[bytes]]) -> Iterator[RawSpan]:
    last_fields, last_info = None, None
    for index, data in enumerate(frame.spans):
        try:
            span: Any = msgspec.msgpack.decode(data, type=_ReceivedSpan, strict=False)
        except msgspec.ValidationError:
            continue
        if index in histories:
            span.input = histories[index]
        if span.info != last_fields:
            last_fields, last_info = span.info, span.info and RunInfo(**span.info)
        span.info, span.sensitive = last_info, frame.sensitive.get(span.run)
        span.confidential_tools = frame.confidential_tools
        yield span
