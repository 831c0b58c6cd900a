"""Other people's transcripts, captures and exports give the figures that came with them."""

import gzip
import json
import re
from collections import Counter

import pytest

from backtrail.ingest.otlp.requests import read_logs, read_traces
from tests.ingest.reading import calls, import_bytes, summary, tree

CAPTURES = [
    "langgraph-openinference",
    "openai-agents-openinference",
    "openai-openinference",
    "openllmetry-anthropic",
    "openllmetry-openai",
    "otel-openai-v2-logs",
    "pydantic-ai",
    "pydantic-ai-crash",
    "pydantic-ai-plus-openai-instrumented",
    "pydantic-ai-span-per-request-gzip",
    "vercel-ai",
]


def expected_in(folder):
    return json.loads((folder / "expected.json").read_text())


def assert_figures(found, expected):
    stated = {name: expected[name] for name in found if expected.get(name) is not None}
    assert {name: found[name] for name in stated} == stated


@pytest.mark.parametrize("way", ["requests", "files"])
@pytest.mark.parametrize("capture", CAPTURES)
def test_an_otlp_capture(shared, workspace, stored_bytes, capture, way):
    expected = expected_in(shared / "otlp" / capture)
    runs = set()
    for request in expected["requests"]:
        body = (shared / "otlp" / capture / request["file"]).read_bytes()
        if way == "files":
            runs.update(import_bytes(workspace, body).runs)
            continue
        read = read_logs if request["path"] == "/v1/logs" else read_traces
        spans = read(
            gzip.decompress(body) if request["content_encoding"] else body, json="json" in request["file"]
        ).spans
        workspace.pipeline.write(spans)
        runs.update(span.run for span in spans)
    (run,) = (summary(workspace, run) for run in runs)
    found = {
        name: getattr(run, name)
        for name in ("turns", "tool_calls", "tokens_in", "tokens_cached", "tokens_out")
    }
    assert_figures(found | {"tool_errors": run.tool_errors + run.rejections}, expected)
    assert (run.models, run.steps, run.retries) == ([expected["model"]], 3, 0)
    assert run.stop == ("running" if "crash" in capture else "answered")
    assert run.agent in ("support_agent", "support-agent")
    assert run.cost > 0
    made = {call.name: call for call in calls(workspace, run.id)}
    assert {name: call.turn for name, call in made.items()} == {
        "lookup_customer": 1,
        "get_order": 1,
        "issue_refund": 2,
        "add_order_note": 2,
    }
    assert json.loads(made["get_order"].input.preview) == {"order_id": "ZAM-9999"}
    assert json.loads(made["get_order"].output.preview)["status"] == "returned"
    stored = stored_bytes()
    assert [value for value in [*expected["planted"], "/srv/app"] if value.encode() in stored] == []


@pytest.mark.parametrize("source", ["agent-prism", "agentevals", "any-agent", "strands-evals"])
def test_another_tracers_files(shared, workspace, source):
    for name, expected in expected_in(shared / "spans" / source).items():
        imported = import_bytes(workspace, (shared / "spans" / source / name).read_bytes())
        assert (len(imported.runs), imported.skipped) == (expected["traces"], []), name
        run = summary(workspace, imported.runs[0])
        spans = [span for span in tree(workspace, run.id) if span.instrumentation != "derived"]
        found = {
            "source": expected["source"],
            "spans": len(spans),
            "model_calls": run.turns,
            "tool_calls": sum(span.kind == "tool" for span in spans),
            "tokens_in": run.tokens_in,
            "tokens_out": run.tokens_out,
            "spans_with_missing_parent": sum("parent is missing" in (span.adjusted or "") for span in spans),
        }
        assert_figures(found, expected)
        assert run.stop == "answered", name


@pytest.mark.parametrize("source", ["anthropic-sdk", "swe-agent"])
def test_transcripts(shared, workspace, source):
    for name, expected in expected_in(shared / "chats" / source).items():
        (run_id,) = import_bytes(workspace, (shared / "chats" / source / name).read_bytes()).runs
        run = summary(workspace, run_id)
        found = {name: getattr(run, name) for name in ("steps", "turns", "tool_calls")}
        assert_figures(
            found | {"structured_tool_calls": run.tool_calls, "tool_errors": run.rejections}, expected
        )
        assert (run.tokens_in, run.tokens_out) == (expected.get("tokens_in"), expected.get("tokens_out"))
        assert (run.stop, run.started_at) == ("answered", None)


def test_the_airline_runs(shared, workspace, stored_bytes):
    expected = expected_in(shared / "chats" / "tau-airline")
    packed = (shared / "chats" / "tau-airline" / "gpt-4o-airline.json.gz").read_bytes()
    runs = [summary(workspace, run) for run in import_bytes(workspace, packed).runs]
    assert len(runs) == expected["runs"]
    assert sum(run.tags["reward"] == 1 for run in runs) == expected["solved"]
    assert sum(run.turns for run in runs) == expected["turns"]["total"]
    assert sum(run.tool_calls for run in runs) == expected["tool_calls"]
    refused = [call for run in runs for call in calls(workspace, run.id) if call.status == "rejected"]
    assert Counter(call.name for call in refused) == expected["tool_errors_by_tool"]
    assert len({call.rejection.kind for call in refused}) < 12
    for run, record in zip(runs, json.loads(gzip.decompress(packed)), strict=True):
        root, *_, last = tree(workspace, run.id)
        ending = record["traj"][-1]
        assert (last.name == "user") == (ending["role"] == "user")
        assert bool(root.output) == (ending["role"] == "assistant")
    stored = stored_bytes()
    emails = set(re.findall(rb"[\w.]+@[a-z]+\.com", gzip.decompress(packed)))
    assert len(emails) == expected["distinct_emails_whole_file"]
    assert [email for email in emails if email in stored] == []
    assert b"HATHAT" in stored


@pytest.mark.parametrize(
    "source",
    [
        *("adk-session", "agents-handoff", "bedrock-converse", "claude-code", "codex", "langsmith"),
        *("openai-responses", "tau2", "typed-parts"),
    ],
)
def test_a_public_log(shared, workspace, source):
    expected = expected_in(shared / "logs" / source)
    imported = import_bytes(workspace, (shared / "logs" / source / expected["source"]["file"]).read_bytes())
    assert (len(imported.runs), imported.skipped) == (expected["runs"], [])
    runs = [summary(workspace, run) for run in imported.runs]
    for figure in expected.keys() & {"turns", "tool_calls", "tokens_in", "tokens_out", "cost"}:
        values = [getattr(run, figure) for run in runs]
        assert (None if None in values else round(sum(values), 9)) == expected[figure], figure
    assert "unknown" not in {call.name for run in runs for call in calls(workspace, run.id)}
