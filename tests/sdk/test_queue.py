"""The writer's queue under pressure."""

import pytest

from backtrail.sdk.queue import SpanQueue
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import RunInfo
from backtrail.trace.values import encode


def call(output=None, *, run="a" * 32, kind="tool", **fields):
    return RawSpan(run=run, id="b" * 16, kind=kind, name="t", output=encode(output), **fields)


def drained(backlog):
    return [span for batch in iter(backlog.take, []) for span in batch]


def test_under_pressure_whole_values_go_first_then_previews_then_spans():
    backlog = SpanQueue(200_000)
    reply = b'"%b"' % (b"word, " * 2000)
    spans = [RawSpan(run="r", id="s", kind="tool", name="t", output=reply) for _ in range(200)]
    kept = [span.output for span in spans if backlog.add(span)]
    stages = [
        "whole" if type(value) is bytes else "preview" if value.preview else "figures" for value in kept
    ]
    assert list(dict.fromkeys(stages)) == ["whole", "preview", "figures"]
    assert {value.size for value in kept if type(value) is not bytes} == {len(reply)}
    assert backlog.losses == {
        "values_queue_full": stages.count("preview"),
        "previews_queue_full": stages.count("figures"),
        "spans_queue_full": 200 - len(kept),
    }


def test_a_burst_of_chats_takes_the_room_of_their_new_messages_and_comes_out_whole():
    backlog, chats, sent = SpanQueue(2_000_000), ([], []), []
    for turn in range(300):
        for number, chat in enumerate(chats):
            chat.append({"role": "user", "content": f"{number} {turn} " * 60})
            sent.append(encode(chat[1:] if turn == 200 else chat))
            backlog.add(call(kind="model", input=sent[-1]))
    assert sum(map(len, sent)) > 30_000_000
    assert ([span.input for span in drained(backlog)], backlog.losses) == (sent, {})


def test_confidential_calls_stay_within_the_bound_and_what_follows_a_lost_one_keeps_no_values():
    backlog, session = SpanQueue(100_000), RunInfo(session="s")
    kept = sum(backlog.add(call("x" * 10_000, confidential=True, info=session)) for _ in range(50))
    assert kept == len(drained(backlog)) == 10
    for later in (call("quoted"), call("quoted", run="c" * 32, info=session)):
        backlog.add(later)
        assert (later.output.preview, later.output.not_kept) == ("", "pressure")


def test_a_value_given_up_shows_nothing_under_the_keys_that_a_tool_masks(workspace, stored_bytes):
    backlog, span = SpanQueue(4000), call({"nick": "sneakyfox", "text": "word " * 1000}, mask=("nick",))
    backlog.add(span)
    workspace.pipeline.write(backlog.take())
    assert span.output.not_kept == "pressure"
    assert b"sneakyfox" not in stored_bytes()


@pytest.mark.parametrize("inside", [6, 14, 22])
def test_no_part_survives_of_a_value_that_the_cut_under_pressure_splits(workspace, inside):
    key = "sk-" + "aB3x" * 275  # masked, it is short, which brings the head's end into view
    text = f"{key} {'so ' * 200}"[: 1500 - inside] + " PL61 1090 1014 0000 0712 1981 2874" + " word" * 500
    backlog = SpanQueue(4000)
    backlog.add(call(text))
    workspace.pipeline.write(backlog.take())
    (span,) = workspace.store.spans("a" * 32)
    assert span.output.preview.startswith("<secret:")
    assert "PL61" not in span.output.preview
