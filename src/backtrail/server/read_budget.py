"""Gives each request a share of the memory for long runs, until its response has been sent."""

from starlette.types import ASGIApp, Receive, Scope, Send

from backtrail.api.long_reads import ReadBudget


class ReadBudgetMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._budget = app, ReadBudget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._budget.reader():
            await self._app(scope, receive, send)
