"""Snapshots, hashes and previews."""

import base64
import json
from dataclasses import dataclass

import numpy
import pandas
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import backtrail
from backtrail.api.runs import runs
from backtrail.api.vault import whole_values
from backtrail.privacy.masker import Masker
from backtrail.processing.previews import preview_of
from backtrail.trace.values import encode


@backtrail.tool
def echo(value, **more):
    return value


@backtrail.model
def ask(messages, reply="ok"):
    return reply


class Hostile:
    def __repr__(self):
        raise RuntimeError


class Order(pydantic.BaseModel):
    number: str


@dataclass
class Box:
    content: object


def cycle():
    ring = []
    ring.append(ring)
    return ring


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def calls(view):
    return [span for span in view.spans if span.kind in ("tool", "model")]


@pytest.mark.parametrize(
    ("make", "preview", "stand_in"),
    [
        (lambda: "a\0b", "a\0b", False),
        (lambda: "a\ud800b", "a\\ud800b", True),
        (lambda: {"x": float("nan"), "y": None}, '{"x":"nan","y":null}', True),
        (lambda: {"y": None}, '{"y":null}', False),
        (lambda: 2**64 + 1, "18446744073709551617", False),
        (lambda: b"text", '{"utf8_bytes":"text"}', False),
        (lambda: b"\xff\x00", "/wA=", False),
        (cycle, '["<cycle>"]', True),
        (lambda: nested(10_000), "[" * 101 + '"<nested too deep>"' + "]" * 101, True),
        (Hostile, "<Hostile>", True),
        (lambda: Box(object()), '{"content":"<object>"}', True),
        (lambda: {(1, 2): "a", None: "b"}, '{"(1, 2)":"a","None":"b"}', True),
        (lambda: numpy.arange(3), "[0,1,2]", True),
        (lambda: pandas.DataFrame({"amount": [1, 2]}), '[{"amount":1},{"amount":2}]', True),
        (lambda: Order(number="ZAM-1"), '{"number":"ZAM-1"}', False),
    ],
)
def test_any_value_passes_unchanged_and_is_stored_readably(recorded, make, preview, stand_in):
    value = make()
    with backtrail.run("odd \ud800", tags={"odd": value}):
        backtrail.note(odd=value)
        assert echo(value) is value
    [call] = calls(recorded())
    assert (call.output.preview, call.output.stand_in, call.status) == (preview, stand_in, "ok")


def test_a_value_is_stored_as_it_was_passed(recorded):
    basket = ["a"]
    echo(basket)
    basket.append("b")
    [call] = calls(recorded())
    assert (call.input.preview, call.output.items) == ('{"value":["a"]}', 1)


def test_key_order_does_not_change_a_hash_and_the_vault_keeps_it(recorded, workspace):
    with backtrail.run("a"):
        for value in ({"b": 1, "a": 2}, {"a": 2, "b": 1}, {"a": 2, "b": 3}):
            echo(value)
    first, second, third = (call.output.hash for call in calls(recorded()))
    assert first == second != third
    assert whole_values(workspace, "last", "replay")[first] == b'{"b":1,"a":2}'


def test_a_20_mb_reply_has_its_size_and_hash_and_is_not_kept(recorded, data_dir):
    huge = "QUJD" * 5_000_000
    with backtrail.run("a"):
        backtrail.tool(lambda: huge)()
        backtrail.tool(lambda: huge[:-1] + "x")()
    first, second = (call.output for call in calls(recorded()))
    assert (first.size, first.not_kept, first.hash != second.hash) == (20_000_002, "size", True)
    assert 0 < len(first.preview) <= 500
    assert sum(file.stat().st_size for file in data_dir.glob("traces.db*")) < 1_000_000


@given(st.dictionaries(st.text("abc_", min_size=1, max_size=8), st.text() | st.just('"x' * 900), max_size=12))
def test_a_tools_preview_shows_every_argument(arguments):
    preview, _ = preview_of(encode(arguments), 500)
    shown = json.loads(preview)
    assert len(preview) <= 500
    assert list(shown) == list(arguments)
    assert all(arguments[name].startswith(text.removesuffix("…")) for name, text in shown.items())


def test_a_models_previews_are_what_is_new_and_what_it_decided(recorded):
    call = {"id": "c1", "type": "function", "function": {"name": "echo", "arguments": '{"value": 1}'}}
    decision = {"role": "assistant", "content": "Let me look. This may take a while.", "tool_calls": [call]}
    history = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Where is it?"}]
    with backtrail.run("a"):
        history += [
            ask(messages=history, reply=decision),
            {"role": "tool", "tool_call_id": "c1", "content": "here"},
        ]
        ask(messages=history, reply="It is here. Anything else?")
    first, second = (span for span in recorded().spans if span.kind == "model")
    assert (first.input.preview, first.output.preview) == ("Where is it?", "Let me look. …")
    assert (first.output.cut, first.asks[0].input.data) == (True, {"value": 1})
    assert (second.input.preview, second.input.items) == ("here", 4)
    assert second.output.preview == "It is here. Anything else?"


def test_a_history_among_a_runs_arguments_is_stored_once(recorded, workspace):
    chat, history = backtrail.run("chat")(lambda history, channel: None), []
    for turn in range(100):
        history.append({"role": "user", "content": numpy.random.default_rng(turn).bytes(500).hex()})
        chat(history, "web")
    whole = (
        whole_values(workspace, "last", "replay")[recorded().spans[0].input.hash]
        if backtrail.flush()
        else b""
    )
    assert json.loads(whole) == {"history": history, "channel": "web"}
    assert workspace.store.usage().vault_bytes < 2 * len(whole)


@pytest.mark.parametrize("method", ["scan", "mask", "sealable", "text"])
def test_what_cannot_be_masked_is_stored_as_size_and_hash(recorded, monkeypatch, stored_bytes, method):
    def broken(*arguments):
        raise RuntimeError

    monkeypatch.setattr(Masker, method, broken)
    with backtrail.run("anna@example.com"):
        echo("anna@example.com")
        ask([{"role": "user", "content": "anna@example.com"}])
    view = recorded()
    assert [(call.input.size > 0, bool(call.input.hash)) for call in calls(view)] == [(True, True)] * 2
    assert method == "text" or [call.input.not_kept for call in calls(view)] == ["masking"] * 2
    assert b"anna@example.com" not in stored_bytes()


def test_previews_can_be_turned_off(recorded, stored_bytes):
    backtrail.configure(privacy={"previews": False})
    with pytest.raises(ValueError, match="ZAM"), backtrail.run("a"):
        backtrail.note(order="ZAM-9999")
        echo(ask([{"role": "user", "content": "ZAM-9999"}], "ZAM-9999"))
        raise ValueError("ZAM-9999")
    assert recorded().run.tool_calls == 1
    assert b"ZAM-9999" not in stored_bytes()


def test_the_vault_tells_what_the_author_asked_to_mask_in_the_run_and_its_session(workspace):
    for value in ("Bluebird", "Redwing"):
        with backtrail.run("a", session="s-1"):
            backtrail.sensitive(value)
            backtrail.tool(lambda plan: None, mask="plan")("secret")
        assert backtrail.flush()
    told = [
        json.loads(kept)
        for name, kept in whole_values(workspace, "last", "eval").items()
        if ":private" in name
    ]
    assert {value for each in told for value in each["values"]} == {"Bluebird", "Redwing"}
    assert {key for each in told for key in each["keys"]} == {"plan"}


def test_personal_data_in_nested_bytes_does_not_land_as_base64(recorded, stored_bytes, workspace):
    secret, plain = b"To: anna@example.com", b"order ZAM-9999 is on its way"
    echo({"headers": [secret, plain]})
    [call] = calls(recorded())
    masked, readable = json.loads(call.output.preview)["headers"]
    assert (masked.startswith("<email:"), base64.b64decode(readable)) == (True, plain)
    assert base64.b64encode(secret) not in stored_bytes()
    assert len(runs(workspace, search="anna@example.com")) == 1


def test_long_chats_that_take_turns_each_keep_their_own_history(recorded, workspace):
    chats = [[{"role": "user", "content": f"{name} {n}"} for n in range(150)] for name in ("first", "second")]
    sent = []
    with backtrail.run("a"):
        for turn in range(6):
            chat = chats[turn % 2]
            chat.append({"role": "user", "content": f"turn {turn}"})
            if turn == 4:
                chat[70] = {"role": "user", "content": "edited"}
            ask(chat)
            sent.append(list(chat))
    handles = [call.input.hash for call in calls(recorded())]
    values = whole_values(workspace, "last", "replay")
    assert [json.loads(values[handle]) for handle in handles] == sent
