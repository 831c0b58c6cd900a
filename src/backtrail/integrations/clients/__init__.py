"""`wrap`: recording the model calls of OpenAI's and Anthropic's clients."""

from typing import TypeVar

from backtrail.errors import BacktrailError
from backtrail.integrations.clients.hooks import HOOKED, install

Client = TypeVar("Client")


def wrap(client: Client) -> Client:
    """Records the model calls of this client and of its copies, and returns the same client."""
    if not all(hasattr(client, method) for method in HOOKED):
        raise BacktrailError(
            f"wrap takes a client of the openai or anthropic package, and got {type(client).__name__}. "
            "For any other, decorate the function that calls it with @backtrail.model."
        )
    install(client)
    return client
