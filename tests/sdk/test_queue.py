"""The SDK's queue under pressure."""

from collections import Counter, defaultdict
from random import Random

import pytest

from backtrail.sdk.queue import SpanQueue
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import RunInfo
from backtrail.trace.values import encode
from backtrail.worker.chats import ChatTable
from backtrail.worker.protocol import decode_frame


def call(output=None, *, run="a" * 32, kind="tool", **fields):
    return RawSpan(run=run, id="b" * 16, kind=kind, name="t", output=encode(output), **fields)


def joined(history):
    return b"[%b]" % b",".join(history) if isinstance(history, list) else history


def sent(queue, spans):
    """Return the spans and the losses as the worker would receive them."""
    queue.acknowledge(queue.last_number)
    for span in spans:
        queue.pending.append(span)
        queue.pending_bytes += len(span.input or b"") + len(span.output)
        if queue.pending_bytes > queue.frame_bytes:
            queue.make_frame([])
    queue.make_frame([])
    queue.report_losses()
    chats = ChatTable()
    frames = [decode_frame(frame.body, chats) for frame in queue.frames]
    losses = sum((Counter(frame.losses) for frame in frames), Counter())
    return [span for frame in frames for span in frame.spans], losses


def test_under_pressure_whole_values_go_first_then_previews_then_spans():
    reply = b'"%b"' % (b"word, " * 2000)
    spans = [RawSpan(run="r", id="s", kind="tool", name="t", output=reply) for _ in range(400)]
    received, losses = sent(SpanQueue(200_000), spans)
    kept = [span.output for span in received]
    stages = [
        "whole" if type(value) is bytes else "preview" if value.preview else "figures" for value in kept
    ]
    assert list(dict.fromkeys(stages)) == ["whole", "preview", "figures"]
    assert {value.size for value in kept if type(value) is not bytes} == {len(reply)}
    assert losses == {
        "values_queue_full": stages.count("preview"),
        "previews_queue_full": stages.count("figures"),
        "spans_queue_full": 400 - len(kept),
    }


def test_a_burst_of_chats_takes_little_room_and_comes_out_whole():
    queue, chats, inputs = SpanQueue(384 * 2**20), ([], []), []
    for turn in range(300):
        for number, chat in enumerate(chats):
            chat.append({"role": "user", "content": f"{number} {turn} " * 60})
            inputs.append(encode(chat[1:] if turn == 200 else chat))
    received, losses = sent(queue, [call(kind="model", input=given) for given in inputs])
    assert sum(map(len, inputs)) > 30_000_000 > 3_000_000 > queue.bytes
    assert ([joined(span.input) for span in received], losses) == (inputs, {})


def test_chats_come_out_whole_through_lost_connections_and_more_chats_than_are_remembered():
    random = Random(1)
    queue, table, chats, expected, received = SpanQueue(2**28), ChatTable(), defaultdict(list), {}, {}
    for turn in range(1500):
        number = random.choice([0, 1, random.randrange(60)])
        chat = chats[number]
        chat.append(f"{turn} " * (10 if chat else 2000))
        if random.random() < 0.2:
            chat[random.choice([-1, -min(3, len(chat)), random.randrange(len(chat))])] += "changed"
        expected[turn] = encode(chat)
        queue.pending.append(call(kind="model", input=encode(chat), run=str(number), order=turn))
        if random.random() < 0.5:
            queue.make_frame([])
        if random.random() < 0.03:
            queue.rewind()
            table = ChatTable()
        while queue.unsent and random.random() < 0.6:
            frame = queue.unsent.popleft()
            spans = decode_frame(frame.body, table).spans
            received |= {span.order: joined(span.input) for span in spans}
            assert all(received[span.order] == expected[span.order] for span in spans)
            if random.random() < 0.3:
                queue.acknowledge(frame.number)
    assert len(received) > 1400
    assert len(table) <= 32


def test_confidential_calls_stay_within_the_bound_and_what_follows_a_lost_one_keeps_no_values():
    queue, session = SpanQueue(100_000), RunInfo(session="s")
    assert len(sent(queue, [call("x" * 10_000, confidential=True, info=session) for _ in range(50)])[0]) == 10
    later, _ = sent(queue, [call("quoted"), call("quoted", run="c" * 32, info=session)])
    assert [(span.output.preview, span.output.not_kept) for span in later] == [("", "confidential")] * 2


def test_a_dropped_value_shows_nothing_under_the_keys_that_a_tool_masks(workspace, stored_bytes):
    [span], _ = sent(SpanQueue(4000), [call({"nick": "sneakyfox", "text": "word " * 1000}, mask=("nick",))])
    workspace.pipeline.write([span])
    assert span.output.not_kept == "pressure"
    assert b"sneakyfox" not in stored_bytes()


@pytest.mark.parametrize("inside", [6, 14, 22])
def test_no_part_survives_of_a_value_that_the_cut_under_pressure_splits(workspace, inside):
    key = "sk-" + "aB3x" * 275  # masked, it is short, which brings the head's end into view
    text = f"{key} {'so ' * 200}"[: 1500 - inside] + " PL61 1090 1014 0000 0712 1981 2874" + " word" * 500
    workspace.pipeline.write(sent(SpanQueue(4000), [call(text)])[0])
    (span,) = workspace.store.spans("a" * 32)
    assert span.output.preview.startswith("<secret:")
    assert "PL61" not in span.output.preview
