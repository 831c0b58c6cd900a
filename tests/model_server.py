"""A scriptable model on loopback: OpenAI's chat completions and responses, and Anthropic's messages.

with ModelServer(Say(calls=[("order_status", {"order": "ZAM-1"})]), "It has shipped.") as server:
    OpenAI(base_url=server.url, api_key="test")        # Anthropic(base_url=server.origin, api_key="test")
"""

import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments), or (name, arguments, call id)
    items: list = field(default_factory=list)  # further output of the Responses API, such as a shell call
    model: str | None = None  # as answered; by default the one asked for
    tokens_in: int | None = 100  # cache reads and writes included; None sends no usage
    tokens_out: int = 20
    cached: int = 0
    cache_write: int = 0
    finish: str | None = None  # Chat Completions' `finish_reason`, if it is not the usual one
    status: int = 200  # any other sends `text` as an error
    events: int | None = None  # of a stream, after which the connection breaks
    error: dict | None = None  # an event that follows those in place of the break


class ModelServer:
    """Gives the script's items in turn, and its last one from then on.

    An item is a `Say`, a string, or a function from the request's body to one of those.
    """

    def __init__(self, *script):
        self.script = list(script) or ["Hello."]
        self.requests = []  # bodies
        self.headers = []
        self._lock = threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._http.request_queue_size = 128
        self._http.server_bind()
        self._http.server_activate()
        self._http.model = self
        self._http.handle_error = lambda *_: None  # a client may hang up in mid-stream
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.origin}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, body, headers):
        with self._lock:
            self.requests.append(body)
            self.headers.append(headers)
            number = len(self.requests)
            item = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        try:
            item = item(body) if callable(item) else item
        except Exception as error:
            item = Say(f"the script raised {error!r}", status=400)
        return Say(item) if isinstance(item, str) else item, number


@pytest.fixture
def model_server():
    """Set its `script`."""
    with ModelServer() as server:
        yield server


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        dialect = _DIALECTS.get(self.path.partition("?")[0].rpartition("/")[2])
        if dialect is None:
            return self._send(404, "application/json", json.dumps({"error": {"message": "no such path"}}))
        say, number = self.server.model.answer(body, {k.lower(): v for k, v in self.headers.items()})
        if say.status != 200:
            failure = {"type": "error", "error": {"type": "api_error", "message": say.text}}
            return self._send(say.status, "application/json", json.dumps(failure))
        whole, events = dialect
        calls = [(*call, f"call_{number}_{n}")[:3] for n, call in enumerate(say.calls)]
        response = whole(say, calls, number) | {"model": say.model or body.get("model")}
        if not body.get("stream"):
            return self._send(200, "application/json", json.dumps(response))
        sent = list(events(response, body))[: say.events]
        if say.error:
            sent.append(f"event: error\ndata: {json.dumps(say.error)}\n\n")
        return self._send(200, "text/event-stream", *sent, breaks=bool(say.events and not say.error))

    def _send(self, status, content_type, *pieces, breaks=False):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("retry-after-ms", "1")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        chunks = (b"%x\r\n%b\r\n" % (len(data), data) for data in map(str.encode, pieces))
        self.wfile.write(b"".join(chunks) + (b"" if breaks else b"0\r\n\r\n"))
        self.close_connection |= breaks

    def log_message(self, *_):
        pass


def _words(text):
    return re.findall(r"\S+\s*|\s+", text)


def _event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def _chat(say, calls, number):
    message = {"role": "assistant", "content": say.text or None}
    if calls:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
            for name, given, call_id in calls
        ]
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": say.finish or ("tool_calls" if calls else "stop"),
    }
    response = {"id": f"chatcmpl-{number}", "object": "chat.completion", "created": 1, "choices": [choice]}
    if say.tokens_in is not None:
        response["usage"] = {
            "prompt_tokens": say.tokens_in,
            "completion_tokens": say.tokens_out,
            "total_tokens": say.tokens_in + say.tokens_out,
            "prompt_tokens_details": {"cached_tokens": say.cached, "cache_write_tokens": say.cache_write},
        }
    return response


def _chat_events(response, body):
    head = {key: response[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    [choice] = response["choices"]
    deltas = [{"role": "assistant"}, *({"content": w} for w in _words(choice["message"]["content"] or ""))]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        parts = [call | {"function": call["function"] | {"arguments": ""}}]
        parts += [{"function": {"arguments": word}} for word in _words(call["function"]["arguments"])]
        deltas += [{"tool_calls": [{"index": index, **part}]} for part in parts]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if "usage" in response and (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": response["usage"]})
    return [*(f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks), "data: [DONE]\n\n"]


def _response(say, calls, number):
    text = {"type": "output_text", "text": say.text, "annotations": []}
    output = [{"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [text]}]
    output = (output if say.text else []) + [
        {"type": "function_call", "id": f"fc_{n}", "call_id": n, "name": name, "arguments": json.dumps(given)}
        for name, given, n in calls
    ]
    response = {"id": f"resp_{number}", "object": "response", "created_at": 1, "status": "completed"}
    response |= {"output": [item | {"status": "completed"} for item in (*output, *say.items)]}
    response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    if say.tokens_in is not None:
        response["usage"] = {
            "input_tokens": say.tokens_in,
            "input_tokens_details": {"cached_tokens": say.cached, "cache_write_tokens": say.cache_write},
            "output_tokens": say.tokens_out,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": say.tokens_in + say.tokens_out,
        }
    return response


def _response_events(response, body):
    events = [("created", {"response": response | {"output": [], "usage": None, "status": "in_progress"}})]
    for index, item in enumerate(response["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            [part] = item["content"]
            within = at | {"content_index": 0, "logprobs": []}
            events.append(("output_item.added", at | {"item": item | {"content": []}}))
            events.append(("content_part.added", within | {"part": part | {"text": ""}}))
            events += [("output_text.delta", within | {"delta": word}) for word in _words(part["text"])]
            events.append(("output_text.done", within | {"text": part["text"]}))
            events.append(("content_part.done", within | {"part": part}))
        else:
            events.append(("output_item.added", at | {"item": item | {"arguments": ""}}))
            events += [
                ("function_call_arguments.delta", at | {"delta": w}) for w in _words(item["arguments"])
            ]
            events.append(("function_call_arguments.done", at | {"arguments": item["arguments"]}))
        events.append(("output_item.done", at | {"item": item}))
    events.append(("completed", {"response": response}))
    return [
        _event(f"response.{kind}", sequence_number=n, **fields) for n, (kind, fields) in enumerate(events)
    ]


def _message(say, calls, number):
    content = [{"type": "text", "text": say.text}] if say.text else []
    content += [{"type": "tool_use", "id": n, "name": name, "input": given} for name, given, n in calls]
    response = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": content}
    response |= {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    if say.tokens_in is not None:
        response["usage"] = {
            "input_tokens": say.tokens_in - say.cached - say.cache_write,
            "cache_read_input_tokens": say.cached,
            "cache_creation_input_tokens": say.cache_write,
            "output_tokens": say.tokens_out,
        }
    return response


def _message_events(response, body):
    usage = response.get("usage", {})
    start = response | {"content": [], "stop_reason": None, "usage": usage and usage | {"output_tokens": 1}}
    yield _event("message_start", message=start)
    for index, block in enumerate(response["content"]):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": w} for w in _words(block["text"])]
        else:
            pieces = _words(json.dumps(block["input"]))
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": p} for p in pieces]
        yield _event("content_block_start", index=index, content_block=block | empty)
        yield from (_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield _event("content_block_stop", index=index)
    ending = {"stop_reason": response["stop_reason"], "stop_sequence": None}
    yield _event("message_delta", delta=ending, usage=usage and {"output_tokens": usage["output_tokens"]})
    yield _event("message_stop")


_DIALECTS = {
    "completions": (_chat, _chat_events),
    "responses": (_response, _response_events),
    "messages": (_message, _message_events),
}
