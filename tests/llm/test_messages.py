import json
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backtrail.llm.messages import (
    Message,
    MessageCall,
    MessageResult,
    is_history,
    read_message,
    read_reply,
)
from backtrail.llm.pairing import pair_results
from backtrail.llm.tool_results import rejection_in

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


STOCK = {"name": "stock", "arguments": {"sku": "A1"}}
EXCHANGES = {
    "gemini": [
        {"role": "model", "parts": [{"functionCall": {"name": "stock", "args": {"sku": "A1"}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "stock", "response": {"left": 4}}}]},
    ],
    "converse": [
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": "c", "name": "stock", "input": {"sku": "A1"}}}],
        },
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": [{"json": {"left": 4}}]}}]},
    ],
    "hermes": [
        {"from": "gpt", "value": f"<tool_call>\n{STOCK}\n</tool_call>"},
        {
            "from": "tool",
            "value": '<tool_response>\n{"name": "stock", "content": {"left": 4}}\n</tool_response>',
        },
    ],
    "typed parts": [
        {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(STOCK)}]},
        {"role": "tool", "content": [{"type": "text", "value": '{"left": 4}'}]},
    ],
    "mcp": [
        {"role": "assistant", "tool_calls": [{"id": "c", "function": STOCK}]},
        {
            "role": "tool",
            "tool_call_id": "c",
            "content": json.dumps({"content": [{"type": "text", "text": '{"left": 4}'}], "isError": False}),
        },
    ],
    "an unknown item type": [
        {"type": "stock_call", "call_id": "c", "sku": "A1"},
        {"type": "stock_call_output", "call_id": "c", "output": '{"left": 4}'},
    ],
}


@pytest.mark.parametrize("source", EXCHANGES)
def test_a_call_and_its_result_are_read_and_paired(source):
    assert is_history(EXCHANGES[source])
    messages = [read_message(item) for item in EXCHANGES[source]]
    [(call, result)] = pair_results(messages)
    assert [(message.role, message.text) for message in messages] == [("assistant", ""), ("tool", "")]
    assert (call.name, call.arguments, result.content) == ("stock", {"sku": "A1"}, {"left": 4})
    assert not result.is_error


def test_pydantic_ais_own_messages_are_read():
    from pydantic_ai import messages as ai

    history = [
        ai.ModelRequest([ai.SystemPromptPart("Be brief."), ai.UserPromptPart("Is A1 in stock?")]),
        ai.ModelResponse([ai.ThinkingPart("Hm."), ai.ToolCallPart("stock", '{"sku": "A1"}', "c")]),
        ai.ModelRequest([ai.ToolReturnPart("stock", "no such item", "c", outcome="failed")]),
        ai.ModelResponse([ai.TextPart("No.")]),
    ]
    read = [read_message(item) for item in json.loads(ai.ModelMessagesTypeAdapter.dump_json(history))]
    assert [(each.role, each.text) for each in read] == [
        ("user", "Is A1 in stock?"),
        ("assistant", ""),
        ("tool", ""),
        ("assistant", "No."),
    ]
    [(call, result)] = pair_results(read)
    assert (read[0].system, call.arguments, result.is_error) == ("Be brief.", {"sku": "A1"}, True)


def test_no_item_of_the_responses_api_is_taken_for_an_answer():
    from openai.types.responses import ResponseOutputItem

    for model in get_args(get_args(ResponseOutputItem)[0]):
        [kind] = get_args(model.model_fields["type"].annotation)
        item = {name: "x" for name, field in model.model_fields.items() if field.is_required()}
        item |= {"type": kind} | ({"role": "assistant", "content": []} if kind == "message" else {})
        reply = read_reply([item])
        assert is_history([item]), kind
        assert reply.text == "", kind
        is_call = kind.endswith("_call") or kind in ("program", "mcp_approval_request")
        assert len(reply.calls + reply.hosted_calls) == is_call, kind


def test_reused_and_missing_call_ids_pair_with_the_latest_turn_in_order():
    def turn(*ids):
        return Message("assistant", calls=[MessageCall(id_, "find", place) for place, id_ in enumerate(ids)])

    def results(*ids):
        return Message("tool", results=[MessageResult(id_, None, None) for id_ in ids])

    history = [
        turn("a"),
        turn(),
        results(),
        turn("b", "a"),
        results("a", "b"),
        turn(None, None),
        results(None, None),
    ]
    assert [call.arguments for call, _ in pair_results(history)] == [1, 0, 0, 1]
    assert pair_results([turn("a"), results("b")]) == []


@pytest.mark.parametrize(
    "output", [{"type": "program", "code": "x = 1"}, {"type": "phone_call", "name": "Dentist"}]
)
def test_structured_output_that_resembles_an_item_is_the_answer(output):
    reply = read_reply(output)
    assert (json.loads(reply.text), reply.calls, reply.hosted_calls) == (output, [], [])
