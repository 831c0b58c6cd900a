"""Backtrail records an AI agent's run as a tree of decisions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from backtrail.errors import BacktrailError
from backtrail.sdk import pools as _pools  # noqa: F401
from backtrail.sdk.calls import model, tool
from backtrail.sdk.limits import Limits
from backtrail.sdk.prompts import prompt
from backtrail.sdk.refusals import Braked, Rejected
from backtrail.sdk.remarks import note, reject, retry, run_id, score, sensitive, stop, usage
from backtrail.sdk.scopes import Run, run, step
from backtrail.sdk.scopes import current_run as current
from backtrail.sdk.writer import configure, flush

if TYPE_CHECKING:
    from backtrail.questions.connection import connect
    from backtrail.sdk.clients import wrap
    from backtrail.sdk.feedback import feedback, feedback_url
    from backtrail.sdk.instrument import instrument
    from backtrail.sdk.propagation import RunFilter, headers, idempotency_key

# Loaded when first named, since most agents use few of these.
_LATE = {
    "connect": "questions.connection",
    "wrap": "sdk.clients",
    "feedback": "sdk.feedback",
    "feedback_url": "sdk.feedback",
    "instrument": "sdk.instrument",
    "RunFilter": "sdk.propagation",
    "headers": "sdk.propagation",
    "idempotency_key": "sdk.propagation",
}

__all__ = [
    "BacktrailError", "Braked", "Limits", "Rejected", "Run", "RunFilter", "configure", "connect", "current",
    "feedback", "feedback_url", "flush", "headers", "idempotency_key", "instrument", "model", "note",
    "prompt", "reject", "retry", "run", "run_id", "score", "sensitive", "step", "stop", "tool", "usage",
    "wrap",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LATE:
            raise AttributeError(f"module 'backtrail' has no attribute {name!r}")
        globals()[name] = found = getattr(import_module(f"backtrail.{_LATE[name]}"), name)
        return found
