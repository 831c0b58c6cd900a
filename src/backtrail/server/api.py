"""The questions over HTTP: the read-only ones under /api/, and all of them under /v1/questions/."""

from collections.abc import Callable
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from backtrail.api.catalogue import all_operations, parameters_of
from backtrail.api.registry import Operation
from backtrail.api.runs import runs, show
from backtrail.errors import BacktrailError, NotFound
from backtrail.server.auth import needs, require, workspace_of
from backtrail.server.errors import Document

MAX_PAGE = 1000
# A page's data is also at the page's own name.
_PAGES = {"audit": "audit_list", "feedback": "inbox", "evals": "eval_results"}


@needs("reader")
def list_runs(request: Request) -> Response:
    arguments = _arguments(all_operations()["runs"], lambda kind: _from_query(request, kind))
    if arguments["limit"] < 0:
        raise BacktrailError(f"The limit cannot be negative. A page holds up to {MAX_PAGE} runs.")
    limit = min(arguments["limit"] or MAX_PAGE, MAX_PAGE)
    # With `after` the nearest runs are kept, so the one to spare would be at the other end.
    spare = 0 if arguments["after"] else 1
    arguments["limit"] = limit + spare
    found = runs(workspace_of(request), **arguments)
    response = Document([run.summary for run in found[:limit]])
    if len(found) > limit:
        cursor = response.headers["Backtrail-Cursor"] = found[limit - 1].cursor
        if not arguments["search"]:  # which may be a customer's value, and we put none in a URL
            following = request.url.include_query_params(before=cursor)
            response.headers["Link"] = f'<{following.path}?{following.query}>; rel="next"'
    return response


@needs("reader")
def one_run(request: Request) -> Response:
    return Document(show(workspace_of(request), request.path_params["run"]))


def catalogue(request: Request) -> Response:
    caller = require(request, "reader", "auditor")
    return Document(
        {
            name: {"about": each.answer.__doc__, "parameters": _schema(each)}
            for name, each in sorted(all_operations().items())
            if not each.changes and any(map(caller.may, each.roles))
        }
    )


def read(request: Request) -> Response:
    question = _allowed_question(request)
    if question.changes:
        raise HTTPException(405, "The API under /api/ is read-only.", {"Allow": ""})
    arguments = _arguments(question, lambda kind: _from_query(request, kind))
    return Document(question.answer(workspace_of(request), **arguments))


async def ask(request: Request) -> Response:
    body = await request.body() or b"{}"

    def answer() -> Response:
        question = _allowed_question(request)
        arguments = _arguments(question, lambda kind: msgspec.json.decode(body, type=kind))
        return Document(question.answer(workspace_of(request), **arguments))

    return await run_in_threadpool(answer)


def _allowed_question(request: Request) -> Operation:
    name = request.path_params["name"]
    if not (question := all_operations().get(_PAGES.get(name, name))):
        require(request, "reader", "auditor")
        raise NotFound("This server knows no such question. GET /api/ lists those that it does.")
    require(request, *question.roles)
    return question


def _arguments(
    question: Operation, decode: Callable[[type[msgspec.Struct]], msgspec.Struct]
) -> dict[str, Any]:
    try:
        return msgspec.structs.asdict(decode(parameters_of(question.answer)))
    except (ValueError, RecursionError) as error:
        raise BacktrailError(f"A parameter is wrong: {error}. GET /api/ lists them.") from None


def _from_query(request: Request, kind: type[msgspec.Struct]) -> msgspec.Struct:
    given = {name: text for name, text in request.query_params.items() if text or name == "env"}
    return msgspec.convert(given, kind, strict=False)


def _schema(question: Operation) -> Any:
    _, components = msgspec.json.schema_components([parameters_of(question.answer)])
    return components[question.answer.__name__]


ROUTES = [
    Route("/api/runs", list_runs),
    Route("/api/runs/{run}", one_run),
    Route("/api/", catalogue),
    Route("/api/{name}", read),
    Route("/v1/questions/{name}", ask, methods=["POST"]),
]
