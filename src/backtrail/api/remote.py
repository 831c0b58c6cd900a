"""Calls an operation on a server. Its annotations are the wire format, on both sides."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_type_hints

import msgspec

from backtrail.api.query import check_names
from backtrail.errors import BacktrailError
from backtrail.workspace import Workspace

TIMEOUT_SECONDS = 30
# `doctor` must report a server that hangs quickly. The others go through a whole store.
OTHER_TIMEOUTS = {"store_stats": 8, "prune": 3600, "forget": 3600, "audit_verify": 3600, "audit_list": 300}


def call_server(
    workspace: Workspace, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call it by POST, so that a value being searched for is not in a URL."""
    signature = inspect.signature(function)
    check_names(kwargs, tuple(signature.parameters)[1:])
    _, *given = signature.bind(workspace, *args, **kwargs).arguments.items()
    body, path = msgspec.json.encode(dict(given)), f"/v1/questions/{function.__name__}"
    seconds = OTHER_TIMEOUTS.get(function.__name__, TIMEOUT_SECONDS)
    reply = workspace.link.post(path, body, {"Content-Type": "application/json"}, seconds)
    try:
        return msgspec.json.decode(reply, type=get_type_hints(function)["return"])
    except msgspec.DecodeError as error:
        raise BacktrailError(
            f"Cannot read the server's reply: {error}. Check that no proxy answers in its place. "
            "Install the version of Backtrail that it runs."
        ) from error
