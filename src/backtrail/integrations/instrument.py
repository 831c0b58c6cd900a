"""Defines `instrument()`, which hooks into each supported library as soon as the program imports it."""

import logging
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, cast

from wrapt import register_post_import_hook

from backtrail.integrations import tracer_provider
from backtrail.integrations.framework_run import FrameworkRun
from backtrail.sdk import guard, scopes

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

# For each module of a library, the function of this package that patches it.
_PATCHES = {
    "openai._base_client": "clients.hooks:patch_clients",
    "anthropic._base_client": "clients.hooks:patch_clients",
    "langchain_core.tools.base": "langchain:patch_tools",
    "langchain_core.retrievers": "langchain:patch_retrievers",
    "langchain_core.vectorstores.base": "langchain:patch_vector_stores",
    "langchain_core.caches": "langchain_models:patch_caches",
    "langchain_core.language_models.chat_models": "langchain_models:patch_chat_models",
    "langchain_core.callbacks.manager": "langchain:patch_callbacks",
    "langgraph.errors": "langgraph:patch_errors",
    "langgraph.checkpoint.base": "langgraph:patch_checkpointers",
    "langgraph.store.base": "langgraph:patch_stores",
    "pydantic_ai": "pydantic_ai:patch_package",
    "agents.run_internal.turn_resolution": "openai_agents:patch_run_loop",
    "agents.run": "openai_agents:patch_runner",
    "mcp.client.session": "mcp:patch_session",
    "mcp.client.stdio": "mcp:patch_transport",
    "mcp.client.streamable_http": "mcp:patch_transport",
    "mcp.client.sse": "mcp:patch_transport",
}


def instrument(provider: "TracerProvider | None" = None) -> "TracerProvider":
    """Record the calls of provider clients, LangChain, LangGraph, Pydantic AI, the OpenAI Agents SDK and MCP
    clients, and the spans of an OpenTelemetry tracer provider. Calling it again changes nothing.

    Returns that provider. By default it is the global one, which is created if there is none.
    """
    instrument_libraries()
    return cast("TracerProvider", tracer_provider.join(provider))


@cache
def instrument_libraries() -> None:
    scopes.root_span = FrameworkRun
    for module, target in _PATCHES.items():
        register_post_import_hook(partial(_apply, target), module)


def _apply(target: str, module: ModuleType) -> None:
    home, _, function = target.partition(":")
    try:
        getattr(import_module(f"backtrail.integrations.{home}"), function)(module)
    except (AttributeError, ImportError) as error:
        logging.getLogger("backtrail").warning(
            "Backtrail does not support this version of %s (%s), so some of its calls are not recorded or "
            "audited. Upgrade both packages, or decorate your tools with @backtrail.tool.",
            module.__name__.partition(".")[0],
            error,
        )
    except Exception as error:
        guard.on_error(error)
