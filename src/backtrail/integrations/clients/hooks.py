"""Hooks into the openai and anthropic packages, where every call ends in `client.request`.

Both are generated from one template. Hooks at that level see the bytes that are sent and received, and leave
the caller with the library's own objects. `wrap` hooks one client, and `instrument()` their base classes.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from backtrail.integrations.clients.model_call import ModelCall
from backtrail.integrations.patching import Around, as_result_of, patch
from backtrail.llm.providers import api_at
from backtrail.sdk import interceptor, runtime
from backtrail.sdk.span import parent_span

Function = Callable[..., Any]

HOOKED = ("request", "copy", "_build_request", "_should_retry", "_process_response")

_call: ContextVar[ModelCall | None] = ContextVar("backtrail.model_call", default=None)


def hook_client(client: Any) -> None:
    """Hook one client and its copies. Doing it again changes nothing."""
    for name, hook in _hooks(type(client)).items():
        setattr(client, name, partial(_on_client, hook, name, client))
    client.copy = client.with_options = partial(_copy, client)


def patch_clients(module: ModuleType) -> None:
    """Hook every client of a package, whenever it is created."""
    for base in (module.SyncAPIClient, module.AsyncAPIClient):
        for name, hook in _hooks(base).items():
            patch(base, name, partial(_on_class, hook))


def _hooks(cls: Any) -> dict[str, Around]:
    return {
        "request": _request_async if inspect.iscoroutinefunction(cls._process_response) else _request,
        "_build_request": _build_request,
        "_should_retry": _should_retry,
        "_process_response": _process_response,
    }


def _on_client(hook: Around, name: str, client: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The method is looked up for each call, since another tracer may patch the class later.
    method = getattr(type(client), name).__get__(client, type(client))
    return hook(lambda _, /, *args, **kwargs: method(*args, **kwargs), client, *args, **kwargs)


def _on_class(hook: Around, method: Function, client: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_wrapped = "_build_request" in vars(client)
    return method(client, *args, **kwargs) if is_wrapped else hook(method, client, *args, **kwargs)


def _copy(client: Any, /, *args: Any, **kwargs: Any) -> Any:
    copy = type(client).copy(client, *args, **kwargs)
    hook_client(copy)
    return copy


def _call_for(client: Any, options: Any) -> ModelCall | None:
    api = api_at(options.url) if options.method.lower() == "post" else None
    if api is None:
        return None
    parent = parent_span()
    wanted = runtime.get().recording or interceptor.active or (parent and parent.meters)
    return ModelCall(client, api, options.json_data) if wanted else None


def _request(request: Function, client: Any, /, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
    with _CallScope(_call_for(client, options)):
        return request(client, cast_to, options, *args, **kwargs)


async def _request_async(
    request: Function, client: Any, /, cast_to: Any, options: Any, *args: Any, **kwargs: Any
) -> Any:
    with _CallScope(_call_for(client, options)):
        return await request(client, cast_to, options, *args, **kwargs)


class _CallScope:
    def __init__(self, call: ModelCall | None) -> None:
        self._call = call
        self._outer = _call.get()

    def __enter__(self) -> None:
        _call.set(self._call)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _call.set(self._outer)  # not a reset: a coroutine that is collected closes in another context
        if self._call:
            self._call.end_request(error)


def _build_request(build: Function, client: Any, /, *args: Any, **kwargs: Any) -> Any:
    request = build(client, *args, **kwargs)
    if call := _call.get():
        call.start_attempt(request)
        if interceptor.active and "send" not in vars(client._client):
            client._client.send = partial(_send_in_replay, client._client.send)
        if interceptor.active and "_prepare_request" not in vars(client):
            client._prepare_request = partial(_authorize_later, client._prepare_request)
    return request


def _authorize_later(prepare: Function, /, request: Any) -> Any:
    """Leave a cloud's signing to the replay, which needs credentials only for a live request."""
    if _call.get() is None:
        return prepare(request)
    request.extensions[interceptor.AUTHORIZE] = prepare
    return as_result_of(prepare, None)


def _send_in_replay(send: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = _call.get()
    if interceptor.active and call and call.active:
        send = interceptor.active.body(call.active, send)
    return send(*args, **kwargs)


def _should_retry(should_retry: Function, client: Any, /, response: Any) -> Any:
    if call := _call.get():
        call.retry_reason = f"HTTP {response.status_code}"
    return should_retry(client, response)


def _process_response(process: Function, client: Any, /, **kwargs: Any) -> Any:
    if call := _call.get():
        call.read_response(kwargs["response"], streamed=kwargs["stream"])
    return process(client, **kwargs)
