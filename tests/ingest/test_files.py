import csv
import io
import json

import msgspec
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

import backtrail
from backtrail.api import export
from backtrail.ingest.otlp.requests import read_traces
from backtrail.settings import load_settings
from backtrail.workspace import Workspace
from tests.ingest.reading import TRACE, import_bytes, import_json, otlp_request, otlp_span, summary, tree
from tests.ingest.test_conventions import GENAI, span_events
from tests.ingest.test_otlp import as_protobuf
from tests.ingest.test_transcripts import chat


def exported(workspace, form):
    stream = io.BytesIO()
    export.write(workspace, export.every_run(workspace, 0), form, stream)
    return stream.getvalue()


def test_spans_as_the_python_sdk_prints_them(workspace):
    printed = io.StringIO()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=printed)))
    tracer = provider.get_tracer("agent")
    with pytest.raises(KeyError), tracer.start_as_current_span("support"):
        tracer.start_span("chat", attributes=GENAI).end()
        raise KeyError("order")
    (run_id,) = import_bytes(workspace, printed.getvalue().encode()).runs
    run = summary(workspace, run_id)
    assert (run.agent, run.stop, run.tokens_in) == ("support", "error", 100)
    assert tree(workspace, run_id)[0].error.type == "KeyError"


def test_the_collectors_json_lines(workspace):
    lines = [
        otlp_request(otlp_span(2, GENAI)),
        otlp_request(otlp_span(3, GENAI))[:-40],
        otlp_request(otlp_span(1)),
    ]
    imported = import_bytes(workspace, b"\n".join(lines), agent="named")
    assert (imported.runs, [skipped.where for skipped in imported.skipped]) == (
        [TRACE],
        ["file, line 2, item 1"],
    )
    assert (summary(workspace).agent, summary(workspace).stop) == ("named", "answered")


def test_the_collectors_framed_protobuf(workspace):
    bodies = [as_protobuf(otlp_span(number, GENAI)) for number in (2, 3)]
    import_bytes(workspace, b"".join(len(body).to_bytes(4) + body for body in bodies))
    assert summary(workspace).turns == 2


def record_a_live_run():
    @backtrail.tool(effect="irreversible")
    def send_mail(address, body):
        backtrail.retry("busy")
        return {"sent": [address]}

    @backtrail.model
    def ask(messages, model="gpt-4o"):
        backtrail.usage(input=1200, output=40)
        return "Pay 12.50 to kontakt@firma.pl"

    with backtrail.run("=cmd()", user="jan@firma.pl", tags={"shop": "pl"}) as run, backtrail.step("mail"):
        backtrail.score("correct", 11, of=13)
        backtrail.note(attempt=1)
        send_mail("kontakt@firma.pl", ask([{"role": "user", "content": "zażółć " * 200}]))
        backtrail.reject("find", {}, "no such tool", "unknown_tool")
        backtrail.stop("loop")
    backtrail.feedback(run.id, "wrong", "ask jan@firma.pl")
    assert backtrail.flush(30)
    return run.id


def stored(workspace, run):
    return msgspec.to_builtins((summary(workspace, run), tree(workspace, run)))


@pytest.mark.parametrize("into", ["another store", "the same store"])
def test_an_export_imports_back_to_the_same_summaries_and_trees(workspace, tmp_path, into):
    runs = [record_a_live_run(), *import_json(workspace, chat()).runs]
    runs += import_bytes(workspace, otlp_request(otlp_span(1), *span_events())).runs
    before = [stored(workspace, run) for run in runs]
    document = exported(workspace, "otlp")
    assert b"firma.pl" not in document
    assert read_traces(document, json=True).rejected == 0
    with Workspace(
        load_settings({"dir": tmp_path / ("other" if into == "another store" else "data")})
    ) as other:
        assert sorted(import_bytes(other, document).runs) == sorted(runs)
        assert [stored(other, run) for run in runs] == before


def test_a_forged_export_is_masked_like_any_span(workspace, stored_bytes):
    email = "anna@firma.pl"
    value = {"preview": email, "size": 1, "hash": email}
    forged = {"run": email, "id": email, "kind": "model", "name": email, "input": value, "hash_key": email}
    forged |= {"asks": [{"call_id": email, "name": email, "input": value}], "notes": {email: email}}
    assert import_bytes(
        workspace, otlp_request(otlp_span(1, {"backtrail.span": json.dumps(forged)}))
    ).runs == [TRACE]
    assert email.encode() not in stored_bytes()


def test_a_spreadsheet_finds_no_formula(workspace):
    import_bytes(
        workspace, json.dumps([{"role": "user", "content": ' @SUM(1),"\x1b[2J\r\n'}]).encode(), "=cmd()"
    )
    (row,) = csv.DictReader(io.StringIO(exported(workspace, "csv").decode()))
    assert (row["agent"], row["tokens_in"], row["failed"]) == ("'=cmd()", "", "false")
    assert row["question"].startswith("'") and row["question"].isprintable()


@pytest.mark.parametrize("form", ["otlp", "json", "jsonl", "csv"])
def test_an_export_passes_no_control_character_to_a_terminal(workspace, form):
    question = "a\x9b2J\x85\x7f\x1b\u202eż"
    import_json(workspace, [{"role": "user", "content": question}])
    text = exported(workspace, form).decode()
    assert "ż" in text and text.replace("\r\n", "").replace("\n", "").isprintable()
    assert form != "jsonl" or json.loads(text)["question"] == question


def test_the_command(cli, workspace, tmp_path):
    runs = import_json(workspace, [chat("ZAM-1"), chat("ZAM-2")]).runs
    assert len(cli("export", runs[0], "--json")["resourceSpans"]) == 1
    assert cli("export", "--output", "runs.jsonl", "--json") == {"runs": 2, "expired": []}
    cli("export", "--since", "never", "--output", "runs.jsonl", status=2)
    lines = (tmp_path / "runs.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == cli("runs", "--json")
