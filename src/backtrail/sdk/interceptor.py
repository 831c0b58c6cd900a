"""The one place where calls pass from the SDK to the agent's tools and models, which a replay takes over."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from backtrail.sdk.span import ActiveSpan
    from backtrail.trace.raw import RawSpan


class CallInterceptor(Protocol):
    def body(self, frame: "ActiveSpan", function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in place of a tool or model. Of the same sort: plain, async or generator."""

    def prompt(self, name: str, version: str) -> tuple[str, str | None]:
        """The version to use, and its text unless that is to be found as usual."""

    def run_id(self, frame: "ActiveSpan") -> str:
        """What the agent is told that its run's id is."""

    def idempotency_key(self) -> str | None:
        """The next recorded key among those that were made outside any tool."""

    def record(self, span: "RawSpan") -> None:
        """Takes each ended span in place of the writer."""


active: CallInterceptor | None = None
"""Set for the whole process, so that no thread escapes it. It also overrides `BACKTRAIL_DISABLED`."""
