"""The demo's chat: a stand-in for a product's own page, with the feedback button under each answer."""

from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.server.auth import needs
from backtrail.server.pages.forms import Form, with_form
from backtrail.server.pages.rendering import render

_LONGEST_QUESTION = 500


def chat_routes(
    answer: Callable[[str], tuple[str, str | None]], examples: Sequence[str] = ()
) -> list[BaseRoute]:
    """`answer` gives the reply to a question, and its feedback link."""

    @needs("reader")
    def welcome(request: Request) -> Response:
        return render(request, "chat.html", examples=examples, question=None)

    @needs("reader")
    @with_form
    def ask(request: Request, form: Form) -> Response:
        question = form.get("question", "").strip()[:_LONGEST_QUESTION]
        reply, link = answer(question) if question else ("", None)
        # By its path alone, the link works under whichever name this server was reached.
        path = link and urlsplit(link).path
        return render(request, "chat.html", examples=examples, question=question, reply=reply, link=path)

    return [Route("/chat", welcome, name="chat"), Route("/chat", ask, methods=["POST"])]
