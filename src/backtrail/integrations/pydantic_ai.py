"""Records Pydantic AI's tool calls, message histories, and turns with other providers."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from importlib import import_module
from itertools import count
from types import ModuleType
from typing import Any

from backtrail.integrations.framework_call import (
    CallSpan,
    FrameworkToolCall,
    ModelTurn,
    Returned,
    ToolRequest,
    dispatching,
    is_unseen_turn,
    read_arguments,
    take_request,
)
from backtrail.integrations.framework_run import (
    PYDANTIC_AI_HISTORY,
    FrameworkRun,
    current_run,
    identify,
    in_replay_storage,
    in_tool,
    on_limit,
    on_pause,
    record_state,
    recording_run,
    report_unmade_call,
    take_state,
)
from backtrail.integrations.patching import patch, patch_subclasses, setting
from backtrail.llm.usage import set_usage
from backtrail.sdk import guard, interceptor
from backtrail.sdk.calls import note_offered_name
from backtrail.sdk.span import current, parent_span
from backtrail.trace.records import Rejection
from backtrail.trace.values import encode

Function = Callable[..., Any]

_HISTORY_OPTIONS = {"message_history", "conversation"}
_HOOKED_MODELS = tuple(
    f"pydantic_ai.models.{name}" for name in ("openai", "anthropic", "wrapper", "fallback")
)
_SENT = ("part_kind", "content", "tool_name", "tool_call_id", "args")
_USER_FACING = ("pydantic_ai.common_tools.", "pydantic_ai.ext.")

# The number of the agent call that is starting, and whether each history that it was given has messages.
_starting: ContextVar[tuple[int, list[bool]] | None] = ContextVar("backtrail.agent_call", default=None)


def patch_package(package: ModuleType) -> None:
    manager = import_module("pydantic_ai.tool_manager").ToolManager
    patch(manager, "execute_tool_call", _dispatch)
    patch(manager, "for_run_step", _on_offer)
    patch_subclasses(package.AbstractToolset, {"call_tool": _call_tool})
    model = import_module("pydantic_ai.models").Model
    patch_subclasses(model, {"request": _request, "request_stream": _request_stream})
    patch(package.Agent, "iter", _start)
    patch(package.AgentRun, "__init__", _on_agent_run)
    patch(package.UsageLimitExceeded, "__init__", on_limit)
    patch(package.DeferredToolRequests, "__init__", on_pause)


async def _on_offer(resolve: Function, /, *args: Any, **kwargs: Any) -> Any:
    manager = await resolve(*args, **kwargs)
    _note_names(manager)
    return manager


@guard.suppress_internal_errors
def _note_names(manager: Any) -> None:
    for name, tool in (manager.tools or {}).items():
        while hasattr(tool, "source_tool"):
            tool = tool.source_tool
        schema = getattr(getattr(tool, "call_func", None), "__self__", None)
        note_offered_name(getattr(schema, "function", None), name)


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
    return FrameworkToolCall(request, function).around(call, toolset, name, *args, **kwargs)


class _Turn(ModelTurn):
    def __init__(self, model: Any, messages: list[Any]) -> None:
        super().__init__(type(model).__name__, model.model_name, lambda: _as_sent(messages))

    def store(self, active: CallSpan, result: Any) -> None:
        [reply] = _messages_adapter().dump_python([result], mode="json", exclude_none=True)
        active.set("output", reply)
        active.span.model = result.model_name or active.span.model
        set_usage(active.span, reply)

    def rebuild(self, active: CallSpan, recorded: Any) -> Any:
        return _messages_adapter().validate_json(encode([recorded]))[0]


def _messages_adapter() -> Any:
    return import_module("pydantic_ai.messages").ModelMessagesTypeAdapter


def _as_sent(messages: list[Any]) -> list[dict[str, Any]]:
    """Return the part of each message that a model reads, without its times and ids."""
    dumped = _messages_adapter().dump_python(messages, mode="json", exclude_none=True)
    instructions = [each["instructions"] for each in dumped if "instructions" in each][-1:]
    return [{"role": "system", "content": text} for text in instructions] + [
        {
            "kind": each["kind"],
            "parts": [{key: part[key] for key in _SENT if key in part} for part in each["parts"]],
        }
        for each in dumped
    ]


def _request(request: Function, model: Any, /, messages: list[Any], *args: Any, **kwargs: Any) -> Any:
    if not is_unseen_turn(model, _HOOKED_MODELS):
        return request(model, messages, *args, **kwargs)
    return _Turn(model, messages).around(request, model, messages, *args, **kwargs)


def _request_stream(request: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_unseen_turn(model, _HOOKED_MODELS):
        return request(model, *args, **kwargs)
    if interceptor.active:
        return _replayed_stream(model, *args, **kwargs)
    return _recorded_stream(request, model, *args, **kwargs)


@asynccontextmanager
async def _recorded_stream(
    request: Function, model: Any, /, messages: list[Any], *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    active = _Turn(model, messages).open()
    try:
        async with AsyncExitStack() as stack:
            with setting(current, active):
                stream = await stack.enter_async_context(request(model, messages, *args, **kwargs))
            yield stream
    except BaseException as error:
        active.fail(error)
        raise
    active.finish(Returned(stream.get()))


@asynccontextmanager
async def _replayed_stream(
    model: Any, /, messages: list[Any], model_settings: Any, model_request_parameters: Any, *_: Any, **__: Any
) -> AsyncIterator[Any]:
    response = await model.request(messages, model_settings, model_request_parameters)
    yield import_module("pydantic_ai.models").CompletedStreamedResponse(
        response, model_request_parameters=model_request_parameters, replay_events=True
    )


def _start(start: Function, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    conversation = kwargs.get("conversation")
    session = kwargs.get("conversation_id") or getattr(conversation, "conversation_id", None)
    identify(user=kwargs.get("user_id"), session=None if session == "new" else session)
    if (run := current_run()) and not in_tool():
        key = {"call": next(number for number in count(1) if run.is_first(PYDANTIC_AI_HISTORY, number))}
        if interceptor.active:
            _restore_history(key, kwargs)
        if recording_run():
            _record_history(run, key, kwargs)
        given = map(kwargs.get, _HISTORY_OPTIONS)
        _starting.set((key["call"], [bool(history) for history in given if history is not None]))
    return start(agent, *args, **kwargs)


def _on_agent_run(initialise: Function, agent_run: Any, /, *args: Any, **kwargs: Any) -> None:
    initialise(agent_run, *args, **kwargs)
    if (starting := _starting.get()) and (run := current_run()) and not in_tool():
        _note_conversation(run, agent_run, *starting)


@guard.suppress_internal_errors
def _note_conversation(run: FrameworkRun, agent_run: Any, call: int, histories: list[bool]) -> None:
    """Make the conversation's id the session. Pydantic AI takes that id from the history, or makes one."""
    conversation_id = getattr(agent_run, "conversation_id", None)
    if any(histories):
        identify(session=conversation_id)
    elif conversation_id:  # a later agent of this run may continue a conversation
        # A helper, such as one that writes a title, is not even given an empty history.
        run.new_sessions.append((bool(histories), call, str(conversation_id)))
    if interceptor.active:
        in_replay_storage(PYDANTIC_AI_HISTORY, dict[int, Any])[call] = agent_run


@guard.suppress_internal_errors
def _record_history(run: FrameworkRun, key: dict[str, Any], options: dict[str, Any]) -> None:
    """Record the history that an agent is given, unless it holds a reply that this run will make again."""
    given = {name: options[name] for name in _HISTORY_OPTIONS if options.get(name)}
    history = given.get("message_history") or getattr(given.get("conversation"), "messages", ())
    replies = (each for each in history if each.kind == "response" and each.run_id)
    if not any(reply.timestamp >= run.span.started_at for reply in replies):
        record_state(run, PYDANTIC_AI_HISTORY, key, given)


def _restore_history(key: dict[str, Any], options: dict[str, Any]) -> None:
    """Use the recorded history, since the application's storage has moved on or is out of reach.

    A part of that history stays as given, so that a replay can try a change to how it is trimmed.
    """
    recorded, given = take_state(PYDANTIC_AI_HISTORY, key), options.get("message_history")
    before = in_replay_storage(PYDANTIC_AI_HISTORY, dict[int, Any]).get(key["call"])
    if before and recorded and not any(recorded.values()):  # it continues the run that was played before it
        conversation = getattr(before.result, "conversation", None)
        left = {"message_history": list(before.all_messages()), "conversation": conversation}
        recorded = {name: left[name] for name in recorded}
    if recorded is not None and not (
        given and all(each in recorded.get("message_history", ()) for each in given)
    ):
        options |= {name: recorded.get(name) for name in {*recorded, *options} & _HISTORY_OPTIONS}
