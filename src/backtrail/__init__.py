"""Backtrail records an AI agent's run as a tree of decisions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from backtrail.errors import BacktrailError

if TYPE_CHECKING:
    from backtrail.api.connection import connect
    from backtrail.integrations.clients import wrap
    from backtrail.integrations.instrument import instrument
    from backtrail.sdk.annotations import note, reject, retry, run_id, sensitive, stop, usage
    from backtrail.sdk.calls import model, tool
    from backtrail.sdk.exceptions import Braked, Rejected
    from backtrail.sdk.feedback import feedback, feedback_url, score
    from backtrail.sdk.limits import Limits
    from backtrail.sdk.prompts import prompt
    from backtrail.sdk.propagation import RunFilter, headers, idempotency_key
    from backtrail.sdk.runtime import configure, flush
    from backtrail.sdk.scopes import Run, current, run, step

# Each is loaded when first named: an agent uses few of them, and a command none.
_MODULES = {
    "api.connection": ("connect",),
    "sdk.calls": ("model", "tool"),
    "integrations.clients": ("wrap",),
    "sdk.feedback": ("feedback", "feedback_url", "score"),
    "integrations.instrument": ("instrument",),
    "sdk.limits": ("Limits",),
    "sdk.prompts": ("prompt",),
    "sdk.propagation": ("RunFilter", "headers", "idempotency_key"),
    "sdk.exceptions": ("Braked", "Rejected"),
    "sdk.annotations": ("note", "reject", "retry", "run_id", "sensitive", "stop", "usage"),
    "sdk.runtime": ("configure", "flush"),
    "sdk.scopes": ("Run", "current", "run", "step"),
}

__all__ = [
    "BacktrailError", "Braked", "Limits", "Rejected", "Run", "RunFilter", "configure", "connect", "current",
    "feedback", "feedback_url", "flush", "headers", "idempotency_key", "instrument", "model", "note",
    "prompt", "reject", "retry", "run", "run_id", "score", "sensitive", "step", "stop", "tool", "usage",
    "wrap",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = found = getattr(import_module(f"backtrail.{module}"), name)
                return found
        raise AttributeError(f"module 'backtrail' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
