"""Reads chats in the envelopes of tau2-bench's results, Inspect's logs and Bedrock's invocation logs."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.files import chats
from backtrail.ingest.files.conversations import Conversation, model_fields, time_in
from backtrail.ingest.files.records import Record
from backtrail.ingest.payloads import scalars
from backtrail.ingest.span_data import Unreadable
from backtrail.llm.messages import is_history, parse_embedded_json
from backtrail.llm.providers import whole_response
from backtrail.llm.usage import count, read_usage
from backtrail.trace.records import Stop
from backtrail.trace.values import as_dict, objects

_NO_MESSAGES = "it has no list of chat messages"
_TAU2_MESSAGE = ("role", "content", "tool_calls", "id", "error", "requestor", "timestamp")
_INSPECT_LIMITS: dict[str | None, Stop] = {
    "message": "turns",
    **dict.fromkeys(("token", "cost", "context"), "budget"),
    **dict.fromkeys(("time", "working"), "timeout"),
    "operator": "cancelled",
}
_MODEL_ARN = re.compile(r"^arn:.*:(?:foundation-model|inference-profile)/")
_BEDROCK_COUNTS = {
    "inputTokens": "inputTokenCount",
    "outputTokens": "outputTokenCount",
    "cacheReadInputTokens": "cacheReadInputTokenCount",
    "cacheWriteInputTokens": "cacheWriteInputTokenCount",
}


def is_tau2(record: dict[str, Any]) -> bool:
    simulations = objects(record.get("simulations")) or [record]
    return simulations[0].keys() >= {"id", "task_id", "termination_reason", "messages"}


def read_tau2(record: dict[str, Any]) -> Iterator[Record]:
    """Yield a run for each simulation. The tasks are only their scripts."""
    info = as_dict(record.get("info"))
    about = present(
        model=as_dict(info.get("agent_info")).get("llm"),
        system_prompt=as_dict(info.get("environment_info")).get("policy"),
    )
    for number, simulation in enumerate(objects(record.get("simulations")) or [record], 1):
        yield Record(f"simulation {number}", _simulation(simulation, about))


def _simulation(simulation: dict[str, Any], about: dict[str, Any]) -> Conversation | Unreadable:
    written = [
        each
        for message in objects(simulation.get("messages"))
        for each in objects(message.get("tool_messages")) or [message]
    ]
    messages = [{field: message[field] for field in _TAU2_MESSAGE if field in message} for message in written]
    if not is_history(messages):
        return Unreadable(_NO_MESSAGES)
    chat = chats.conversation_of(messages, about | simulation, identity=simulation)
    reward = present(reward=as_dict(simulation.get("reward_info")).get("reward"))
    chat.tags = scalars(simulation | reward, chats.MAX_TAGS, chats.MAX_TAG_CHARS)
    for entry, message in zip(chat.entries[-len(written) :], written, strict=True):
        entry.fields = model_fields(message) | model_fields(message.get("raw_data"))
    return chat


def is_inspect(record: dict[str, Any]) -> bool:
    samples = objects(record.get("samples")) or [record]
    return samples[0].keys() >= {"epoch", "messages", "model_usage"}


def read_inspect(record: dict[str, Any]) -> Iterator[Record]:
    """Yield a run for each sample."""
    for number, sample in enumerate(objects(record.get("samples")) or [record], 1):
        yield Record(f"sample {number}", _sample(sample, as_dict(record.get("eval"))))


def _sample(sample: dict[str, Any], task: dict[str, Any]) -> Conversation | Unreadable:
    if not is_history(sample.get("messages")):
        return Unreadable(_NO_MESSAGES)
    fields = {name: sample.get(name) for name in ("error", "started_at")}
    chat = chats.conversation_of(sample["messages"], fields, identity=sample)
    by_model = as_dict(sample.get("model_usage"))
    chat.model = text(task.get("model")) or (next(iter(by_model)) if len(by_model) == 1 else None)
    totals: Counter[str] = Counter()
    for usage in [by_model[chat.model]] if chat.model in by_model else by_model.values():  # without graders
        totals.update(
            {name: count(tokens) or 0 for name, tokens in as_dict(usage).items() if "tokens" in name}
        )
    chat.usage = read_usage(dict(totals))
    chat.agent = text(task.get("task"))
    chat.started_at = chat.started_at or time_in(task.get("created"))
    chat.stop = _INSPECT_LIMITS.get(text(as_dict(sample.get("limit")).get("type")), chat.stop)
    scores = {name: as_dict(score).get("value") for name, score in as_dict(sample.get("scores")).items()}
    chat.tags = scalars(sample | scores, chats.MAX_TAGS, chats.MAX_TAG_CHARS)
    return chat


def is_bedrock_log(record: dict[str, Any]) -> bool:
    return record.get("schemaType") == "ModelInvocationLog"


def read_bedrock_log(record: dict[str, Any]) -> list[Conversation | Record]:
    """Read one request. The earlier turns in its history were billed with their own requests."""
    sent, received = as_dict(record.get("input")), as_dict(record.get("output"))
    request = as_dict(parse_embedded_json(sent.get("inputBodyJson")))
    response = whole_response(parse_embedded_json(received.get("outputBodyJson")))
    if not is_history(request.get("messages")):
        raise Unreadable(_NO_MESSAGES)
    if type(response) is list:
        raise Unreadable(
            "its response is a stream in a format that is not read. Use the Converse API instead"
        )
    logged = {"input": request, "output": None, "response": response, "error": record.get("errorCode")}
    chat, *left_out = chats.read_record(record | logged)
    assert isinstance(chat, Conversation)
    # The price depends on Bedrock's own id, which the response does not repeat.
    chat.model = _MODEL_ARN.sub("", chat.model or "") or None
    counts = {name: (sent | received).get(logged_as) for name, logged_as in _BEDROCK_COUNTS.items()}
    chat.usage = read_usage(response) or read_usage(counts)  # a large body is logged elsewhere
    chat.entries[-1].fields |= chat.usage | present(model=chat.model)
    return [chat, *left_out]
