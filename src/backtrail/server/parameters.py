"""Declares the parameters that an address takes."""

from collections.abc import Callable
from functools import wraps

from starlette.requests import Request
from starlette.responses import Response

from backtrail.api.query import check_names

Endpoint = Callable[[Request], Response]


def takes(*names: str) -> Callable[[Endpoint], Endpoint]:
    """Refuse any other parameter. A mistyped filter that is ignored would show the wrong data."""

    def guard(endpoint: Endpoint) -> Endpoint:
        @wraps(endpoint)
        def checked(request: Request) -> Response:
            check_names(request.query_params, names)
            return endpoint(request)

        return checked

    return guard
