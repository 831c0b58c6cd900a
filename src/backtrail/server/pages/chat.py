"""Serves the demo's chat, which plays a product's own page with a feedback button under each answer."""

import secrets
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.server.auth import needs
from backtrail.server.pages.forms import Form, with_form
from backtrail.server.pages.rendering import render, see, url
from backtrail.server.parameters import takes

_LONGEST_QUESTION = 500
_EXCHANGES_KEPT = 200


class _AnsweredQuestion(NamedTuple):
    id: str
    question: str
    reply: str
    link: str | None


def chat_routes(
    answer: Callable[[str], tuple[str, str | None]], examples: Sequence[str] = ()
) -> list[BaseRoute]:
    """Return the chat's routes. `answer` gives the reply to a question, and its feedback link."""

    exchanges: deque[_AnsweredQuestion] = deque(maxlen=_EXCHANGES_KEPT)  # unmasked, so in memory only

    @needs("reader")
    @takes("answer")
    def show_chat(request: Request) -> Response:
        named = (each for each in list(exchanges) if each.id == request.query_params.get("answer"))
        return render(request, "chat.html", examples=examples, exchange=next(named, None))

    @needs("reader")
    @with_form
    def ask(request: Request, form: Form) -> Response:
        """Answer, then redirect, so that Back and reload never ask the agent again."""
        if not (question := form.get("question", "").strip()[:_LONGEST_QUESTION]):
            return see("/chat")
        reply, link = answer(question)
        # By its path alone, the link works under whichever name this server was reached.
        exchanges.append(
            exchange := _AnsweredQuestion(secrets.token_hex(8), question, reply, link and urlsplit(link).path)
        )
        return see(url("/chat", answer=exchange.id))

    return [Route("/chat", show_chat, name="chat"), Route("/chat", ask, methods=["POST"])]
