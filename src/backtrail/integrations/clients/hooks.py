"""Both libraries are generated from one template, and every helper of theirs ends in `client.request`.

Hooking there, on the instance, sees the bytes that are sent and received, and leaves the caller with the
library's own objects. Each hook looks its method up on the class, where another tracer may have patched it.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from backtrail.integrations.clients.model_call import ModelCall
from backtrail.llm.providers import api_at
from backtrail.sdk import interceptor, runtime
from backtrail.sdk.span import parent_span

HOOKED = ("request", "copy", "_build_request", "_should_retry", "_process_response")

_exchange: ContextVar[ModelCall | None] = ContextVar("backtrail.exchange", default=None)


def install(client: Any) -> None:
    """Doing it twice changes nothing."""
    is_async = inspect.iscoroutinefunction(type(client)._process_response)
    client.request = partial(_request_async if is_async else _request, client)
    client.copy = client.with_options = partial(_copy, client)
    client._build_request = partial(_build_request, client)
    client._should_retry = partial(_should_retry, client)
    client._process_response = partial(_process_response, client)


def _own(client: Any, name: str) -> Callable[..., Any]:
    method: Callable[..., Any] = getattr(type(client), name).__get__(client, type(client))
    return method


def _copy(client: Any, /, *args: Any, **kwargs: Any) -> Any:
    copy = _own(client, "copy")(*args, **kwargs)
    install(copy)
    return copy


def _exchange_for(client: Any, options: Any) -> ModelCall | None:
    dialect = api_at(options.url) if options.method.lower() == "post" else None
    if dialect is None:
        return None
    parent = parent_span()
    wanted = runtime.get().recording or interceptor.active or (parent and parent.meters)
    return ModelCall(client, dialect, options.json_data) if wanted else None


def _request(client: Any, /, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
    with _CallScope(_exchange_for(client, options)):
        return _own(client, "request")(cast_to, options, *args, **kwargs)


async def _request_async(client: Any, /, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
    with _CallScope(_exchange_for(client, options)):
        return await _own(client, "request")(cast_to, options, *args, **kwargs)


class _CallScope:
    def __init__(self, exchange: ModelCall | None) -> None:
        self._exchange = exchange
        self._outer = _exchange.get()

    def __enter__(self) -> None:
        _exchange.set(self._exchange)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _exchange.set(self._outer)  # not a reset: a coroutine that is collected closes in another context
        if self._exchange:
            self._exchange.leave(error)


def _build_request(client: Any, /, *args: Any, **kwargs: Any) -> Any:
    request = _own(client, "_build_request")(*args, **kwargs)
    if exchange := _exchange.get():
        exchange.attempt(request)
        if interceptor.active and "send" not in vars(client._client):
            client._client.send = partial(_send_through_seam, client._client.send)
    return request


def _send_through_seam(send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    exchange = _exchange.get()
    if interceptor.active and exchange and exchange.frame:
        send = interceptor.active.body(exchange.frame, send)
    return send(*args, **kwargs)


def _should_retry(client: Any, /, response: Any) -> Any:
    if exchange := _exchange.get():
        exchange.setback = f"HTTP {response.status_code}"
    return _own(client, "_should_retry")(response)


def _process_response(client: Any, /, **kwargs: Any) -> Any:
    if exchange := _exchange.get():
        exchange.answered(kwargs)
    return _own(client, "_process_response")(**kwargs)
