"""Records LangChain's tools, retrievers and vector stores, and reads the user from its metadata."""

import inspect
import sys
from collections.abc import Callable
from itertools import zip_longest
from numbers import Real
from types import ModuleType
from typing import Any

from backtrail.integrations.framework_call import (
    CallSpan,
    FrameworkCall,
    FrameworkToolCall,
    ToolRequest,
    dispatching,
    take_request,
)
from backtrail.integrations.framework_run import identify, on_chat_start
from backtrail.integrations.patching import patch, patch_subclasses, then
from backtrail.llm.messages import as_text
from backtrail.sdk import guard
from backtrail.sdk.calls import note_offered_name
from backtrail.sdk.span import current, parent_span

Function = Callable[..., Any]

_MCP_ADAPTERS = ("langchain_mcp_adapters.", "langchain.mcp.")  # the MCP client records their calls
_SEARCHES = (
    "similarity_search",
    "similarity_search_with_score",
    "similarity_search_with_relevance_scores",
    "similarity_search_by_vector",
    "max_marginal_relevance_search",
)
_SCORE_KEYS = ("score", "relevance_score", "similarity", "_score")
_SOURCE_KEYS = ("source", "url", "file_path", "title")


def patch_tools(module: ModuleType) -> None:
    """Record a tool inside `run`, so that validation, callbacks and error handlers also work in a replay."""
    patch(module.BaseTool, "run", _dispatch)
    patch(module.BaseTool, "arun", _dispatch_async)
    patch(module.BaseTool, "get_input_schema", _on_offer)
    patch_subclasses(module.BaseTool, {"_run": _call_tool, "_arun": _call_tool})


def _on_offer(get_schema: Function, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    _note_name(tool)
    return get_schema(tool, *args, **kwargs)


@guard.suppress_internal_errors
def _note_name(tool: Any) -> None:
    for field in ("func", "coroutine", "_run", "_arun"):
        note_offered_name(getattr(tool, field, None), tool.name)


def _request_for(tool: Any, given: Any, options: dict[str, Any]) -> ToolRequest:
    _note_name(tool)
    try:
        given = tool._filter_injected_args(given) if isinstance(given, dict) else given
    except Exception as error:
        guard.on_error(error)
        given = {}
    return ToolRequest(tool.name, given, options.get("tool_call_id"))


def _dispatch(run: Function, tool: Any, /, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
    with dispatching(_request_for(tool, tool_input, kwargs)):
        return run(tool, tool_input, *args, **kwargs)


async def _dispatch_async(run: Function, tool: Any, /, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
    with dispatching(_request_for(tool, tool_input, kwargs)):
        return await run(tool, tool_input, *args, **kwargs)


def _call_tool(run: Function, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    plain, coroutine = getattr(tool, "func", None), getattr(tool, "coroutine", None)
    function = (coroutine if inspect.iscoroutinefunction(run) else None) or plain or run
    if str(getattr(function, "__module__", "")).startswith(_MCP_ADAPTERS) or not (request := take_request()):
        return run(tool, *args, **kwargs)
    return FrameworkToolCall(request, function).around(run, tool, *args, **kwargs)


def patch_retrievers(module: ModuleType) -> None:
    patch_subclasses(
        module.BaseRetriever,
        dict.fromkeys(("_get_relevant_documents", "_aget_relevant_documents"), _retrieve),
    )


def patch_vector_stores(module: ModuleType) -> None:
    searches = dict.fromkeys((*_SEARCHES, *(f"a{name}" for name in _SEARCHES)), _search)
    patch_subclasses(module.VectorStore, searches)


class _RetrieverCall(FrameworkCall):
    """A read call whose input is the query and whose output is the documents."""

    def __init__(self, name: str, source: object, query: Any, *, with_scores: bool = False) -> None:
        super().__init__(name)
        self.source = source
        self.scores: dict[int, float] = {}  # by the document's identity, as its vector store gave them
        self._query = query
        self._with_scores = with_scores

    def describe(self, active: CallSpan) -> None:
        active.span.effect = "read"
        active.set("input", {"query": self._query} if isinstance(self._query, str) else {})

    def note_scores(self, found: Any) -> None:
        for pair in found if type(found) is list else ():
            if type(pair) is tuple and len(pair) == 2 and isinstance(pair[1], Real):
                self.scores[id(pair[0])] = float(pair[1])

    def details_of(self, result: Any) -> list[float | None]:
        return [self.scores.get(id(each)) for each in result] if type(result) is list else []

    def store(self, active: CallSpan, result: Any) -> None:
        pairs = result if self._with_scores else zip_longest(result, self.details)
        active.set("output", [_describe_document(document, score) for document, score, *_ in pairs])

    def as_reply(self, text: str, value: Any, recorded: Any) -> Any:
        documents = value if type(value) is list else [value if type(value) is dict else text]
        return [
            each if type(each) is dict and "text" in each else {"text": as_text(each)} for each in documents
        ]

    def rebuild(self, active: CallSpan, recorded: Any) -> Any:
        document = sys.modules["langchain_core.documents.base"].Document
        pairs = [
            (document(each["text"], id=each.get("id"), metadata=each.get("metadata", {})), each.get("score"))
            for each in recorded
        ]
        return pairs if self._with_scores else [found for found, _ in pairs]


def _describe_document(document: Any, score: float | None) -> dict[str, Any]:
    metadata = document.metadata
    return {
        "id": document.id,
        "source": _first_of(metadata, _SOURCE_KEYS),
        "score": _first_of(metadata, _SCORE_KEYS) if score is None else float(score),
        "text": document.page_content,
        "metadata": metadata,
    }


def _first_of(metadata: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((metadata[key] for key in keys if key in metadata), None)


def _current_retrieval() -> _RetrieverCall | None:
    call = getattr(current.get(), "call", None)
    return call if isinstance(call, _RetrieverCall) else None


def _retrieve(find: Function, retriever: Any, /, query: Any, *args: Any, **kwargs: Any) -> Any:
    outer = _current_retrieval()
    if (outer and outer.source is retriever) or not parent_span():
        return find(retriever, query, *args, **kwargs)
    return _RetrieverCall(retriever.get_name(), retriever, query).around(
        find, retriever, query, *args, **kwargs
    )


def _search(find: Function, store: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a search that the agent makes itself. Within a retriever, only take the scores from it."""
    if outer := _current_retrieval():
        return then(outer.note_scores, find, store, *args, **kwargs)
    if not parent_span():
        return find(store, *args, **kwargs)
    query = args[0] if args else kwargs.get("query")
    call = _RetrieverCall(type(store).__name__, store, query, with_scores="score" in find.__name__)
    return call.around(find, store, *args, **kwargs)


def patch_callbacks(module: ModuleType) -> None:
    for manager in (module.CallbackManager, module.AsyncCallbackManager):
        patch(manager, "on_chat_model_start", on_chat_start)
    patch(module.CallbackManager, "configure", _configure)
    patch(module.AsyncCallbackManager, "configure", _configure)


def _configure(configure: Function, /, *args: Any, **kwargs: Any) -> Any:
    manager = configure(*args, **kwargs)
    if metadata := manager.metadata:
        identify(
            user=metadata.get("user_id"), session=metadata.get("session_id") or metadata.get("thread_id")
        )
    return manager
