"""Write calls that arrive by OTLP or import."""

import gzip
import json
import re
from datetime import UTC, datetime, timedelta
from itertools import permutations

import pytest

from backtrail.api.audit import audit_list, audit_show, open_arguments
from backtrail.api.why import why
from backtrail.settings import load_settings
from backtrail.trace.raw import RawSpan
from backtrail.trace.tree import build_tree
from backtrail.trace.values import encode
from backtrail.workspace import Workspace

RUN, START = "c" * 32, datetime(2026, 9, 21, tzinfo=UTC)
ARGUMENTS = {"address": "anna@example.com"}
RESULT = {"padding": "x" * 600, "booking": "HATHAT"}


@pytest.fixture
def workspace():
    with Workspace(load_settings({"tools": {"book": "irreversible"}})) as opened:
        yield opened


def span(n, kind, run=RUN, **fields):
    started_at = START + timedelta(seconds=n)
    usual = {"name": "book" if kind == "tool" else "chat", "started_at": started_at, "duration_s": 0.5}
    return RawSpan(run=run, id=f"{n:016x}", parent="f" * 16, kind=kind, **usual | fields)


def asking(*tools):
    function = [{"name": tool, "arguments": json.dumps(ARGUMENTS)} for tool in tools]
    calls = [{"id": f"c{n}", "type": "function", "function": each} for n, each in enumerate(function)]
    return {"role": "assistant", "tool_calls": calls}


def replying(n, content):
    return {"role": "tool", "tool_call_id": f"c{n}", "content": content}


def turn(n, history, reply, run=RUN):
    history = [{"role": "user", "content": "Book it"}, *history]
    return span(n, "model", run, input=encode(history), output=encode(reply))


def test_ask_tool_span_and_reply_are_one_call_in_any_order_and_however_often(workspace):
    for number, order in enumerate(permutations(range(3))):
        run = f"{number + 1:032x}"
        spans = [
            turn(1, [], asking("book"), run),
            span(2, "tool", run, input=encode(ARGUMENTS), output=encode(RESULT)),
            turn(3, [asking("book"), replying(0, json.dumps(RESULT))], "Done.", run),
        ]
        for place in order * 2:
            workspace.pipeline.write([spans[place]])
        (call,) = audit_list(workspace, run)
        assert (call.span, call.outcome, call.after_the_fact) == (spans[1].id, "ok", True)
        assert call.at == spans[1].started_at
    assert len(why(workspace, "HATHAT")) == 6


def test_a_call_with_no_tool_span_is_entered_under_the_trees_id(workspace):
    ask = asking("look", "book")
    workspace.pipeline.write([turn(1, [], ask)])
    assert [call.outcome for call in audit_list(workspace)] == ["unknown"]
    workspace.pipeline.write([turn(2, [ask, replying(0, "seen"), replying(1, json.dumps(RESULT))], "Done.")])
    (rebuilt,) = [each for each in build_tree(workspace.store.spans(RUN)) if each.name == "book"]
    assert [(call.span, call.outcome) for call in audit_list(workspace)] == [(rebuilt.id, "ok")]
    assert [cause.span for text in ("HATHAT", "anna@example.com") for cause in why(workspace, text)] == [
        rebuilt.id
    ] * 2
    assert open_arguments(workspace, audit_show(workspace, RUN)[0]) == ARGUMENTS


def test_a_call_id_used_twice_keeps_each_reply_with_its_call(workspace):
    first = [asking("book"), replying(0, "Error: sold out")]
    second = [*first, asking("book"), replying(0, "booked")]
    workspace.pipeline.write(
        [turn(1, [], asking("book")), turn(2, first, asking("book")), turn(3, second, "Done.")]
    )
    assert [call.outcome for call in audit_list(workspace)] == ["ok", "rejected"]


def test_two_instrumentations_of_one_call_make_one_row(workspace):
    outer, inner = (span(n, "tool", input=encode(ARGUMENTS), duration_s=5 - n) for n in (1, 2))
    inner.parent = outer.id
    workspace.pipeline.write([inner])
    workspace.pipeline.write([outer, span(9, "tool", input=encode(ARGUMENTS))])
    assert len(audit_list(workspace)) == 2


def test_airline_transcripts_imported_twice_enter_each_write_once_and_no_customer(
    shared, cli, tmp_path, stored_bytes
):
    (file,) = (shared / "chats" / "tau-airline").glob("*.json.gz")
    runs = json.loads(gzip.decompress(file.read_bytes()))[:25]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    (tmp_path / "backtrail.toml").write_text('[tools]\n"book_*" = "irreversible"\n"update_*" = "write"\n')
    replies = [m for run in runs for m in run["traj"] if m.get("name", "").startswith(("book_", "update_"))]
    for _ in range(2):
        cli("import", "runs.json")
    entered = [(call["tool"], call["outcome"]) for call in cli("audit", "list", "--limit", 0, "--json")]
    expected = [(m["name"], "rejected" if m["content"].startswith("Error") else "ok") for m in replies]
    assert sorted(entered) == sorted(expected) and len(entered) > 10

    said = json.dumps([run["traj"] for run in runs]).replace("\\", "")
    keyed = set(re.findall(r'"(?:last_name|dob|address1)": ?"([^"]{5,})"', said))
    stored = stored_bytes().decode("latin-1")
    assert len(keyed) > 30
    assert [value for value in keyed if re.search(rf"\b{re.escape(value)}\b", stored)] == []
