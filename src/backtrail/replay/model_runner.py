"""Asks a live model at an OpenAI-compatible address. Replays without code, evals and the judge share it."""

import os
import re
import time
from contextlib import suppress
from typing import Any

import msgspec
import urllib3

from backtrail.errors import BacktrailError
from backtrail.llm.requests import SAMPLING, Object, refused_by, with_valid_tools, without
from backtrail.llm.usage import set_usage
from backtrail.processing.pricing import Pricing
from backtrail.replay.histories import MessagePool
from backtrail.sdk.span import new_run_id
from backtrail.settings import Settings
from backtrail.trace.raw import RawSpan
from backtrail.trace.times import now
from backtrail.trace.values import as_dict, decode, encode

_SHOWN_CHARS = 300
_CONNECTIONS = 16
_LONGEST_WAIT_S = 120
_OPTIONAL = (*SAMPLING, "max_tokens", "stop", "seed", "reasoning_effort", "verbosity", "response_format")


class _Retry(urllib3.Retry):
    def get_retry_after(self, response: urllib3.BaseHTTPResponse) -> float | None:
        """Model APIs state the wait in milliseconds, or in fractions of a second, which urllib3 refuses."""
        for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                if (seconds := float(response.headers[header]) * unit) > 0:
                    return min(seconds, _LONGEST_WAIT_S)
        return None


# The waits add up to over a minute, which is the window of most rate limits.
_RETRIES = _Retry(
    7, connect=2, read=0, redirect=False, allowed_methods=None, raise_on_status=False,
    status_forcelist=(408, 409, 429, 500, 502, 503, 504, 529), backoff_factor=0.5, backoff_jitter=0.25,
)  # fmt: skip


class ModelRunner:
    """Several threads may use one runner."""

    def __init__(self, base_url: str | None, settings: Settings, timeout_s: float = 600) -> None:
        base_url = base_url or os.environ.get("OPENAI_BASE_URL")
        if not base_url:
            raise BacktrailError("Say where the model is, such as --base-url http://localhost:11434/v1.")
        self._url = f"{checked_url(base_url).rstrip('/')}/chat/completions"
        headers = {"content-type": "application/json"}
        if key := os.environ.get("OPENAI_API_KEY"):
            headers["authorization"] = f"Bearer {key}"
        timeout = urllib3.Timeout(connect=10, read=timeout_s)
        self._pool = urllib3.PoolManager(headers=headers, timeout=timeout, maxsize=_CONNECTIONS)
        self._pricing = Pricing(settings)
        self._messages = MessagePool()
        self._refused: dict[str, list[str]] = {}  # parameters, by model

    def ask(self, model: str, body: Object, parent: RawSpan | None = None) -> tuple[RawSpan, list[str]]:
        """Return the priced call, and the parameters that were left out because the model refuses them."""
        body = with_valid_tools(body) | {"model": model}
        span = RawSpan(
            run=parent.run if parent else "",
            id=new_run_id()[:16],
            parent=parent.id if parent else None,
            kind="model",
            name=model,
            instrumentation="transcript",
            requested_model=model,
            started_at=now(),
        )
        started = time.perf_counter()
        sent, completion = self._complete(model, body)
        span.duration_s = round(time.perf_counter() - started, 6)
        left_out = [name for name in body if name not in sent]
        span.input = self._messages.share(map(encode, sent.pop("messages")))
        span.request, span.output = encode(sent), encode(completion)
        span.model = answered if isinstance(answered := completion.get("model"), str) and answered else model
        set_usage(span, completion)
        self._pricing.price(span)
        return span, left_out

    def _complete(self, model: str, body: Object) -> tuple[Object, Object]:
        while True:
            body = without(body, [*refused_by(model, body), *self._refused.get(model, ())])
            status, data = self._post(body)
            answer: Any = None
            with suppress(msgspec.DecodeError):
                answer = decode(data)
            if status == 200 and as_dict(answer).get("choices"):
                return body, answer
            said = data[:_SHOWN_CHARS].decode(errors="replace")
            named = [name for name in _OPTIONAL if name in body and re.search(rf"\b{name}\b", said)]
            if status != 400 or not named:
                raise BacktrailError(
                    f"{self._url} returned status {status} and no completion: {said}\n"
                    "Check --model, --base-url (it usually ends in /v1) and OPENAI_API_KEY."
                )
            self._refused.setdefault(model, []).append(named[0])

    def _post(self, body: Object) -> tuple[int, bytes]:
        try:
            response = self._pool.request("POST", self._url, body=encode(body), retries=_RETRIES)
        except urllib3.exceptions.HTTPError as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise BacktrailError(f"{self._url} did not answer ({cause}). Check --base-url.") from error
        return response.status, response.data


def checked_url(url: str) -> str:
    if not url.lower().startswith(("http://", "https://")):
        raise BacktrailError(f"{url!r} is not a valid address. Write it like http://localhost:11434/v1.")
    return url
