"""Records standard runs with one SDK, in that SDK's own environment, and prints what it cost.

Usage: python -m benchmarks.sdk_worker SDK RUNS LOOPBACK_URL
"""

import importlib
import json
import sys
import time

from benchmarks.standard import MODEL, SPANS_PER_RUN, standard_run


def with_backtrail(url):
    import backtrail

    @backtrail.model
    def ask(messages, model):
        backtrail.usage(input=500, output=40)
        return playing[0].answer

    @backtrail.tool(effect="read")
    def order_status(order):
        return playing[0].reply

    def record(steps):
        with backtrail.run("support"):
            for number, playing[0] in enumerate(steps):
                with backtrail.step(STEP_NAMES[number]):
                    ask(playing[0].messages, MODEL)
                    order_status(playing[0].order)

    playing = [None]
    backtrail.flush()  # which reads the settings, as the first span would
    return record, backtrail.flush


def with_spans(start_span):
    """For the SDKs whose spans are OpenTelemetry's."""

    def record(steps):
        with start_span("support"):
            for number, step in enumerate(steps):
                with start_span(STEP_NAMES[number]):
                    with start_span("ask") as span:
                        span.set_attribute("gen_ai.request.model", MODEL)
                        span.set_attribute("gen_ai.input.messages", json.dumps(step.messages))
                        span.set_attribute("gen_ai.output.messages", step.answer)
                        span.set_attribute("gen_ai.usage.input_tokens", 500)
                        span.set_attribute("gen_ai.usage.output_tokens", 40)
                    with start_span("order_status") as span:
                        span.set_attribute("gen_ai.tool.call.arguments", json.dumps({"order": step.order}))
                        span.set_attribute("gen_ai.tool.call.result", json.dumps(step.reply))

    return record


def _otlp_batches(url):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    return BatchSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces"))


def with_opentelemetry(url):
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider()
    provider.add_span_processor(_otlp_batches(url))
    return with_spans(provider.get_tracer("agent").start_as_current_span), provider.force_flush


def phoenix_provider(url):
    from phoenix.otel import register

    return register(endpoint=f"{url}/v1/traces", protocol="http/protobuf", batch=True, verbose=False)


def with_phoenix(url):
    provider = phoenix_provider(url)
    return with_spans(provider.get_tracer("agent").start_as_current_span), provider.force_flush


def logfire_module(url):
    import logfire

    logfire.configure(
        send_to_logfire=False, console=False, metrics=False, additional_span_processors=[_otlp_batches(url)]
    )
    return logfire


def with_logfire(url):
    logfire = logfire_module(url)
    return with_spans(logfire.span), lambda: logfire.force_flush(60_000)


def langfuse_client(url):
    from langfuse import Langfuse

    return Langfuse(public_key="pk", secret_key="sk", base_url=url)


def with_langfuse(url):
    client = langfuse_client(url)
    observe = client.start_as_current_observation

    def record(steps):
        with observe(name="support", as_type="agent"):
            for number, step in enumerate(steps):
                with observe(name=STEP_NAMES[number]):
                    with observe(name="ask", as_type="generation", model=MODEL, input=step.messages) as call:
                        call.update(output=step.answer, usage_details={"input": 500, "output": 40})
                    with observe(name="order_status", as_type="tool", input={"order": step.order}) as call:
                        call.update(output=step.reply)

    return record, client.flush


STEP_NAMES = ("understand", "look up", "answer")
WARM_UP_RUNS = 50
SDKS = {
    "backtrail": ("backtrail", with_backtrail),
    "opentelemetry": ("opentelemetry.sdk.trace", with_opentelemetry),
    "phoenix": ("phoenix.otel", with_phoenix),
    "logfire": ("logfire", with_logfire),
    "langfuse": ("langfuse", with_langfuse),
}


def worker_figures(sdk, before=None):
    """Return the CPU seconds since `before`, and the memory, of Backtrail's worker process."""
    if sdk != "backtrail":
        return {}
    import psutil

    [worker] = psutil.Process().children()
    seconds = sum(worker.cpu_times()[:2]) - (before["worker_s"] if before else 0)
    return {"worker_s": seconds, "worker_mb": worker.memory_info().rss / 2**20}


def main(sdk, runs, url):
    module, set_up = SDKS[sdk]
    started = time.perf_counter()
    importlib.import_module(module)
    figures = {"import_ms": (time.perf_counter() - started) * 1e3}
    record, flush = set_up(url)
    figures["ready_ms"] = (time.perf_counter() - started) * 1e3
    for _ in range(WARM_UP_RUNS):
        record(standard_run())
    flush()
    contents = [standard_run() for _ in range(runs)]
    worker_before = worker_figures(sdk)
    thread, process = 0, time.process_time()
    # Flushed in hundreds of runs, so that no SDK's queue overflows and drops spans.
    for first in range(0, runs, 100):
        started = time.thread_time()
        for steps in contents[first : first + 100]:
            record(steps)
        thread += time.thread_time() - started
        flush()
    per_span = 1e6 / (runs * SPANS_PER_RUN)
    figures |= {"thread_us": thread * per_span, "process_us": (time.process_time() - process) * per_span}
    if worker := worker_figures(sdk, worker_before):
        figures |= {"worker_us": worker["worker_s"] * per_span, "worker_mb": worker["worker_mb"]}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
