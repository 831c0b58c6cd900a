"""Serves the operations over HTTP: the read-only ones under /api/, and all of them under /v1/questions/."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from backtrail.api.catalogue import all_operations, parameters_of
from backtrail.api.query import check_names
from backtrail.api.registry import Operation
from backtrail.api.runs import RunView, run_groups, runs, show
from backtrail.api.syntax import may_be_personal
from backtrail.errors import BacktrailError, NotFound
from backtrail.server.auth import needs, require, workspace_of
from backtrail.server.errors import ApiResponse
from backtrail.server.parameters import takes
from backtrail.store.batching import slices

MAX_PAGE = 1000
_SPANS_AT_ONCE = 2000
# A page's data is also at the page's own name.
_PAGES = {"audit": "audit_list", "feedback": "inbox", "evals": "eval_results"}
_ALSO_TAKEN = {"runs": ("group_by",)}


@needs("reader")
def list_runs(request: Request) -> Response:
    if request.query_params.get("group_by"):
        arguments = _arguments(all_operations()["run_groups"], lambda kind: _from_query(request, kind))
        return ApiResponse(run_groups(workspace_of(request), **arguments))
    arguments = _arguments(all_operations()["runs"], lambda kind: _from_query(request, kind))
    if arguments["limit"] < 0:
        raise BacktrailError(f"The limit cannot be negative. A page holds up to {MAX_PAGE} runs.")
    limit = min(arguments["limit"] or MAX_PAGE, MAX_PAGE)
    # With `after` the nearest runs are kept, so the one to spare would be at the other end.
    spare = 0 if arguments["after"] else 1
    arguments["limit"] = limit + spare
    found = runs(workspace_of(request), **arguments)
    response = ApiResponse([run.summary for run in found[:limit]])
    if len(found) > limit:
        cursor = response.headers["Backtrail-Cursor"] = found[limit - 1].cursor
        if not (arguments["search"] or may_be_personal(arguments["where"] or "")):  # we put none in a URL
            following = request.url.include_query_params(before=cursor)
            response.headers["Link"] = f'<{following.path}?{following.query}>; rel="next"'
    return response


@needs("reader")
@takes()
def one_run(request: Request) -> Response:
    return _answer(show(workspace_of(request), request.path_params["run"]))


def catalogue(request: Request) -> Response:
    caller = require(request, "reader", "auditor")
    return ApiResponse(
        {
            name: {"about": each.function.__doc__, "parameters": _schema(each)}
            for name, each in sorted(all_operations().items())
            if not each.changes and any(map(caller.may, each.roles))
        }
    )


def read(request: Request) -> Response:
    operation = _allowed_operation(request)
    if operation.changes:
        raise HTTPException(405, "The API under /api/ is read-only.", {"Allow": ""})
    arguments = _arguments(operation, lambda kind: _from_query(request, kind))
    return _answer(operation.function(workspace_of(request), **arguments))


async def call(request: Request) -> Response:
    body = await request.body() or b"{}"

    def respond() -> Response:
        operation = _allowed_operation(request)
        arguments = _arguments(operation, lambda kind: msgspec.json.decode(body, type=kind))
        return _answer(operation.function(workspace_of(request), **arguments))

    return await run_in_threadpool(respond)


def _answer(result: Any) -> Response:
    if isinstance(result, RunView) and len(result.spans) > _SPANS_AT_ONCE:
        return StreamingResponse(_in_pieces(result), media_type="application/json")
    return ApiResponse(result)


def _in_pieces(view: RunView) -> Iterator[bytes]:
    """Yield a long run's JSON a few spans at a time. Whole, it would take more memory than the run."""
    rest = {name: field for name, field in msgspec.structs.asdict(view).items() if name != "spans"}
    yield msgspec.json.encode(rest)[:-1] + b',"spans":['
    for number, spans in enumerate(slices(view.spans, _SPANS_AT_ONCE)):
        yield b"," * bool(number) + msgspec.json.encode(spans)[1:-1]
    yield b"]}"


def _allowed_operation(request: Request) -> Operation:
    name = request.path_params["name"]
    if not (operation := all_operations().get(_PAGES.get(name, name))):
        require(request, "reader", "auditor")
        raise NotFound("This server has no such operation. GET /api/ lists the ones it has.")
    require(request, *operation.roles)
    return operation


def _arguments(
    operation: Operation, decode: Callable[[type[msgspec.Struct]], msgspec.Struct]
) -> dict[str, Any]:
    try:
        return msgspec.structs.asdict(decode(parameters_of(operation.function)))
    except (ValueError, RecursionError) as error:
        raise BacktrailError(f"A parameter is wrong: {error}. GET /api/ lists them.") from None


def _from_query(request: Request, kind: type[msgspec.Struct]) -> msgspec.Struct:
    check_names(request.query_params, (*kind.__struct_fields__, *_ALSO_TAKEN.get(kind.__name__, ())))
    given = {name: text for name, text in request.query_params.items() if text or name == "env"}
    return msgspec.convert(given, kind, strict=False)


def _schema(operation: Operation) -> Any:
    _, components = msgspec.json.schema_components([parameters_of(operation.function)])
    return components[operation.function.__name__]


ROUTES = [
    Route("/api/runs", list_runs),
    Route("/api/runs/{run}", one_run),
    Route("/api/", catalogue),
    Route("/api/{name}", read),
    Route("/v1/questions/{name}", call, methods=["POST"]),
]
