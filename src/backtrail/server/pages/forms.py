"""Passes a submitted form to an endpoint."""

from collections.abc import Awaitable, Callable

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

Form = dict[str, str]


async def form_of(request: Request) -> Form:
    async with request.form(max_files=0, max_fields=50) as fields:
        return {name: str(value) for name, value in fields.items()}


def with_form(handle: Callable[[Request, Form], Response]) -> Callable[[Request], Awaitable[Response]]:
    """Parse the form and call the handler with it, in a thread, since it uses the store."""

    async def endpoint(request: Request) -> Response:
        return await run_in_threadpool(handle, request, await form_of(request))

    return endpoint
