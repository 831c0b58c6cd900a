"""An OpenAI-compatible address that the user named."""

import os
from typing import Any

import msgspec
import urllib3

from backtrail.errors import BacktrailError
from backtrail.trace.values import decode, encode

_RETRIES = urllib3.Retry(
    3, read=0, redirect=False, allowed_methods=None, status_forcelist=(429, 502, 503), backoff_factor=0.2,
    raise_on_status=False,
)  # fmt: skip
_SHOWN_CHARS = 300
_CONNECTIONS = 16


class Endpoint:
    def __init__(self, base_url: str | None, timeout_s: float = 600) -> None:
        base_url = base_url or os.environ.get("OPENAI_BASE_URL")
        if not base_url:
            raise BacktrailError("Say where the model is, such as --base-url http://localhost:11434/v1.")
        self._url = f"{checked_url(base_url).rstrip('/')}/chat/completions"
        headers = {"content-type": "application/json"}
        if key := os.environ.get("OPENAI_API_KEY"):
            headers["authorization"] = f"Bearer {key}"
        timeout = urllib3.Timeout(connect=10, read=timeout_s)
        self._pool = urllib3.PoolManager(headers=headers, timeout=timeout, maxsize=_CONNECTIONS)

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        try:
            response = self._pool.request("POST", self._url, body=encode(body), retries=_RETRIES)
        except urllib3.exceptions.HTTPError as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise BacktrailError(f"{self._url} did not answer ({cause}). Check --base-url.") from error
        try:
            completion = decode(response.data) if response.status == 200 else None
        except msgspec.DecodeError:
            completion = None
        if type(completion) is not dict or not completion.get("choices"):
            said = response.data[:_SHOWN_CHARS].decode(errors="replace")
            raise BacktrailError(
                f"{self._url} gave no completion, but status {response.status}: {said}\n"
                "Check --model, --base-url (it usually ends in /v1) and OPENAI_API_KEY."
            )
        return completion


def checked_url(url: str) -> str:
    if not url.lower().startswith(("http://", "https://")):
        raise BacktrailError(f"{url!r} is no address. --base-url is like http://localhost:11434/v1.")
    return url
