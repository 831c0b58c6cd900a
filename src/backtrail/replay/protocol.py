"""What passes between the runner and a worker, through pipes and never a file."""

import sys
from collections.abc import Iterator
from typing import IO

import msgspec
from msgspec import Struct

from backtrail.replay.prompts import PromptChoice
from backtrail.replay.recording import Experiment, Outcome, Recording

CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive it
_LENGTH_BYTES = 8


class WorkerRequest(Struct, kw_only=True):
    app: str
    project: str
    experiment: Experiment
    prompts: list[PromptChoice]
    recordings: list[Recording]
    concurrency: int


class WorkerReport(Struct):
    """With neither an outcome nor an error, the agent's process died."""

    place: int
    outcome: Outcome | None = None
    error: str | None = None


def framed(report: WorkerReport) -> bytes:
    data = msgspec.msgpack.encode(report)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def read_reports(pipe: IO[bytes]) -> Iterator[WorkerReport]:
    while length := int.from_bytes(pipe.read(_LENGTH_BYTES)):
        if len(data := pipe.read(length)) == length:
            yield msgspec.msgpack.decode(data, type=WorkerReport)
