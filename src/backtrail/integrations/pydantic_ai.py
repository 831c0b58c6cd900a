"""Records Pydantic AI's tool calls, and the message history that a run starts from."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from backtrail.integrations.framework_call import (
    ToolCall,
    ToolRequest,
    dispatching,
    read_arguments,
    take_request,
)
from backtrail.integrations.framework_run import (
    FrameworkRun,
    current_run,
    identify,
    in_tool,
    on_limit,
    on_pause,
    record_state,
    recording_run,
    report_unmade_call,
    take_state,
)
from backtrail.integrations.patching import patch, patch_subclasses
from backtrail.sdk import guard, interceptor
from backtrail.sdk.span import parent_span
from backtrail.trace.records import Rejection

Function = Callable[..., Any]

_HISTORY = "pydantic_ai.history"
_USER_FACING = ("pydantic_ai.common_tools.", "pydantic_ai.ext.")


def patch_package(package: ModuleType) -> None:
    patch(import_module("pydantic_ai.tool_manager").ToolManager, "execute_tool_call", _dispatch)
    patch_subclasses(package.AbstractToolset, {"call_tool": _call_tool})
    patch(package.Agent, "iter", _start)
    patch(package.UsageLimitExceeded, "__init__", on_limit)
    patch(package.DeferredToolRequests, "__init__", on_pause)


async def _dispatch(execute: Function, manager: Any, validated: Any, /, **kwargs: Any) -> Any:
    call = validated.call
    request = ToolRequest(call.tool_name, read_arguments(call.args), call.tool_call_id)
    if not validated.args_valid and (parent := parent_span()):
        kind = "invalid_arguments" if validated.tool else "unknown_tool"
        rejection = Rejection(kind, str(validated.validation_error))
        report_unmade_call(parent, request.name, request.arguments, request.call_id, rejection)
    with dispatching(request):
        return await execute(manager, validated, **kwargs)


def _is_internal(code: Any) -> bool:
    module = str(getattr(code, "__module__", ""))
    return module.startswith("pydantic_ai.") and not module.startswith(_USER_FACING)


def _call_tool(call: Function, toolset: Any, /, name: str, *args: Any, **kwargs: Any) -> Any:
    """Record the call in the toolset that runs it. The MCP client records an MCP toolset's calls.

    The framework's own tools, such as tool search, change the state of the run, so a replay runs them.
    """
    tools = getattr(toolset, "tools", None)
    function = getattr(tools.get(name), "function", None) if isinstance(tools, dict) else None
    passes_on = hasattr(toolset, "wrapped") or _is_internal(function or call)
    if passes_on or not (request := take_request()):
        return call(toolset, name, *args, **kwargs)
    return ToolCall(request, function).around(call, toolset, name, *args, **kwargs)


def _start(start: Function, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    conversation = kwargs.get("conversation")
    session = kwargs.get("conversation_id") or getattr(conversation, "conversation_id", None)
    identify(user=kwargs.get("user_id"), session=None if session == "new" else session)
    if (run := current_run()) and not in_tool() and run.is_first(_HISTORY):
        (_restore_history if interceptor.active else _record_history)(run, kwargs)
    return start(agent, *args, **kwargs)


@guard.suppress_internal_errors
def _record_history(run: FrameworkRun, options: dict[str, Any]) -> None:
    """Record the history of the run's first agent. Any later agent's comes from the run itself."""
    given = {name: options[name] for name in ("message_history", "conversation") if options.get(name)}
    if given and recording_run():
        record_state(run, _HISTORY, {}, given)


def _restore_history(run: FrameworkRun, options: dict[str, Any]) -> None:
    """Use the recorded history, since the application's storage has moved on or is out of reach.

    A part of that history stays as given, so that a replay can try a change to how it is trimmed.
    """
    recorded = take_state(_HISTORY, {}) or {}
    given, history = options.get("message_history"), recorded.get("message_history", ())
    if not (given and all(message in history for message in given)):
        options |= {"message_history": None, "conversation": None} | recorded
