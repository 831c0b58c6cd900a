"""Each test has a process of its own, since OpenTelemetry's providers are set once and for all."""

from pathlib import Path

import pytest

from backtrail.api.runs import runs, show
from tests.model_server import ModelServer, Say

AGENT = (Path(__file__).parent / "support_agent.py").read_text()
EMAIL = "jan.kowalski@example.com"
TURNS = [
    Say(calls=[("order_status", {"order": "ZAM"})]),
    Say(calls=[("order_status", {"order": 7}), ("send_mail", {"address": EMAIL, "body": "Sent."})]),
    "It is sent.",
]


def recorded_runs(workspace):
    return [run.summary for run in reversed(runs(workspace))]


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents", "langgraph"])
def test_a_real_framework_alone_inside_a_run_and_at_its_limit(script, workspace, stored_bytes, framework):
    with ModelServer(*TURNS, *TURNS, Say(calls=[("order_status", {"order": 7})])) as model:
        assert script(AGENT, framework, model.url).stderr == ""
    alone, inside, braked = recorded_runs(workspace)
    assert [run.agent for run in (alone, inside, braked)] == ["support", "outer", "support"]
    for run in (alone, inside):
        assert (run.stop, run.steps, run.turns, run.tokens_in, run.tokens_out) == ("answered", 3, 3, 300, 60)
        assert (run.tool_calls, run.rejections, run.tool_errors, run.irreversible) == (3, 1, 0, 1)
        calls = [span for span in show(workspace, run.id).spans if span.kind == "tool"]
        assert [call.turn for call in calls] == [1, 2, 2]
        assert calls[0].rejection.kind == "invalid_arguments"
    assert (braked.stop, braked.turns) == ("turns", 4)
    assert EMAIL.encode() not in stored_bytes()


def test_spans_nest_both_ways_beside_an_exporter_and_a_call_that_both_see_counts_once(script, workspace):
    source = """
        import sys
        import backtrail, openai
        from opentelemetry import trace
        from opentelemetry.logs import get_logger
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        provider, theirs = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(theirs))
        trace.set_tracer_provider(provider)
        assert backtrail.instrument() is backtrail.instrument() is provider
        span = trace.get_tracer("app").start_as_current_span
        client = backtrail.wrap(openai.OpenAI(base_url=sys.argv[1], api_key="test"))
        chat = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100}

        with span("POST /chat") as request, backtrail.run("support", trigger="event"):
            with span("plan"), backtrail.step("ask"), span("chat", attributes=chat):
                client.chat.completions.create(model="gpt-4o", messages=[])
            with backtrail.step("again"), span("chat", attributes=chat):
                backtrail.note(attempt=2)
                get_logger("app").emit(event_name="gen_ai.choice", body={"message": {"content": "Logged."}})
        assert len(theirs.get_finished_spans()) == 4
        print(f"{request.get_span_context().trace_id:032x}")
    """
    with ModelServer() as model:
        request = script(source, model.url).stdout.strip()
    (run,) = recorded_runs(workspace)
    assert (run.agent, run.trigger, run.parent, run.turns, run.tokens_in) == (
        "support",
        "event",
        request,
        2,
        200,
    )
    spans = show(workspace, run.id).spans
    shape = [("run", 0), ("other", 1), ("step", 2), ("other", 3), ("model", 4), ("step", 1), ("model", 2)]
    assert [(span.kind, span.depth) for span in spans] == shape
    assert (spans[-1].output.preview, spans[-1].notes) == ("Logged.", {"attempt": 2})


def test_usage_and_stop_reach_another_tracers_spans(script, workspace):
    script("""
        import backtrail

        span = backtrail.instrument().get_tracer("app").start_as_current_span
        with span("agent", attributes={"gen_ai.operation.name": "invoke_agent"}):
            with span("chat", attributes={"gen_ai.operation.name": "chat"}):
                backtrail.usage(input=100, output=7, model="qwen3:4b")
            with span("check"):
                backtrail.stop("turns")
    """)
    (run,) = recorded_runs(workspace)
    assert (run.stop, run.tokens_in, run.tokens_out, run.models) == ("turns", 100, 7, ["qwen3:4b"])


def test_it_imports_only_what_the_program_uses_and_needs_no_opentelemetry(script, workspace):
    source = """
        import sys
        import backtrail

        backtrail.instrument()
        unused = {"opentelemetry", "openai", "anthropic", "langchain_core", "agents", "mcp", "pydantic"}
        assert not unused & sys.modules.keys(), unused & sys.modules.keys()
        sys.modules["opentelemetry"] = None  # as if it were not installed
        import openai

        backtrail.instrument()
        client = openai.OpenAI(base_url=sys.argv[1], api_key="test")
        with backtrail.run("support"):
            client.chat.completions.create(model="gpt-4o", messages=[])
    """
    with ModelServer() as model:
        assert script(source, model.url).stderr == ""
    assert [(run.agent, run.turns) for run in recorded_runs(workspace)] == [("support", 1)]


def test_a_provider_that_the_program_sets_up_later_gets_its_spans(script, workspace):
    script("""
        import backtrail
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider

        backtrail.instrument()
        trace.set_tracer_provider(provider := TracerProvider())
        assert trace.get_tracer_provider() is provider
        with backtrail.run("support"):
            trace.get_tracer("app").start_span("chat", attributes={"gen_ai.operation.name": "chat"}).end()
    """)
    assert [run.turns for run in recorded_runs(workspace)] == [1]
