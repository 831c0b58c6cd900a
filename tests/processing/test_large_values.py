import pytest

from backtrail.processing import large_values
from backtrail.trace.values import canonical
from tests.ingest.reading import calls, import_json, tree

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
