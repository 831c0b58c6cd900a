"""Asking a server. A question's annotations are its wire format, on both sides."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_type_hints

import msgspec

from backtrail.errors import BacktrailError
from backtrail.workspace import Workspace

ANSWER_SECONDS = 30
# `doctor` is what one asks of a server that hangs. The others go through a whole store.
OTHER_SECONDS = {"store_stats": 8, "prune": 3600, "forget": 3600, "audit_verify": 3600, "audit_list": 300}


def ask_server(
    workspace: Workspace, answer: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """By POST, so that a value being searched for is in no URL."""
    _, *given = inspect.signature(answer).bind(workspace, *args, **kwargs).arguments.items()
    body, path = msgspec.json.encode(dict(given)), f"/v1/questions/{answer.__name__}"
    seconds = OTHER_SECONDS.get(answer.__name__, ANSWER_SECONDS)
    reply = workspace.link.post(path, body, {"Content-Type": "application/json"}, seconds)
    try:
        return msgspec.json.decode(reply, type=get_type_hints(answer)["return"])
    except msgspec.DecodeError as error:
        raise BacktrailError(
            f"Cannot read the server's answer: {error}. Install the version of Backtrail that it runs."
        ) from error
