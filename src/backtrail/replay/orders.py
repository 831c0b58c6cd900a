"""What passes between the runner and a worker, through pipes and never a file."""

import sys
from collections.abc import Iterator
from typing import IO

import msgspec
from msgspec import Struct

from backtrail.replay.prompts import Choice
from backtrail.replay.recording import Experiment, Outcome, Recording

CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive it
_LENGTH_BYTES = 8


class Order(Struct, kw_only=True):
    app: str
    project: str
    experiment: Experiment
    prompts: list[Choice]
    recordings: list[Recording]
    concurrency: int


class Report(Struct):
    """With neither an outcome nor an error, the agent's process died."""

    place: int
    outcome: Outcome | None = None
    error: str | None = None


def framed(report: Report) -> bytes:
    data = msgspec.msgpack.encode(report)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def read_reports(pipe: IO[bytes]) -> Iterator[Report]:
    while length := int.from_bytes(pipe.read(_LENGTH_BYTES)):
        if len(data := pipe.read(length)) == length:
            yield msgspec.msgpack.decode(data, type=Report)
