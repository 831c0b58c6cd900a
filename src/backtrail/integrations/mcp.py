"""Records the calls of the `mcp` package's client, 1.x and 2.x, and takes the server's place in a replay.

Applications often connect and list tools once, at start-up, and a replay starts them afresh. So what each
server said about itself is remembered for the process, and recorded with every run.
"""

import hashlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from pathlib import PurePath
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from backtrail.integrations.framework_call import CallSpan, FrameworkToolCall, ToolRequest, take_request
from backtrail.integrations.framework_run import (
    FrameworkRun,
    at_end,
    record_state,
    recorded_states,
    recording_run,
    take_state,
)
from backtrail.integrations.patching import patch, patch_everywhere, patch_methods, setting
from backtrail.llm.tool_results import flagged_rejection
from backtrail.sdk import guard, interceptor, runtime
from backtrail.sdk.span import ActiveSpan, parent_span
from backtrail.trace.records import Effect
from backtrail.trace.values import as_dict, encode, objects

Function = Callable[..., Any]

_SERVER = "mcp.server"
_REPLY = "mcp.reply"
_TRANSPORTS = ("stdio_client", "streamable_http_client", "streamablehttp_client", "sse_client")
_DISCOVER = "server/discover"
_METHOD_NOT_FOUND = -32601
_MAX_SERVERS = 32
_MAX_PAGES = 100


@dataclass(eq=False)
class _Server:
    address: str = ""  # a hash, since a command or URL may hold a secret
    replies: dict[str, Any] = field(default_factory=dict)  # by request
    effects: dict[str, Effect | None] = field(default_factory=dict)  # by tool
    connect: Callable[[], Any] | None = None  # opens the real transport, for a replay's live reads

    def remember(self, request: str, reply: Any) -> None:
        if len(self.replies) < _MAX_PAGES or request in self.replies:
            self.replies[request] = reply
        for tool in objects(reply.get("tools")):
            self.effects[tool["name"]] = _effect(as_dict(tool.get("annotations")))


_servers: dict[str, _Server] = {}  # by address, in the order they were first connected
_open_transports: dict[int, _Server] = {}  # by the identity of the write stream
_sessions: WeakKeyDictionary[Any, _Server] = WeakKeyDictionary()
_reading_live: ContextVar[bool] = ContextVar("backtrail.mcp_live", default=False)


def _effect(annotations: dict[str, Any]) -> Effect | None:
    """Read a tool's annotations. By the specification, a write is destructive unless marked otherwise."""
    read_only, destructive = annotations.get("readOnlyHint"), annotations.get("destructiveHint")
    if read_only:
        return "read"
    if read_only is None and destructive is None:
        return None
    return "write" if destructive is False else "irreversible"


def _is_replayed() -> bool:
    return bool(interceptor.active) and not _reading_live.get()


def patch_transport(module: ModuleType) -> None:
    for name in _TRANSPORTS:
        if hasattr(module, name):
            patch_everywhere(module, name, _connect)


def patch_session(module: ModuleType) -> None:
    patch(module.ClientSession, "send_request", _send_request)
    patch_methods(module.ClientSession, {"send_discover": _send_discover})
    at_end.append(_record_servers)


@asynccontextmanager
async def _connect(transport: Function, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    server = _server_at(_address(args[0] if args else kwargs.get("server") or kwargs.get("url")))
    server.connect = partial(transport, *args, **kwargs)
    # Version 1's HTTP transport also yields a function that returns the session's id.
    with_id = transport.__name__.startswith("streamable") and not _is_version_2()
    async with _idle_transport(with_id) if _is_replayed() else server.connect() as streams:
        _open_transports[id(streams[1])] = server
        try:
            yield streams
        finally:
            _open_transports.pop(id(streams[1]), None)


def _is_version_2() -> bool:
    return hasattr(sys.modules["mcp.client.session"].ClientSession, "send_discover")


@asynccontextmanager
async def _idle_transport(with_id: bool) -> AsyncIterator[Any]:
    """Yield streams that lead nowhere: the session's requests are answered before they get there."""
    import anyio

    incoming, read = anyio.create_memory_object_stream[Any](0)
    write, outgoing = anyio.create_memory_object_stream[Any](float("inf"))
    with incoming, read, write, outgoing:
        yield (read, write, lambda: None) if with_id else (read, write)


def _address(target: Any) -> str:
    """Name a server by what stays the same on another machine."""
    if hasattr(target, "command"):
        parts = [PurePath(part).name for part in target.args or [target.command]]
    else:
        parts = [urlsplit(str(target)).netloc.rpartition("@")[2], urlsplit(str(target)).path]
    return _short_hash(parts)


def _short_hash(parts: list[str]) -> str:
    """Return letters only, so that masking finds no phone or card number in it."""
    return "".join(chr(ord("a") + byte % 26) for byte in hashlib.sha256(encode(parts)).digest()[:8])


def _server_at(address: str) -> _Server:
    server = _servers.get(address)
    if server is None:
        server = _Server(address)
        if interceptor.active:
            _restore(server)
        if address or interceptor.active:
            _register(server)
    return server


def _register(server: _Server) -> None:
    _servers[server.address] = server
    if len(_servers) > _MAX_SERVERS:
        _servers.pop(next(iter(_servers.copy())), None)


def _server_of(session: Any) -> _Server:
    """Return a session's server.

    One in this process, or connected before `instrument()`, has no address until its tools are listed.
    """
    if session not in _sessions:
        stream = getattr(getattr(session, "_dispatcher", session), "_write_stream", None)
        _sessions[session] = _open_transports.get(id(stream)) or _server_at("")
    return _sessions[session]


@guard.suppress_internal_errors
def _record_servers(run: FrameworkRun) -> None:
    for server in _servers.copy().values() if not interceptor.active else ():
        if server.replies:
            record_state(run, _SERVER, {"server": server.address}, server.replies)


@cache
def _unclaimed_servers(replay: object) -> dict[str, Any]:
    return {key["server"]: replies for key, replies in recorded_states(_SERVER)}


def _restore(server: _Server) -> None:
    """Give a replay's server its recorded replies. One at another address gets those of the next in order."""
    unclaimed = _unclaimed_servers(interceptor.active)
    others = (address for address in unclaimed if address not in _servers)
    address = server.address if server.address in unclaimed else next(others, "")
    for request, reply in unclaimed.pop(address, {}).items():
        server.remember(request, reply)


def _dump(model: Any) -> Any:
    return model.model_dump(by_alias=True, mode="json", exclude_none=True)


def _load(result_type: Any, reply: Any) -> Any:
    return (getattr(result_type, "validate_python", None) or result_type.model_validate)(reply)


async def _send_request(
    send: Function, session: Any, /, request: Any, result_type: Any, *args: Any, **kwargs: Any
) -> Any:
    ask = partial(send, session, request, result_type, *args, **kwargs)
    if _reading_live.get():
        return await ask()
    message, server = _dump(request), _server_of(session)
    method, params = message["method"], as_dict(message.get("params"))
    if method == "tools/call":
        await _list_tools_once(session, server, params["name"])
        return await _McpCall(server, params, result_type).run_async(ask)
    name = " ".join(filter(None, (method, *(params.get(key) for key in ("cursor", "uri", "name")))))
    if interceptor.active:
        return _load(result_type, _recorded_reply(server, name, params))
    result = await ask()
    _record_reply(server, name, result)
    return result


async def _send_discover(send: Function, session: Any, /, version: str) -> Any:
    server = _server_of(session)
    if _is_replayed():
        return _recorded_reply(server, _DISCOVER, {})
    server.remember(_DISCOVER, reply := await send(session, version))
    return reply


@guard.suppress_internal_errors
def _record_reply(server: _Server, request: str, result: Any) -> None:
    method, run = request.partition(" ")[0], recording_run()
    if method == "initialize" or method.endswith("/list") or not parent_span():
        server.remember(request, _dump(result))
        if not server.address and method == "tools/list":
            server.address = _short_hash(sorted(server.effects))
            _register(server)
    elif run and method != "ping":
        record_state(run, _REPLY, {"request": request}, _dump(result))


def _recorded_reply(server: _Server, request: str, params: dict[str, Any]) -> Any:
    if (reply := take_state(_REPLY, {"request": request}) or server.replies.get(request)) is not None:
        return reply
    if request == "initialize":  # the recorded session was opened before `instrument()`
        identity = {"name": "replay", "version": "0"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {}, "serverInfo": identity}
    if request in ("ping", "logging/setLevel", "tools/list"):
        return {"tools": []} if request == "tools/list" else {}
    errors, types = import_module("mcp.shared.exceptions"), import_module("mcp.types")
    message = f"The recorded run did not ask this MCP server for {request}."
    if _is_version_2():
        raise errors.MCPError(_METHOD_NOT_FOUND, message)
    raise errors.McpError(types.ErrorData(code=_METHOD_NOT_FOUND, message=message))


async def _list_tools_once(session: Any, server: _Server, tool: str) -> None:
    """Fetch the annotations of a tool that the application calls without having listed it."""
    if tool in server.effects or "tools/list" in server.replies or runtime.get().settings.disabled:
        return
    with suppress(Exception):  # the call itself will show what is wrong with the server
        page = _dump(await session.list_tools())
        while tool not in server.effects and page.get("nextCursor") and len(server.replies) < _MAX_PAGES:
            params = import_module("mcp.types").PaginatedRequestParams(cursor=page["nextCursor"])
            page = _dump(await session.list_tools(params=params))


class _McpCall(FrameworkToolCall):
    def __init__(self, server: _Server, params: dict[str, Any], result_type: Any) -> None:
        self._server, self._result_type = server, result_type
        self._tool, self._arguments = params["name"], params.get("arguments") or {}
        asked = take_request() or ToolRequest(self._tool, None, None)  # a framework may add a prefix
        effect = runtime.get().settings.effect_of(self._tool) or server.effects.get(self._tool)
        super().__init__(ToolRequest(asked.name, self._arguments, asked.call_id), effect=effect)

    def store(self, active: CallSpan, result: Any) -> None:
        active.set("output", _dump(result))

    def rebuild(self, active: CallSpan, recorded: Any) -> Any:
        return _load(self._result_type, recorded)

    def as_reply(self, text: str, value: Any, recorded: Any) -> Any:
        if type(as_dict(value).get("content")) is list:  # a whole result
            return value
        reply = as_dict(recorded) | {"content": [{"type": "text", "text": text}], "isError": False}
        structured = as_dict(reply.get("structuredContent"))
        if type(value) is dict and structured.keys() != {"result"}:
            return reply | {"structuredContent": value}
        # Servers wrap what is not an object.
        return reply | {
            "structuredContent": {"result": text if type(structured.get("result")) is str else value}
        }

    def with_arguments(self, body: Any, was: dict[str, Any], changed: dict[str, Any]) -> Any:
        if not self._server.connect:
            return super().with_arguments(body, was, changed)
        self._arguments = self._arguments | changed
        return body

    async def run_async(self, body: Callable[[], Awaitable[Any]]) -> Any:
        return await super().run_async(
            self._read_live if interceptor.active and self._server.connect else body
        )

    async def run_within(self, outer: ActiveSpan, body: Callable[[], Awaitable[Any]]) -> Any:
        result = await body()
        if isinstance(outer, CallSpan):
            outer.rejection = flagged_rejection(encode(_dump(result)))
        return result

    async def _read_live(self) -> Any:
        """Make the call in a session of its own, since the replay's session has no server behind it."""
        assert self._server.connect
        with setting(_reading_live, True):
            async with (
                self._server.connect() as streams,
                import_module("mcp").ClientSession(*streams[:2]) as session,
            ):
                # A server's replies have another form in each version of the protocol.
                await (session.discover() if _DISCOVER in self._server.replies else session.initialize())
                return await session.call_tool(self._tool, self._arguments)
