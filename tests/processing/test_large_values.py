import re

import pytest

from backtrail.api.audit import audit_show, open_arguments
from backtrail.api.runs import runs
from backtrail.api.vault import reveal
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.processing import large_values, value_parser
from backtrail.trace.values import canonical, encode
from tests.ingest.reading import calls, import_json, tree
from tests.processing import test_remasking

ROWS = [{"order": n, "note": "zażółć " * 9} for n in range(4000)]
TABLE = "order,first_name,note\n" + "".join(f"{n},,{'was shipped ' * 9}\n" for n in range(4000))


@pytest.mark.parametrize(
    "reply",
    [
        {"rows": [*ROWS, {"first_name": "Zorblat"}], "contact": "ewa@firma.pl"},
        f"{TABLE}4000,Zorblat,ewa@firma.pl\n",
    ],
    ids=["json", "table"],
)
@pytest.mark.parametrize("limit", ["value_parser.VAULT_LIMIT", "large_values.MAX_MATCHES"])
def test_a_name_at_the_end_of_a_huge_reply_is_masked_elsewhere(
    workspace, monkeypatch, stored_bytes, reply, limit
):
    monkeypatch.setattr(f"backtrail.processing.{limit}", 2**18 if "VAULT" in limit else 0)
    monkeypatch.setattr(large_values, "_ALWAYS_WHOLE", 2**18)
    monkeypatch.setattr(large_values, "_PIECE_BYTES", 2**16)
    messages = [
        {"role": "assistant", "tool_calls": [{"id": "c", "name": "export"}]},
        {"role": "tool", "tool_call_id": "c", "content": reply},
        {"role": "assistant", "content": "The last order is for Zorblat."},
    ]
    (run,) = import_json(workspace, messages).runs
    (call,) = calls(workspace, run)
    assert (call.output.size, call.output.not_kept) == (len(canonical(reply)), "size")
    assert "order" in call.output.preview[:20] and "is for <name:" in tree(workspace, run)[0].output.preview
    assert b"Zorblat" not in stored_bytes() and b"firma.pl" not in stored_bytes()


@pytest.mark.parametrize("filler", ["zażółć gęślą ", "ż"])
def test_large_audited_arguments_are_sealed_whole_but_for_credentials(workspace, monkeypatch, filler):
    monkeypatch.setattr(value_parser, "VAULT_LIMIT", 100)
    monkeypatch.setattr(large_values, "_PIECE_BYTES", 1001)
    key = "sk-proj-Zq12KeyAbCdEf1234567890abcdefGH"
    body = "".join(f"{filler * (n * 7 % 400)} {key} " for n in range(100)) + "last@example.com"
    workspace.pipeline.write([test_remasking.span("1" * 32, {"body": body}, effect="write")])
    sealed = open_arguments(workspace, audit_show(workspace, "1" * 32)[0])["body"]
    assert PSEUDONYM.sub(key, sealed) == body and key not in sealed


def test_a_table_of_thousands_of_people_is_masked_indexed_and_sealed(workspace, stored_bytes):
    people = "".join(f"{n},user{n}@example.com,pw{n}Xq-tulip\n" for n in range(3000))
    reply = f"id,email,password\n{people}\nAsk zorvath about it."
    workspace.pipeline.write(
        [
            test_remasking.span("1" * 32, {"first_name": "Zorvath"}),
            test_remasking.span("1" * 32, {}, output=encode(reply)),
        ]
    )
    (sealed,) = [each.output for each in reveal(workspace, "1" * 32) if each.output]
    assert PSEUDONYM.sub("pw", sealed) == re.sub(r"pw\d+Xq-tulip", "pw", reply)
    assert len(runs(workspace, search="user2999@example.com")) == 1
    assert b"@example.com" not in stored_bytes() and b"tulip" not in stored_bytes()


@pytest.mark.parametrize("limit", ["MAX_BYTES", "_LARGEST_CHAT"])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_history_past_the_limit_keeps_its_preview_and_teaches_its_names(
    workspace, monkeypatch, stored_bytes, limit, as_list
):
    monkeypatch.setattr(value_parser, limit, 100)
    history = [
        {"role": "user", "content": "Where is the order for ewa@firma.pl? " * 3},
        {"role": "user", "content": '{"first_name": "Zorblat"}'},
    ]
    call = test_remasking.span("1" * 32, history, kind="model", output=encode("It is with Zorblat."))
    call.input = list(map(encode, history)) if as_list else call.input
    (stored,) = workspace.pipeline.write([call])
    assert stored.input.not_kept == "size" and "Where is the order for <email:" in stored.input.preview
    assert stored.output.preview.startswith("It is with <name:")
    assert b"Zorblat" not in stored_bytes() and b"firma.pl" not in stored_bytes()


def test_a_figure_past_the_searched_part_of_a_reply_is_not_called_unsourced(workspace):
    def sources(filler):
        messages = [
            {"role": "assistant", "tool_calls": [{"id": "c", "name": "export"}]},
            {"role": "tool", "tool_call_id": "c", "content": f"ZAM-1111 {'-' * filler} ZAM-2222"},
            {"role": "assistant", "content": "They are ZAM-1111, ZAM-2222 and ZAM-3333."},
        ]
        (run,) = import_json(workspace, messages).runs
        return [each.origin for span in workspace.store.spans(run) for each in span.sources or ()]

    assert (sources(10), sources(2_000_000)) == (["tool", "tool", "nowhere"], ["tool"])


def test_a_very_large_run_keeps_short_previews_and_whole_values(workspace, monkeypatch):
    monkeypatch.setattr("backtrail.processing.spans._RUN_BYTES", 3000)
    calls = [test_remasking.span("1" * 32, {"note": f"{n} {'was shipped ' * 80}"}, order=n) for n in range(9)]
    first, *_, last = (each.input for each in workspace.pipeline.write(calls))
    assert (first.cut, last.cut) == (False, True) and last.data["note"].startswith("8 was shipped")
    assert len(last.preview) < 100 and len(first.preview) > 900
    assert all(len(each.input["note"]) > 900 for each in reveal(workspace, "1" * 32) if each.input)
