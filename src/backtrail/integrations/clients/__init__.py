"""Defines `wrap`, which records the model calls of OpenAI's and Anthropic's clients."""

from typing import TypeVar

from backtrail.errors import BacktrailError
from backtrail.integrations.clients.hooks import HOOKED, hook_client

Client = TypeVar("Client")


def wrap(client: Client) -> Client:
    """Record the model calls of this client and of its copies, and return the same client."""
    if not all(hasattr(client, method) for method in HOOKED):
        raise BacktrailError(
            f"wrap() needs a client of the openai or anthropic package, but got {type(client).__name__}. "
            "For another provider, decorate the function that calls it with @backtrail.model."
        )
    hook_client(client)
    return client
