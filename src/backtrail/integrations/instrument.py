"""`instrument()`: this process's OpenTelemetry spans go to the same writer as the SDK's own."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from backtrail.extras import needing_extra

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

# OpenTelemetry's default of 128 drops the start of any longer conversation.
_MOST_ATTRIBUTES = 10_000


def instrument(provider: "TracerProvider | None" = None) -> "TracerProvider":
    """Records the spans of a tracer provider, beside any exporter that it has, and returns the provider.

    By default that is the global one, which is made if there is none. Calling it again changes nothing.
    """
    with needing_extra("otel"):
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanLimits, TracerProvider
    from backtrail.integrations.opentelemetry import listen_to

    if provider is not None:
        listen_to(provider)
        return provider
    if not hasattr(trace.get_tracer_provider(), "add_span_processor"):
        trace.set_tracer_provider(
            TracerProvider(span_limits=SpanLimits(max_span_attributes=_MOST_ATTRIBUTES))
        )
    if find_spec("opentelemetry.sdk.logs"):  # public since 1.46
        from backtrail.integrations.opentelemetry_logs import listen_to_logs

        listen_to_logs()
    tracers: Any = trace.get_tracer_provider()
    listen_to(tracers)
    return tracers  # type: ignore[no-any-return]
