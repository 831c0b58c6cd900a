import pytest

from backtrail.api.audit import audit_show, open_arguments
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.processing import large_values
from backtrail.trace.values import canonical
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
@pytest.mark.parametrize("limit", ["VAULT_LIMIT", "MAX_MATCHES"])
def test_a_name_at_the_end_of_a_huge_reply_is_masked_elsewhere(
    workspace, monkeypatch, stored_bytes, reply, limit
):
    monkeypatch.setattr(large_values, limit, 0)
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
    for name, size in (("_ALWAYS_WHOLE", 100), ("VAULT_LIMIT", 100), ("_PIECE_BYTES", 1001)):
        monkeypatch.setattr(large_values, name, size)
    key = "sk-proj-Zq12KeyAbCdEf1234567890abcdefGH"
    body = "".join(f"{filler * (n * 7 % 400)} {key} " for n in range(100)) + "last@example.com"
    workspace.pipeline.write([test_remasking.span("1" * 32, {"body": body}, effect="write")])
    sealed = open_arguments(workspace, audit_show(workspace, "1" * 32)[0])["body"]
    assert PSEUDONYM.sub(key, sealed) == body and key not in sealed
