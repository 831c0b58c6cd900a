"""The answer of a run that streams is the same in every framing, however its text is cut into tokens."""

import json
from datetime import UTC, datetime
from itertools import accumulate, chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk

from backtrail.integrations.streamed_answers import StreamedAnswer
from backtrail.trace.raw import RawSpan

TEXT = "The refund of order 1041 was approved."


def sse(data):
    return f"data: {json.dumps(data)}\n\n"


def answer_of(items, turns=()):
    stream = StreamedAnswer()
    for item in items:
        stream.add(item)
    return stream.answer(turns)


def sliced(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


EACH_TOKEN = {
    "events": lambda t: [f"data: {t}\n\n"],
    "events as bytes": lambda t: [f"event: token\r\n{sse({'content': t})}".encode()],
    "events without blank lines": lambda t: [f"data: {t}\n"],
    "a line at a time": lambda t: ["id: 7\n", "event: token\n", sse({"text": t})],
    "keep-alive comments": lambda t: [": keep-alive\n\n", sse({"text": t})],
    "events of HTML": lambda t: [f'data: <span class="t">{t}</span>\n\n'],
    "events of reprs": lambda t: [f"data: { {'token': t} }\n\n"],
    "a key of its own": lambda t: [sse({"answer": t}), "event: tick\ndata: {}\n\n"],
    "a key of its own and ids": lambda t: [sse({"answer": t, "conversation_id": "c-1", "done": False})],
    "Vercel's data stream": lambda t: [f"0:{json.dumps(t)}\n", 'c:{"argsTextDelta":"pin"}\n'],
    "statuses between": lambda t: [sse({"type": "status", "content": "Busy"}), sse({"content": t})],
    "JSON lines": lambda t: [json.dumps({"type": "token", "delta": t}) + "\n"],
    "sse-starlette": lambda t: [{"event": "message", "data": t}],
    "pairs": lambda t: [("token", t), ("custom", "Searching")],
    "LangChain's text": lambda t: [AIMessage(t).text],
    "LangChain's text under a key": lambda t: [{"token": AIMessage(t).text}],
    "LangChain's blocks": lambda t: [sse({"type": "ai", "content": [{"type": "text", "text": t}]})],
    "LangGraph": lambda t: [(AIMessageChunk(t), {"langgraph_checkpoint_ns": "a:1"})],
    "OpenAI": lambda t: [sse({"choices": [{"delta": {"content": t}}]})],
    "Anthropic": lambda t: [sse({"type": "content_block_delta", "delta": {"text": t}})],
    "Responses": lambda t: [
        sse({"type": "response.function_call_arguments.delta", "delta": "pin"}),
        sse({"type": "response.output_text.delta", "delta": t}),
    ],
    "Pydantic AI": lambda t: [
        sse({"event_kind": "part_delta", "delta": {"part_delta_kind": "tool_call", "args_delta": "pin"}}),
        sse({"event_kind": "part_delta", "delta": {"part_delta_kind": "text", "content_delta": t}}),
    ],
}


@pytest.mark.parametrize("size", [1, 4, 100])
@pytest.mark.parametrize("framing", EACH_TOKEN)
def test_the_answer_is_the_text_of_the_tokens(framing, size):
    assert answer_of(chain.from_iterable(map(EACH_TOKEN[framing], sliced(TEXT, size)))) == TEXT


@pytest.mark.parametrize("size", [26, 27, 28, 29, 30, 64])
def test_a_proxy_may_cut_events_anywhere(size):
    body = "".join(sse({"content": token}) for token in sliced(TEXT, 4)) + "data: [DONE]\n\n"
    assert answer_of(sliced(body.encode(), size + 2)) == TEXT


def test_a_node_with_tool_in_its_name_is_no_aside():
    chunks = [{"node": "router", "content": "Billing. "}, {"node": "tool_calling_llm", "content": TEXT}]
    assert answer_of(map(sse, chunks)) == f"Billing. {TEXT}"


def test_an_event_that_repeats_the_whole_text_adds_nothing():
    tokens = [sse({"type": "text.delta", "delta": token}) for token in sliced(TEXT, 4)]
    assert answer_of([*tokens, sse({"type": "text.done", "text": TEXT})]) == TEXT
    assert answer_of([sse({"answer": text}) for text in (*sliced(TEXT, 4), TEXT)]) == TEXT


@pytest.mark.parametrize("frame", [sse, lambda data: json.dumps(data) + "\n"])
def test_a_structured_output_is_its_last_version(frame):
    versions = [{"city": "Lisbon", "steps": ["Checked", text]} for text in accumulate(sliced(TEXT, 4))]
    assert answer_of(map(frame, [{}, {"city": "Lis", "steps": []}, *versions])) == versions[-1]
    assert answer_of(versions) == versions[-1:]


def test_results_are_kept_where_no_text_is_streamed():
    status, results = sse({"type": "status", "content": "Searching"}), [{"order": 1}, {"order": 2}]
    assert answer_of([status, *map(sse, results)]) == results
    assert answer_of([status]) == "Searching"


@pytest.mark.parametrize(
    "items", [["data: ", "a"], [{"rows": 3}], ["Options", ":\n\n", "a"], ["kind: a\n", "data:\n"]]
)
def test_other_items_are_left_as_they_are(items):
    assert answer_of(items) is None


def turns_with(*replies):
    call = {"run": "r", "kind": "model", "name": "m", "started_at": datetime.now(UTC), "duration_s": 1}
    return [RawSpan(id=reply, output=json.dumps(reply).encode(), **call) for reply in replies]


@pytest.mark.parametrize(
    "frame",
    [
        *(frame.format for frame in ("{}\n", "<span>{}</span>", "data: Delta(text={!r}, id='e')\n\n")),
        lambda token: sse({"event": [str(AIMessageChunk(token))]}),
        lambda token: sse({"said": token, "progress": len(token)}),
    ],
)
def test_a_reply_is_found_in_a_framing_that_is_not_known(frame):
    reply = "We've sent Zoë's \"refund\" of €12.50.\nIt is on its way."
    pieces = list(map(frame, sliced(reply, 4)))
    assert answer_of(pieces, turns_with("Let me look.", reply)) == reply
    assert answer_of(pieces, turns_with("Quite another reply")) == answer_of(pieces)


def test_a_reply_to_which_the_handler_adds_something_is_kept_as_sent():
    tokens = [*sliced(TEXT[:20], 4), "[1]", *sliced(TEXT[20:], 4)]
    assert answer_of([sse({"content": token}) for token in tokens], turns_with(TEXT)) == "".join(tokens)


@pytest.mark.parametrize(
    "other",
    [
        sse({"role": "user", "content": "Where is it?"}),
        sse({"type": "human", "content": "Where is it?"}),
        sse({"type": "start", "message": "Processing your request"}),
        sse({"type": "session", "content": "th-123"}),
        sse({"type": "done", "content": "[DONE]"}),
        "event: end\ndata: Stream finished\n\n",
    ],
)
def test_the_question_and_control_events_are_no_part_of_the_answer(other):
    assert answer_of([other, *(sse({"content": token}) for token in sliced(TEXT, 4)), other]) == TEXT


def test_the_tokens_of_parallel_calls_are_sorted_back_into_their_replies():
    replies = [TEXT, "The parcel left our depot this morning"]
    turns = turns_with(*replies)
    tokens = list(chain.from_iterable(zip(*(sliced(reply, 4) for reply in replies), strict=True)))
    assert answer_of(tokens, turns) == "\n".join(replies)
    assert answer_of([sse({"content": TEXT.upper()})], turns) == TEXT.upper()


_KEYS = st.sampled_from(
    [
        "content",
        "delta",
        "data",
        "event",
        "type",
        "run_id",
        "choices",
        "messages",
        "event_kind",
        "part",
        "text",
    ]
)
_JSON = st.recursive(
    st.none()
    | st.integers()
    | st.sampled_from(["", "a", "on_chat_model_stream", "part_start", "{'a': {[]}}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(_JSON | _JSON.map(sse) | _JSON.map("data: {}\n\n".format), max_size=3))
def test_a_token_is_kept_after_any_other_events(items):
    assert TEXT in answer_of([sse({}), *items, sse({"type": "last", "content": TEXT})])
