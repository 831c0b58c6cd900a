"""Records each kind of tool that the OpenAI Agents SDK runs in this process.

A tool is wrapped inside the SDK's approvals and error handlers, so that those also work in a replay.
"""

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from wrapt import ObjectProxy

from backtrail.integrations.framework_call import FrameworkToolCall, ToolRequest, dispatching, read_arguments
from backtrail.integrations.patching import is_wrapped, patch, wrap_function
from backtrail.sdk.calls import note_offered_name

Function = Callable[..., Any]


def patch_tools() -> None:
    patch(import_module("agents.agent").AgentBase, "get_all_tools", _get_tools)
    computer = import_module("agents.run_internal.tool_actions").ComputerAction
    patch(computer, "_execute_action_and_capture", _use_computer)


async def _get_tools(get: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap each tool when an agent first offers it."""
    tools = await get(*args, **kwargs)
    for tool in tools:
        if hasattr(tool, "params_json_schema"):
            _wrap_function_tool(tool)
        elif hasattr(tool, "on_invoke_tool"):
            tool.on_invoke_tool = wrap_function(tool.on_invoke_tool, partial(_run_custom, tool.name))
        elif getattr(tool, "executor", None):
            tool.executor = wrap_function(tool.executor, partial(_run_shell, tool.name))
        elif hasattr(tool, "editor") and type(tool.editor) is not _Editor:
            tool.editor = _Editor(tool.editor)
    return tools


def _wrap_function_tool(tool: Any) -> None:
    invoke = tool.on_invoke_tool
    handled = hasattr(invoke, "_invoke_tool_impl")
    owner, name = (invoke, "_invoke_tool_impl") if handled else (tool, "on_invoke_tool")
    if not is_wrapped(inner := getattr(owner, name)):
        function = invoke._get_wrapped_callable() if hasattr(invoke, "_get_wrapped_callable") else invoke
        note_offered_name(function, tool.name)
        is_mcp = getattr(tool, "_mcp_tool_binding", None) is not None
        setattr(owner, name, wrap_function(inner, partial(_invoke, tool.name, function, is_mcp)))


async def _invoke(
    name: str, function: Any, is_mcp: bool, invoke: Function, context: Any, arguments: str
) -> Any:
    call_id = getattr(context, "tool_call_id", None)
    request = ToolRequest(getattr(context, "tool_name", name), read_arguments(arguments), call_id)
    if is_mcp:  # the MCP client records the call
        with dispatching(request):
            return await invoke(context, arguments)
    return await FrameworkToolCall(request, function).run_async(partial(invoke, context, arguments))


async def _run(call: FrameworkToolCall, function: Function, /, *args: Any) -> Any:
    """Make the call with a function that may or may not return an awaitable, as the SDK allows."""

    async def body() -> Any:
        result = function(*args)
        return await result if inspect.isawaitable(result) else result

    return await call.run_async(body)


def _fields(value: Any, *names: str) -> dict[str, Any]:
    return {name: part for name in names if (part := getattr(value, name, None))}


def _run_custom(name: str, invoke: Function, context: Any, text: str) -> Any:
    return _run(
        FrameworkToolCall(ToolRequest(name, text, context.tool_call_id), invoke), invoke, context, text
    )


def _run_shell(name: str, execute: Function, request: Any) -> Any:
    arguments = _fields(request.data.action, "commands", "command", "env", "user", "working_directory")
    return _run(
        FrameworkToolCall(ToolRequest(name, arguments, request.data.call_id), execute), execute, request
    )


def _use_computer(act: Function, cls: Any, /, computer: Any, tool_call: Any) -> Any:
    actions = cls._get_trace_input_payload(tool_call)
    arguments = actions if type(actions) is dict else {"actions": actions}
    return _run(
        FrameworkToolCall(ToolRequest("computer", arguments, tool_call.call_id)),
        act,
        cls,
        computer,
        tool_call,
    )


class _Editor(ObjectProxy):  # type: ignore[type-arg]
    """Records the file operations of an `ApplyPatchTool`."""

    def create_file(self, operation: Any) -> Any:
        edit = getattr(self.__wrapped__, operation.type)
        request = ToolRequest(
            "apply_patch", _fields(operation, "type", "path", "diff", "move_to"), operation.call_id
        )
        return _run(FrameworkToolCall(request, edit, effect="write"), edit, operation)

    update_file = delete_file = create_file
