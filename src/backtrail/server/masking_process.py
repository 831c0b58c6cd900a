"""Decodes, masks and stores OTLP requests, either in the server or in a child process of it.

The server and a child exchange pickles over the child's standard input and output. Nothing else can write
to those pipes.
"""

import gc
import io
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from backtrail import malloc
from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.ingest.batches import write_in_batches
from backtrail.ingest.otlp.requests import Received
from backtrail.log import log_crash
from backtrail.privacy.keys import Keys
from backtrail.server.decompression import LARGE_BODY
from backtrail.trace.raw import RawSpan
from backtrail.workspace import Workspace

P = ParamSpec("P")
T = TypeVar("T")
Reader = Callable[[bytes], Received]

_CLOSE_SECONDS = 5


class ReceivedRun(NamedTuple):
    id: str
    session: str | None
    ended: bool


class RequestWriter:
    """Stores one request at a time. It holds the spans while the server decides where each run belongs."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._runs: dict[str, list[RawSpan]] = {}

    def read(self, reader: Reader, body: io.BytesIO) -> tuple[list[ReceivedRun], Received]:
        """Decode a request and keep its spans. Return its runs, and what could not be read."""
        if body.seek(0, io.SEEK_END) > LARGE_BODY:
            self._workspace.pipeline.make_room()
        with body:  # closing it frees the memory that masking needs
            received = reader(body.getvalue())
        self._runs = defaultdict(list)
        for span in received.spans:
            self._runs[span.run].append(span)
        runs = [
            ReceivedRun(
                run,
                session=next((span.info.session for span in spans if span.info and span.info.session), None),
                ended=any(span.parent is None for span in spans),
            )
            for run, spans in self._runs.items()
        ]
        return runs, Received(rejected=received.rejected, why=received.why)

    def hand_over(self, runs: Collection[str]) -> list[RawSpan]:
        """Remove and return the kept spans of these runs."""
        return [span for run in runs for span in self._runs.pop(run)]

    def write_rest(self) -> None:
        self.write(self.hand_over(list(self._runs)))

    def write(self, spans: list[RawSpan]) -> None:
        workspace = self._workspace
        ended = {span.run for span in spans if span.parent is None}
        write_in_batches(workspace.pipeline, spans)
        # An exporter takes the answer as its flush. Erasing on ClickHouse is too slow for every request.
        workspace.remasker.finish_runs(ended, erase=not workspace.settings.store)

    def tidy(self) -> bool:
        return self._workspace.store.tidy()

    def warm_up(self) -> None:
        self._workspace.pipeline.learn([])

    def close(self) -> None:
        self._workspace.close()


class ChildWriter:
    """Runs a `RequestWriter` in a child process, which ends as soon as the server does."""

    def __init__(self, workspace: Workspace) -> None:
        # The key folder may have a newer hash secret, but all processes must give the same pseudonyms.
        self._setup = workspace.settings, workspace.keys.for_writer()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl+C is for the server, which first finishes its requests
        )
        weakref.finalize(self, _discard, self.process.stdin)

    def wait_until_ready(self) -> None:
        try:
            self._exchange(self._setup)
        except Exception:
            self.process.kill()
            self.process.communicate()
            raise

    def call(self, method: Callable[Concatenate[RequestWriter, P], T], *args: P.args, **_: P.kwargs) -> T:
        return cast(T, self._exchange((method.__name__, args)))

    def close(self) -> None:
        """Let the child finish its masking of stored text, and end it."""
        (deadline := threading.Timer(_CLOSE_SECONDS, self.process.kill)).start()
        with suppress(BacktrailError):
            self.call(RequestWriter.close)
        self.process.communicate()
        deadline.cancel()

    def _exchange(self, message: object) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            _send(message, self.process.stdin)
            reply = pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError, MemoryError):
            self.process.kill()  # if it is still running, its pipes hold half a message
            raise StoreUnavailable("A masking process ended before it had stored a request.") from None
        if isinstance(reply, Exception):
            raise reply
        return reply


def tune_for_uploads() -> None:
    """A request makes thousands of objects and hardly a cycle, so looking for cycles can be rare."""
    gc.freeze()
    gc.set_threshold(50_000)


def _discard(pipe: IO[bytes] | None) -> None:
    """Close a pipe that may hold half a message for a dead child, which Python would otherwise report."""
    with suppress(OSError):
        if pipe:
            pipe.close()


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _receive_messages(messages: SimpleQueue[Any]) -> None:
    """Read on a thread of its own, so that even a busy child ends at once when the server is killed."""
    try:
        while True:
            messages.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _reply_to(writer: RequestWriter, method: str, args: tuple[Any, ...]) -> object:
    try:
        return getattr(writer, method)(*args)
    except (BacktrailError, MemoryError) as error:
        return error.with_traceback(None)
    except Exception as error:
        log_crash(error)
        return RuntimeError("A masking process failed.")


def main() -> None:
    # A service manager signals all of a service's processes, and the server has requests to finish.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    malloc.share_between_threads()
    malloc.release_large_blocks()
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    messages: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive_messages, args=(messages,), daemon=True).start()
    settings, keys = messages.get()
    workspace = Workspace(settings)
    workspace.keys = Keys.of_writer(keys, settings.keys)
    workspace.remasker.keep_to_own_tasks()
    writer = RequestWriter(workspace)
    reply = _reply_to(writer, "warm_up", ())
    tune_for_uploads()
    with suppress(BrokenPipeError):
        while True:
            _send(reply, replies)
            reply = _reply_to(writer, *messages.get())
