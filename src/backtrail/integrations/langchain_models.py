"""Records the LangChain turns that no hooked client sees: those of other providers, and cached answers."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from backtrail.integrations.framework_call import CallSpan, ModelTurn, is_unseen_turn
from backtrail.integrations.framework_run import skip_in_replay
from backtrail.integrations.patching import as_result_of, observe, patch_subclasses
from backtrail.llm.usage import set_usage
from backtrail.sdk import interceptor
from backtrail.sdk.generators import trace_async_generator, trace_generator, wrap_generator
from backtrail.sdk.span import parent_span
from backtrail.trace.values import decode

Function = Callable[..., Any]

_HOOKED_CLIENTS = ("langchain_openai.", "langchain_anthropic.")
_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}


def patch_chat_models(module: ModuleType) -> None:
    methods = {"_generate": _generate, "_agenerate": _generate, "_stream": _stream, "_astream": _stream}
    patch_subclasses(module.BaseChatModel, methods)


def patch_caches(module: ModuleType) -> None:
    methods = {"lookup": _look_up, "alookup": _look_up, "update": skip_in_replay, "aupdate": skip_in_replay}
    patch_subclasses(module.BaseCache, methods)


def _as_sent(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a message that a model reads. Its id is random."""
    role = fields.get("role") or _ROLES.get(fields["type"], fields["type"])
    calls = {key: fields[key] for key in ("tool_calls", "tool_call_id") if fields.get(key)}
    return {"role": role, "content": fields.get("content", "")} | calls


class _ChatTurn(ModelTurn):
    def store(self, active: CallSpan, result: Any) -> None:
        first = result.generations[0]
        reply = first.message.model_dump() | {"type": "ai"}
        reply.pop("tool_call_chunks", None)
        reply.pop("chunk_position", None)
        details = reply["response_metadata"] = (first.generation_info or {}) | reply["response_metadata"]
        active.set("output", reply)
        active.span.model = details.get("model_name") or active.span.model
        set_usage(active.span, reply)

    def join(self, chunks: list[Any]) -> Any:
        from langchain_core.outputs import ChatResult

        return ChatResult(generations=[chunks[0] + chunks[1:]])

    def rebuild(self, active: CallSpan, recorded: Any) -> Any:
        from langchain_core.messages import AIMessage
        from langchain_core.outputs import ChatGeneration, ChatResult

        return ChatResult(generations=[ChatGeneration(message=AIMessage(**recorded))])


def _turn_of(model: Any, messages: list[Any]) -> _ChatTurn:
    name = (
        getattr(model, "model_name", None)
        or getattr(model, "model_id", None)
        or getattr(model, "model", None)
    )
    return _ChatTurn(type(model).__name__, name, lambda: [_as_sent(vars(each)) for each in messages])


def _generate(generate: Function, model: Any, /, messages: list[Any], *args: Any, **kwargs: Any) -> Any:
    if not is_unseen_turn(model, _HOOKED_CLIENTS):
        return generate(model, messages, *args, **kwargs)
    return _turn_of(model, messages).around(generate, model, messages, *args, **kwargs)


def _stream(stream: Function, model: Any, /, messages: list[Any], *args: Any, **kwargs: Any) -> Any:
    if not is_unseen_turn(model, _HOOKED_CLIENTS):
        return stream(model, messages, *args, **kwargs)
    is_async = inspect.unwrap(stream).__name__ == "_astream"
    if interceptor.active:  # the whole reply comes as one chunk
        generate = partial(model._generate, messages, *args, **kwargs)
        return _one_chunk_async(generate) if is_async else _one_chunk(generate)
    active = _turn_of(model, messages).open()
    trace: Any = trace_async_generator if is_async else trace_generator
    return wrap_generator(trace, active, stream(model, messages, *args, **kwargs))


def _one_chunk(generate: Callable[[], Any]) -> Iterator[Any]:
    from langchain_core.messages import AIMessageChunk
    from langchain_core.outputs import ChatGenerationChunk

    fields = generate().generations[0].message.model_dump(exclude={"type"})
    yield ChatGenerationChunk(message=AIMessageChunk(**fields, chunk_position="last"))


async def _one_chunk_async(generate: Callable[[], Any]) -> AsyncIterator[Any]:
    for chunk in _one_chunk(generate):
        yield chunk


class _CachedAnswer(_ChatTurn):
    """A turn that LangChain's cache answers, for which no provider charges."""

    def __init__(self, prompt: str) -> None:
        super().__init__(
            "langchain.cache", None, lambda: [_as_sent(each["kwargs"]) for each in decode(prompt)]
        )

    def store(self, active: CallSpan, result: Any) -> None:
        super().store(active, result)
        span = active.span
        span.tokens_in, span.tokens_out, span.tokens_cached, span.tokens_cache_write = 0, 0, 0, 0
        span.cost = 0.0


def _look_up(look_up: Function, cache: Any, /, prompt: str, *args: Any, **kwargs: Any) -> Any:
    if interceptor.active:  # the cache has changed since, so only the recording may answer
        call = _CachedAnswer(prompt)
        was_hit = _is_chat(prompt) and interceptor.active.has_reply(CallSpan(call, parent_span()))
        return as_result_of(look_up, call.run(list).generations if was_hit else None)
    return observe(partial(_record_hit, prompt), look_up, cache, prompt, *args, **kwargs)


def _is_chat(prompt: str) -> bool:
    """Tell whether a cache's key is serialised messages, and not a completion model's text."""
    return prompt.startswith('[{"lc"')


def _record_hit(prompt: str, generations: Any) -> None:
    if generations and _is_chat(prompt) and hasattr(generations[0], "message") and parent_span():
        from langchain_core.outputs import ChatResult

        _CachedAnswer(prompt).run(lambda: ChatResult.model_construct(generations=generations))
