"""CPU time a span to decode and map OTLP, and to derive a tree and summary: python -m benchmarks.intake"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from backtrail.ingest.otlp.requests import read_traces
from backtrail.settings import load_settings
from backtrail.trace.summary import summarise
from backtrail.trace.times import now
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace


def genai(question, call_id):
    messages = [
        {"role": role, "parts": [{"type": "text", "content": question}]} for role in ("system", "user")
    ]
    ask = {"type": "tool_call", "id": call_id, "name": "find", "arguments": {"order": call_id}}
    model = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.response.id": call_id,
        "gen_ai.usage.input_tokens": 1200,
        "gen_ai.usage.output_tokens": 40,
        "gen_ai.input.messages": json.dumps(messages),
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [ask]}]),
    }
    tool = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "find",
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.call.arguments": json.dumps({"order": call_id}),
        "gen_ai.tool.call.result": json.dumps({"text": question}),
    }
    return model, tool


def openinference(question, call_id):
    ask = "llm.output_messages.0.message.tool_calls.0.tool_call"
    model = {
        "openinference.span.kind": "LLM",
        "llm.model_name": "gpt-4o-mini",
        "llm.token_count.prompt": 1200,
        "llm.token_count.completion": 40,
        "llm.output_messages.0.message.role": "assistant",
        f"{ask}.id": call_id,
        f"{ask}.function.name": "find",
        f"{ask}.function.arguments": json.dumps({"order": call_id}),
    }
    for n, role in enumerate(("system", "user")):
        model |= {
            f"llm.input_messages.{n}.message.role": role,
            f"llm.input_messages.{n}.message.content": question,
        }
    tool = {
        "openinference.span.kind": "TOOL",
        "tool.name": "find",
        "input.value": json.dumps({"order": call_id}),
        "output.value": json.dumps({"text": question}),
    }
    return model, tool


def request(convention, runs, steps):
    provider, ended = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(ended))
    span = provider.get_tracer("benchmark").start_as_current_span
    for run in range(runs):
        with span("support", attributes={"gen_ai.operation.name": "invoke_agent"}):
            for step in range(steps):
                model, tool = convention(f"Where is order {run}-{step}? " * 45, f"call_{run}_{step}")
                with span("turn"):
                    for name, attributes in (("chat", model), ("find", tool)):
                        with span(name, attributes=attributes):
                            pass
    return encode_spans(ended.get_finished_spans()).SerializeToString()


def best_of_five(work):
    times = []
    for _ in range(5):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def measure(body):
    spans = read_traces(body, json=False).spans
    with (
        tempfile.TemporaryDirectory() as folder,
        Workspace(load_settings({"dir": Path(folder)})) as workspace,
    ):
        workspace.pipeline.write(spans)
        runs = [workspace.store.spans(run) for run in {span.run for span in spans}]
    stored_at = now()
    reading = best_of_five(lambda: read_traces(body, json=False))
    deriving = best_of_five(lambda: [summarise(build_tree(run), stored_at) for run in runs])
    return reading / len(spans) * 1e6, deriving / len(spans) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--steps", type=int, default=3, help="each is three spans")
    options = parser.parse_args()
    print(f"{'µs a span':<14}{'decode, map':>12}{'tree, summary':>15}")
    for convention in (genai, openinference):
        reading, deriving = measure(request(convention, options.runs, options.steps))
        print(f"{convention.__name__:<14}{reading:>12.1f}{deriving:>15.1f}")


if __name__ == "__main__":
    main()
