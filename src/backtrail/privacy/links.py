"""Signs feedback links. A link names one run, and allows only a report about that run."""

import hmac
from collections.abc import Iterable

PATH = "/report"


def feedback_link(base: str, secret: bytes, run: str) -> str:
    return f"{base}{PATH}/{run}/{_signature(secret, run)}"


def is_signed(run: str, signature: str, secrets: Iterable[bytes]) -> bool:
    given = signature.encode(errors="replace")
    return any(hmac.compare_digest(given, _signature(secret, run).encode()) for secret in secrets)


def _signature(secret: bytes, run: str) -> str:
    return hmac.digest(secret, f"feedback link {run}".encode(errors="replace"), "sha256")[:16].hex()
