"""Defines the one form that every provider's messages are read into."""

from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "user", "assistant", "tool"]


class MessageCall(Struct):
    id: str | None
    name: str
    arguments: Any


class MessageResult(Struct):
    id: str | None
    name: str | None
    content: Any
    is_error: bool = False


class Message(Struct):
    role: Role
    text: str = ""
    calls: list[MessageCall] = []
    results: list[MessageResult] = []
    # Calls that the provider runs itself, such as a web search. They ask nothing of the agent.
    hosted_calls: list[MessageCall] = []
    hosted_results: list[MessageResult] = []
    system: str = ""  # a system prompt inside a user's message, as Pydantic AI writes it
