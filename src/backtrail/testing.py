"""Captures the runs that a test makes, so that it can assert on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from backtrail.api.connection import Connection
from backtrail.api.runs import RunView
from backtrail.errors import BacktrailError
from backtrail.sdk import runtime
from backtrail.settings import load_recording_settings
from backtrail.trace.values import as_dict, decode, snapshot
from backtrail.workspace import Workspace

__all__ = ["CapturedCall", "CapturedRuns", "capture"]


class CapturedCall(NamedTuple):
    """One call of a tool, with its whole values, unmasked."""

    name: str
    arguments: Any
    result: Any
    status: str


class CapturedRuns:
    """Gives the runs of a `capture` block, inside the block or after it."""

    def __init__(self, connection: Connection) -> None:
        self._connection: Connection | None = connection
        self._runs: list[RunView] = []
        self._calls: list[CapturedCall] = []

    @property
    def runs(self) -> list[RunView]:
        """Each run as `backtrail show` gives it, masked, oldest first."""
        self._read()
        return self._runs

    @property
    def last(self) -> RunView:
        if not (runs := self.runs):
            raise AssertionError("No run was recorded.")
        return runs[-1]

    def tool_calls(self, name: str | None = None) -> list[CapturedCall]:
        """Return the calls of one tool or of all, in order."""
        self._read()
        return [call for call in self._calls if name in (None, call.name)]

    def assert_called(self, name: str, /, **arguments: Any) -> None:
        """Fail unless the tool was called with these arguments. It may have had others too."""
        __tracebackhide__ = True
        if not self._matching(name, arguments):
            calls = ", ".join(f"{call.name}({call.arguments})" for call in self._calls) or "none"
            wanted = f" with {arguments}" if arguments else ""
            raise AssertionError(f"{name} was not called{wanted}. The calls were: {calls}.")

    def assert_not_called(self, name: str, /, **arguments: Any) -> None:
        """Fail if the tool was called with these arguments, or at all where none are given."""
        __tracebackhide__ = True
        if calls := self._matching(name, arguments):
            raise AssertionError(f"{name} was called with {calls[0].arguments}.")

    def _matching(self, name: str, arguments: dict[str, Any]) -> list[CapturedCall]:
        wanted = decode(snapshot(arguments)[0]).items()
        return [call for call in self.tool_calls(name) if wanted <= as_dict(call.arguments).items()]

    def _read(self) -> None:
        if (connection := self._connection) is None:
            return
        if not runtime.flush():
            raise BacktrailError("The test's runs could not be stored. The `backtrail` logger says why.")
        self._runs = [connection.show(run.id) for run in reversed(connection.runs(limit=0))]
        self._calls = [call for view in self._runs for call in _tool_calls(connection, view)]

    def _close(self) -> None:
        try:
            self._read()
        finally:
            self._connection = None


def _tool_calls(connection: Connection, view: RunView) -> Iterator[CapturedCall]:
    if tools := [span for span in view.spans if span.kind == "tool"]:
        whole = {values.span: values for values in connection.reveal(view.run.id)}
        for span in tools:
            values = whole.get(span.id)
            yield CapturedCall(span.name, values and values.input, values and values.output, span.status)


@contextmanager
def capture() -> Iterator[CapturedRuns]:
    """Record this process's runs to a temporary store, which is removed when the block ends.

    The project's other settings, such as `[privacy]`, still apply.
    """
    with TemporaryDirectory(prefix="backtrail-tests-") as folder:
        private = {"dir": folder, "keys": f"{folder}/keys", "store": "", "url": "", "token": ""}
        previous = runtime.use_overrides({})
        overrides = previous | private | {"disabled": False}
        runtime.use_overrides(overrides)
        try:
            with Connection(Workspace(load_recording_settings(overrides)[0])) as connection:
                captured = CapturedRuns(connection)
                try:
                    yield captured
                finally:
                    captured._close()
        finally:
            runtime.use_overrides(previous)
