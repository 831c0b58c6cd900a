"""Opens a whole value for a page. It takes a POST, since each opening is audited."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.runs import find_run
from backtrail.api.whole_values import whole_value
from backtrail.errors import Denied, Expired, NotFound
from backtrail.llm.messages import parse_embedded_json
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages.forms import Form, with_form
from backtrail.server.pages.rendering import render
from backtrail.trace.values import encode

MAX_CHARS = 1_000_000  # a browser takes seconds to lay out more


@needs("reader")
@with_form
def open_value(request: Request, form: Form) -> Response:
    workspace, span, part = workspace_of(request), form.get("span", ""), form.get("part", "output")
    run, raw = find_run(workspace, request.path_params["run"]).summary, form.get("raw") == "1"
    asked = {"run": run, "span": span, "part": part, "raw": raw}
    try:
        value = parse_embedded_json(whole_value(workspace, run.id, span, part, raw).value)
    except Denied:
        return render(request, "whole.html", 403, asked=asked, lacks_key=True)
    except (Expired, NotFound) as error:
        return render(
            request, "whole.html", 410 if isinstance(error, Expired) else 404, problem=str(error), asked=asked
        )
    text = value if type(value) is str else msgspec.json.format(encode(value)).decode()
    return render(
        request,
        "whole.html",
        shown=text[:MAX_CHARS],
        left_out=len(text[MAX_CHARS:]),
        is_text=text is value,
        asked=asked,
    )


ROUTES: list[BaseRoute] = [Route("/runs/{run}/whole", open_value, methods=["POST"])]
