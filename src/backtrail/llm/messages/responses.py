"""Finds the model's reply inside a provider's response."""

from typing import Any

from backtrail.llm.messages.fields import first_of
from backtrail.llm.messages.history import add_item, is_history, is_message, is_pair
from backtrail.llm.messages.json_text import as_text
from backtrail.llm.messages.shapes import Message
from backtrail.trace.values import as_dict

_ALTERNATIVES = ("choices", "candidates", "generations")
_RESPONSES = ("response", "chat.completion")
_MAX_WRAPPERS = 8


def read_reply(output: Any) -> Message:
    """Read what a model call returned: a whole response, one message, several, or plain text."""
    reply = Message("assistant")
    body = _reply_body(output)
    for item in body if type(body) is list else (body,):
        add_item(reply, item)
    is_empty = not (reply.text or reply.calls or reply.hosted_calls)
    if body and is_empty and not (is_message(body) or is_history(body)):
        reply.text = as_text(body)  # structured output
    if reply.hosted_calls:  # some of their results look like those of the agent's own tools
        reply.hosted_results += reply.results
    reply.role = "assistant"
    return reply


def _reply_body(output: Any) -> Any:
    """Return the message or messages inside a response."""
    for _ in range(_MAX_WRAPPERS):
        if type(output) is list and output and type(output[0]) is list and not is_pair(output[0]):
            output = output[0]
        elif type(output) is list and output and type(output[0]) is dict and "message" in output[0]:
            output = output[0]["message"]
        elif type(output) is list and len(output) == 1 and as_dict(output[0]).get("object") in _RESPONSES:
            output = output[0]  # the Agents SDK records a streamed reply so
        elif type(output) is not dict or "role" in output:
            break
        elif (inner := _inside(output)) is not None:
            output = inner
        else:
            break
    return output


def _inside(response: dict[str, Any]) -> Any:
    if response.get("object") == "response":  # its items may all be of types that we do not know
        return response.get("output") or []
    choices = first_of(response, _ALTERNATIVES)
    if type(choices) is list and choices:
        return choices[0]
    for key in ("message", "output", "content"):
        inner = response.get(key)
        if is_message(inner) or is_history(inner) or (type(inner) is dict and "message" in inner):
            return inner
    return response.get("response") if "done" in response else None  # Ollama's `generate`
