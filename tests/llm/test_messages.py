import pytest
from hypothesis import given
from hypothesis import strategies as st

from backtrail.llm.messages import (
    MessageCall,
    MessageResult,
    is_history,
    read_message,
    read_reply,
    rejection_in,
)

ARGUMENTS = {"order": "ZAM-1"}
AS_TEXT = '{"order": "ZAM-1"}'
OPENAI = {
    "role": "assistant",
    "content": "Hi",
    "tool_calls": [{"id": "c", "function": {"name": "find", "arguments": AS_TEXT}}],
}
LANGCHAIN = {"content": "Hi", "tool_calls": [{"id": "c", "name": "find", "args": ARGUMENTS}]}


def said(role, key, *parts):
    return {"role": role, key: list(parts)}


@pytest.mark.parametrize(
    "output",
    [
        OPENAI,
        {"id": "r", "choices": [{"index": 0, "message": OPENAI}]},
        {"model": "qwen3", "done": True, "message": OPENAI},
        {
            "output": [
                {"type": "reasoning"},
                said("assistant", "content", {"type": "output_text", "text": "Hi"}),
                {"type": "function_call", "id": "fc", "call_id": "c", "name": "find", "arguments": AS_TEXT},
            ]
        },
        said(
            "assistant",
            "content",
            {"type": "text", "text": "Hi"},
            {"type": "tool_use", "id": "c", "name": "find", "input": ARGUMENTS},
        ),
        [
            said(
                "assistant",
                "parts",
                {"type": "text", "content": "Hi"},
                {"type": "tool_call", "id": "c", "name": "find", "arguments": AS_TEXT},
            )
        ],
        {
            "candidates": [
                {
                    "content": said(
                        "model",
                        "parts",
                        {"text": "Hi"},
                        {"functionCall": {"id": "c", "name": "find", "args": ARGUMENTS}},
                    )
                }
            ]
        },
        {
            "output": {
                "message": said(
                    "assistant",
                    "content",
                    {"text": "Hi"},
                    {"toolUse": {"toolUseId": "c", "name": "find", "input": ARGUMENTS}},
                )
            }
        },
        said(
            "assistant",
            "content",
            {"type": "text", "text": "Hi"},
            {"type": "tool-call", "toolCallId": "c", "toolName": "find", "input": ARGUMENTS},
        ),
        {"type": "ai", "data": LANGCHAIN},
        {
            "generations": [
                [{"text": "", "message": {"type": "constructor", "id": ["AIMessage"], "kwargs": LANGCHAIN}}]
            ]
        },
    ],
)
def test_a_reply_reads_the_same_in_every_format(output):
    reply = read_reply(output)
    assert (reply.role, reply.text, reply.calls) == ("assistant", "Hi", [MessageCall("c", "find", ARGUMENTS)])


@pytest.mark.parametrize(
    "item",
    [
        {"role": "tool", "tool_call_id": "c", "content": AS_TEXT},
        {"type": "function_call_output", "call_id": "c", "output": AS_TEXT},
        said(
            "user",
            "content",
            {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": AS_TEXT}]},
        ),
        said("user", "parts", {"type": "tool_call_response", "id": "c", "response": ARGUMENTS}),
        said("user", "parts", {"function_response": {"id": "c", "response": ARGUMENTS}}),
        said(
            "tool",
            "content",
            {"type": "tool-result", "toolCallId": "c", "output": {"type": "json", "value": ARGUMENTS}},
        ),
        {"type": "tool", "data": {"tool_call_id": "c", "content": AS_TEXT}},
    ],
)
def test_a_tools_result_reads_the_same_in_every_format(item):
    message = read_message(item)
    assert (message.role, message.results) == ("tool", [MessageResult("c", None, ARGUMENTS)])


def test_plain_and_structured_replies():
    assert read_reply("Hi").text == "Hi"
    assert read_reply({"label": "spam"}).text == '{"label":"spam"}'
    assert not is_history([{"name": "Ada", "role": "admin"}])


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ("Error: flight HAT030 not available on date 2024-05-13", "flight # not available on date #"),
        ("Error: user 'mia li' can't pay 12.50", "user # can't pay #"),
        ("Error", "error"),
        ("Errors found: none", None),
        ({"error": None}, None),
    ],
)
def test_a_rejections_kind_is_its_reason_with_numbers_and_ids_blanked(content, kind):
    rejection = rejection_in(MessageResult(None, None, content))
    assert (rejection and rejection.kind) == kind


KEYS = "role type content parts tool_calls function message choices output data id value text functionCall"
WORDS = st.sampled_from([*KEYS.split(), "tool", "assistant", "constructor", "tool_use", "tool_result"])
ANYTHING = st.recursive(
    st.none() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner),
)


@given(ANYTHING)
def test_any_value_reads_as_some_message(value):
    for message in (read_message(value), read_reply(value)):
        assert type(message.text) is str
        assert all(type(call.name) is str for call in message.calls)
