"""Joins an OpenTelemetry tracer provider, without importing OpenTelemetry before the program does."""

import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from wrapt import LazyObjectProxy, register_post_import_hook

from backtrail.extras import needing_extra
from backtrail.integrations.patching import patch
from backtrail.sdk import guard

_MAX_ATTRIBUTES = 10_000  # OpenTelemetry's default of 128 drops the start of a longer conversation
_joining = False


def join(provider: Any) -> Any:
    """Record the spans of this provider, or of the global one, and return it."""
    if provider is not None:
        from backtrail.integrations.opentelemetry import listen_to

        listen_to(provider)
        return provider
    return _join_global() if "opentelemetry.trace" in sys.modules and _has_sdk() else _join_when_used()


def _has_sdk() -> bool:
    return find_spec("opentelemetry.sdk") is not None


@cache
def _join_when_used() -> Any:
    """Return a proxy of the global provider, and join that when the proxy or a tracer is first asked for."""
    register_post_import_hook(_watch_api, "opentelemetry.trace")
    return LazyObjectProxy(_join_global)


def _watch_api(trace: ModuleType) -> None:
    if _has_sdk():
        patch(trace, "get_tracer_provider", _get_tracer_provider)


def _get_tracer_provider(original: Callable[[], Any]) -> Any:
    if not _joining:
        try:
            _join_global()
        except Exception as error:
            guard.on_error(error)
    return original()


def _set_tracer_provider(original: Callable[..., None], /, provider: Any, *args: Any, **kwargs: Any) -> None:
    original(provider, *args, **kwargs)
    if hasattr(provider, "add_span_processor"):
        join(provider)


def _join_global() -> Any:
    global _joining
    _joining = True
    with needing_extra("otel"):
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanLimits, TracerProvider
    from backtrail.integrations.opentelemetry import listen_to

    if not hasattr(trace.get_tracer_provider(), "add_span_processor"):
        # Not `set_tracer_provider`, which works only once: the program may yet set up a provider of its own.
        trace._TRACER_PROVIDER = TracerProvider(span_limits=SpanLimits(max_span_attributes=_MAX_ATTRIBUTES))
        patch(trace, "_set_tracer_provider", _set_tracer_provider)
    if find_spec("opentelemetry.sdk.logs"):  # public since 1.46
        from backtrail.integrations.opentelemetry_logs import listen_to_logs

        listen_to_logs()
    provider = trace.get_tracer_provider()
    listen_to(provider)
    return provider
