import gzip
import json

import pytest

from backtrail.ingest.files import records, transcripts
from backtrail.settings import load_settings
from backtrail.workspace import Workspace
from tests.ingest.reading import calls, import_bytes, import_json, summary, tree


def asks(*calls):
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for id, name, arguments in calls
    ]
    return {"role": "assistant", "content": None, "tool_calls": made}


def chat(order="ZAM-1"):
    return [
        {"role": "user", "content": f"Gdzie jest zamówienie {order}?"},
        asks(("c", "find", {"order": order})),
        {"role": "tool", "tool_call_id": "c", "content": f"Error: order {order} not found"},
        asks(("c", "cancel_order", {"order": "ZAM-2"})),
        {"role": "tool", "tool_call_id": "c", "content": '{"cancelled": true}'},
        {"role": "assistant", "content": "Done."},
    ]


RECORDS = [{"task": n, "log": chat(f"ZAM-{n}")} for n in range(3)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def test_each_reply_stays_with_its_own_call_when_an_id_is_used_twice(workspace):
    (run,) = import_json(workspace, chat()).runs
    find, cancel = calls(workspace, run)
    assert (find.turn, find.status, find.rejection.kind) == (1, "rejected", "order # not found")
    assert (cancel.turn, cancel.status, json.loads(cancel.output.preview)) == (2, "ok", {"cancelled": True})


def test_what_the_file_lacks_stays_unknown(workspace):
    run = summary(workspace, *import_json(workspace, chat()).runs)
    assert (run.steps, run.turns, run.tool_calls, run.rejections, run.stop) == (3, 3, 2, 1, "answered")
    assert (run.started_at, run.duration_s, run.tokens_in, run.cost, run.models) == (
        None,
        None,
        None,
        None,
        [],
    )


def test_a_second_import_doubles_nothing_and_equal_records_stay_apart(workspace):
    first = import_json(workspace, [chat(), chat()]).runs
    assert len(set(first)) == 2
    assert import_json(workspace, [chat(), chat()]).runs == first
    assert [summary(workspace, run).turns for run in first] == [3, 3]


def test_a_runs_id_confirms_nothing_without_the_key(workspace, tmp_path):
    with Workspace(load_settings({"dir": tmp_path / "other"})) as other:
        assert import_json(other, chat()).runs != import_json(workspace, chat()).runs


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2, sort_keys=True).encode(),
        json.dumps({"count": 3, "data": RECORDS}).encode(),
        "".join(json.dumps(record, indent=4) for record in RECORDS).encode(),
        gzip.compress(LINES.encode(), mtime=0),
        ("\n\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        LINES.encode("utf-16"),
    ],
    ids=["array", "indented", "envelope", "concatenated", "gzip", "windows", "utf-16"],
)
@pytest.mark.parametrize("chunk", [7, 2**20])
def test_the_same_records_however_they_are_saved(workspace, monkeypatch, content, chunk):
    plain = import_bytes(workspace, LINES.encode())
    monkeypatch.setattr(records, "_CHUNK", chunk)
    assert len(plain.runs) == 3
    assert import_bytes(workspace, content) == plain


@pytest.mark.parametrize("item", [lambda n: chat(f"ZAM-{n}"), lambda n: RECORDS[n]], ids=["lists", "records"])
def test_a_bad_line_is_named_and_costs_no_other(workspace, item):
    good = [json.dumps(item(n)) for n in range(3)]
    lines = [
        good[0][:30],
        good[0],
        good[1][:200],
        '{"secret": "jan@firma.pl"}',
        good[1],
        "[" * 99_999,
        good[2],
    ]
    imported = import_bytes(workspace, "\n".join(lines).encode())
    assert [summary(workspace, run).turns for run in imported.runs] == [3, 3, 3]
    assert [skipped.where for skipped in imported.skipped] == [f"file, line {n}" for n in (1, 3, 4, 6)]
    assert "jan@" not in str(imported.skipped)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_that_is_cut_short_keeps_its_whole_items(workspace, indent):
    imported = import_bytes(workspace, json.dumps(RECORDS, indent=indent).encode()[:-50])
    assert (len(imported.runs), len(imported.skipped)) == (2, 1)
    assert "item 3" in imported.skipped[0].where


def test_a_record_past_the_limit_is_skipped(workspace, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 2**20)
    imported = import_bytes(workspace, (json.dumps(chat("x" * 2**21)) + "\n" + LINES).encode())
    assert (len(imported.runs), [skipped.why for skipped in imported.skipped]) == (
        3,
        ["it is longer than 1 MB. Split it into smaller records"],
    )


def test_one_message_on_each_line_is_one_run(workspace):
    (run,) = import_bytes(workspace, "\n".join(map(json.dumps, chat())).encode()).runs
    assert summary(workspace, run).turns == 3


def test_a_role_is_read_however_it_is_cased_and_an_unknown_one_is_named(workspace):
    imported = import_json(
        workspace, [*chat(), {"role": " Assistant", "content": "Bye"}, {"role": "asistant"}]
    )
    assert summary(workspace, *imported.runs).turns == 4
    assert [skipped.where for skipped in imported.skipped] == ["file, line 1, message 8"]


def test_what_a_record_says_of_its_run(workspace):
    record = {
        "agent": "support",
        "model": "claude-haiku-4-5",
        "system": "Be brief.",
        "timestamp": "2026-09-21T04:00:00+02:00",
        "stop": "max_turns",
        "score": float("nan"),
        "trial": 2,
        "note": "cut \ud83d",
        "messages": [
            {"role": "user", "content": "Weather? \ud83d"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "t", "name": "weather", "input": {}}],
                "usage": {"input_tokens": 300, "cache_read_input_tokens": 700, "output_tokens": 20},
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "t", "content": "no", "is_error": True}],
            },
        ],
    }
    run = summary(workspace, *import_json(workspace, record).runs)
    assert run.name.startswith("support-2026-09-21-")
    assert (run.started_at.hour, run.stop, run.models, run.tags["trial"]) == (
        2,
        "turns",
        [record["model"]],
        2,
    )
    assert (run.tokens_in, run.tokens_cached, run.rejections) == (1000, 700, 1)
    assert "system" not in run.tags


def test_late_turns_of_a_very_long_transcript_get_a_window(workspace, monkeypatch):
    monkeypatch.setattr(transcripts, "WHOLE_HISTORY", 300)
    (run,) = import_json(workspace, chat() * 100).runs
    last = [span for span in tree(workspace, run) if span.kind == "model"][-1]
    assert (last.turn, len(calls(workspace, run))) == (300, 200)
    assert last.input.items < 300 and last.input.items + last.notes["messages_left_out"] == 599


def test_a_history_of_many_megabytes_gets_a_window_that_misses_no_message(workspace, monkeypatch):
    monkeypatch.setattr(transcripts, "WHOLE_HISTORY_BYTES", 1000)
    (run,) = import_json(workspace, chat() * 5 + [chat()[0]] * 50 + chat()).runs
    turns = [span for span in tree(workspace, run) if span.kind == "model"]
    assert turns[-3].input.items > 51 and turns[-1].input.items < 10


def test_the_users_last_message_is_stored_and_is_not_answered(workspace, cli):
    complaint = "No! That was the wrong order, give me a supervisor. " + "Now. " * 3000
    (run,) = import_json(workspace, [*chat(), {"role": "user", "content": complaint}]).runs
    root, *_, last = tree(workspace, run)
    assert (last.kind, last.name, root.output) == ("other", "user", None)
    assert [found["id"] for found in cli("runs", "--search", "supervisor", "--json")] == [run]
    assert complaint in json.dumps(cli("reveal", run, last.id, "--json"))


@pytest.mark.parametrize(("length", "answer"), [(6, "Done."), (7, None), (8, None), (9, None), (12, "Done.")])
def test_only_the_last_word_is_the_answer(workspace, length, answer):
    (run,) = import_json(workspace, (chat() * 2)[:length]).runs
    output = tree(workspace, run)[0].output
    assert (output and output.preview) == answer


def test_a_last_result_that_answers_no_call_is_stored(workspace):
    (run,) = import_json(workspace, [*chat(), {"role": "tool", "tool_call_id": "x", "content": "late"}]).runs
    assert "late" in tree(workspace, run)[-1].input.preview


def test_a_result_may_come_turns_after_its_call(workspace):
    (run,) = import_json(workspace, [*chat()[:2], chat()[5], chat()[4]]).runs
    assert [(call.name, call.turn, call.status) for call in calls(workspace, run)] == [("find", 1, "ok")]


def test_the_items_of_one_response_are_one_turn(workspace):
    items = [
        {"role": "user", "content": "Both orders?"},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "a", "name": "find", "arguments": '{"order": 1}'},
        {"type": "function_call", "call_id": "b", "name": "find", "arguments": '{"order": 2}'},
        {"type": "function_call_output", "call_id": "b", "output": "second"},
        {"type": "function_call_output", "call_id": "a", "output": "first"},
    ]
    answer = {
        "output": [
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}
        ]
    }
    (run,) = import_json(workspace, {"request": {"input": items}, "response": answer}).runs
    assert [(call.turn, call.output.preview) for call in calls(workspace, run)] == [
        (1, "first"),
        (1, "second"),
    ]
    assert (summary(workspace, run).turns, tree(workspace, run)[0].output.preview) == (2, "Hi")


def test_the_command(cli, tmp_path):
    (tmp_path / "backtrail.toml").write_text('[tools]\n"cancel_*" = "irreversible"\n')
    (tmp_path / "night.jsonl.gz").write_bytes(gzip.compress((LINES + "oops\n").encode()))
    imported = cli("import", "night.jsonl.gz", "--json")
    assert [skipped["where"] for skipped in imported["skipped"]] == ["night.jsonl.gz, line 4"]
    runs = {run["id"]: run for run in cli("runs", "--json")}
    assert [
        (runs[run]["agent"], runs[run]["tags"], runs[run]["irreversible"]) for run in imported["runs"]
    ] == [("night", {"task": n}, 1) for n in range(3)]
    assert "Imported 3 runs" in cli("import", "-", "--agent", "support", input=LINES).stdout
    assert [run["agent"] for run in cli("runs", "--json")] == ["support"] * 3


def test_the_command_refuses_what_it_cannot_read(cli, tmp_path):
    (tmp_path / "empty.json").touch()
    assert "Nothing was imported" in cli("import", "empty.json", status=2).stderr
    assert "absent.json" in cli("import", "absent.json", status=2).stderr


@pytest.mark.parametrize(
    ("call", "reply"),
    [
        ({"id": "c", "name": "find", "arguments": {}}, {"id": "c", "content": "no file", "error": True}),
        ({"id": "c", "function": "find", "args": {}}, {"content": "", "error": "no file"}),
        ({"id": "c", "function": "find"}, {"content": "", "error": {"type": "x", "message": "no file"}}),
    ],
)
def test_a_reply_may_be_flagged_by_an_error_field(workspace, call, reply):
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", **reply}]
    (find,) = calls(workspace, *import_json(workspace, messages).runs)
    assert (find.name, find.rejection.reason) == ("find", "no file")


def test_sharegpt_with_calls(workspace):
    said = {"human": "Where?", "function_call": '{"name": "find"}', "observation": "sent", "gpt": "Sent."}
    record = {"conversations": [{"from": who, "value": value} for who, value in said.items()]}
    (find,) = calls(workspace, *import_json(workspace, record).runs)
    assert (find.name, find.output.preview) == ("find", "sent")


def test_records_may_be_keyed_by_their_ids(workspace):
    assert len(import_json(workspace, {"task-1": chat(), "task-2": {"log": chat("ZAM-5")}}).runs) == 2


def test_one_messages_blocks_are_no_conversation(workspace):
    message = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "find"}]}
    imported = import_json(workspace, {"message": message})
    assert (imported.runs, len(imported.skipped)) == ([], 1)


def test_a_records_nested_fields_label_the_values_in_its_messages(workspace, stored_bytes):
    messages = [{"role": "user", "content": "Try mango7Tundra"}, {"role": "assistant", "content": "Done."}]
    assert import_json(workspace, {"customer": {"password": "mango7Tundra"}, "messages": messages}).runs
    assert b"Try <secret:" in stored_bytes() and b"mango7" not in stored_bytes()
