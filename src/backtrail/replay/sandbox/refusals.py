"""The errors of the sandbox, and the words in which it reports what it refused."""

from pathlib import Path

from msgspec import Struct

from backtrail.errors import BacktrailError

_DEVICES = ("/dev/null", "/dev/stdout", "/dev/stderr", "/dev/tty", "/dev/fd/")


class SandboxUnavailable(BacktrailError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The agent's code was not run, because it cannot be sandboxed here: {reason}. Use Linux 5.13 or "
            "later with Landlock enabled, or macOS. Or replay without the code: "
            "backtrail replay RUN --no-code --model NAME --base-url URL."
        )


class SideEffectRefused(PermissionError):
    """An `OSError`, so that code which can do without a cache or a metric continues as it would offline."""


class Folders(Struct, frozen=True):
    """Resolved paths."""

    scratch: str  # the only folder that the agent may write to; it is deleted afterwards
    store: str  # Backtrail's own, about which a refusal would tell the user nothing

    def in_scratch(self, path: str) -> bool:
        return Path(path).resolve().is_relative_to(self.scratch)

    def describe_change(self, path: str) -> str | None:
        """Describe an attempt to change a file, or return None if it is not worth reporting."""
        file = Path(path).resolve()
        if path.startswith(_DEVICES) or file.is_relative_to(self.scratch) or file.is_relative_to(self.store):
            return None
        return f"a change to the file {file.name}"


def describe_connection(host: str, port: object) -> str:
    return f"a connection to {host}:{port}"
