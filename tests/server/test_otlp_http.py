"""OTLP/HTTP, as its specification and the cases ask, against a real server."""

import gzip
import http.client
import json
import os
import resource
import signal
import threading
import time
import urllib.error
import urllib.request
import zlib

import apsw
import pytest
import zstandard
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from backtrail.server.decompression import MAX_BODY
from drills.load import PROTOBUF, add_span, incomplete, new_request, standard_request
from tests.serving import Server

JSON = {"Content-Type": "application/json"}
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "support"}
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "look_up"}
FIGURES = ("turns", "tool_calls", "tokens_in", "tokens_cached", "tokens_out")


def post(server, body, headers=PROTOBUF, path="/v1/traces"):
    body = body.SerializeToString() if hasattr(body, "SerializeToString") else body
    return server.client().post(path, content=body, headers=headers)


def shown(server, run):
    return server.client("reader").get(f"/api/runs/{run}").json()


def json_request(*spans):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}], "novel": 1}]}).encode()


def json_span(trace, **fields):
    attributes = [{"key": key, "value": {"stringValue": value}} for key, value in TOOL.items()]
    times = {"startTimeUnixNano": "1790000000000000000", "endTimeUnixNano": 1790000001000000000}
    return (
        {"traceId": trace, "spanId": os.urandom(8).hex(), "name": "t", "attributes": attributes}
        | times
        | fields
    )


def test_every_capture_gives_its_figures_and_leaves_no_planted_value(server, shared, stored_bytes):
    reader, seen, planted = server.client("reader"), set(), set()
    captures = sorted((shared / "otlp").glob("*/expected.json"))
    assert captures
    for file in captures:
        expected, name = json.loads(file.read_text()), file.parent.name
        for request in expected["requests"] * 2:  # sent twice, nothing doubles
            headers = {"Content-Type": request["content_type"]}
            headers["Content-Encoding"] = request["content_encoding"] or "identity"
            body = (file.parent / request["file"]).read_bytes()
            assert post(server, body, headers, request["path"]).status_code == 200, name
        new = [run for run in reader.get("/api/runs").json() if run["id"] not in seen]
        seen |= {run["id"] for run in new}
        assert len(new) == expected["runs"], name
        (run,) = new
        assert {key: run[key] for key in FIGURES} == {key: expected[key] for key in FIGURES}, name
        assert expected["tool_errors"] in (None, run["tool_errors"] + run["rejections"]), name
        assert run["models"] == [expected["model"]], name
        assert all(kept in json.dumps(shown(server, run["id"])) for kept in expected["kept"]), name
        planted |= set(expected["planted"])
    everything = stored_bytes() + server.log.encode()
    assert [value for value in planted if value.encode() in everything] == []


def test_a_stock_exporter_with_a_writers_token(shared_server):
    headers = {"Authorization": f"Bearer {shared_server.token('writer').partition('.')[0]}"}
    exporter = OTLPSpanExporter(
        f"{shared_server.url}/v1/traces", headers=headers, compression=Compression.Gzip
    )
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    with tracer.start_as_current_span("agent", attributes=AGENT) as root:
        tracer.start_span("tool", attributes=TOOL).end()
    provider.shutdown()
    run = shown(shared_server, f"{root.get_span_context().trace_id:032x}")["run"]
    assert (run["agent"], run["tool_calls"], run["stop"]) == ("support", 1, "answered")


def test_an_email_reaches_no_file_and_no_log_line(server, stored_bytes):
    email, trace = "ewa.nowicka@example.com", os.urandom(16)
    request, scope = new_request()
    request.resource_spans[0].resource.attributes.add(key="service.name").value.string_value = email
    arguments = json.dumps({email: {"url": f"https://shop.test/?to={email.replace('@', '%40')}"}})
    values = {"gen_ai.tool.call.arguments": arguments.replace("@", "\\u0040"), "note": email}
    span = add_span(scope, trace, b"", f"mail {email}", TOOL | values)
    span.status.code, span.status.message = 2, f"cannot reach {email}"
    span.events.add(name="exception").attributes.add(key="exception.message").value.string_value = email
    logs = ExportLogsServiceRequest()
    record = logs.resource_logs.add().scope_logs.add().log_records.add(trace_id=trace, span_id=span.span_id)
    record.event_name, record.body.string_value = "gen_ai.user.message", f"I am {email}"
    assert post(server, request).status_code == post(server, logs, path="/v1/logs").status_code == 200
    assert post(server, f'{{"resourceSpans": "{email}"}}', JSON).status_code == 400

    found = server.client("reader").get("/api/runs", params={"search": email, "limit": 1})
    assert [run["id"] for run in found.json()] == [trace.hex()]
    assert b"nowicka" not in stored_bytes() + server.log.encode() + str(found.headers).encode()


def test_a_run_of_33000_spans_that_arrives_in_pieces(shared_server):
    trace = os.urandom(16)
    request, scope = new_request()
    root = add_span(scope, trace, b"", "agent", AGENT).span_id
    for _ in range(110):
        for _ in range(300):
            add_span(scope, trace, root, "tool", TOOL)
        assert post(shared_server, request).status_code == 200
        request, scope = new_request()
    view = shown(shared_server, trace.hex())
    assert view["run"]["tool_calls"] == 33_000 == sum(span["kind"] == "tool" for span in view["spans"])


def test_children_first_a_cycle_an_early_end_and_a_late_root(shared_server):
    trace, root_id = os.urandom(16), os.urandom(8)
    request, scope = new_request()
    backwards, first, second = (
        add_span(scope, trace, root_id, "tool", TOOL | {"gen_ai.tool.name": name}) for name in "abc"
    )
    backwards.end_time_unix_nano -= 10**9
    first.parent_span_id, second.parent_span_id = second.span_id, first.span_id
    post(shared_server, request)
    early = shown(shared_server, trace.hex())
    assert {span.span_id.hex() for span in scope.spans} <= {span["id"] for span in early["spans"]}
    assert all((span["duration_s"] or 0) >= 0 for span in early["spans"])

    request, scope = new_request()
    add_span(scope, trace, b"", "agent", AGENT, time.time_ns() - 3600 * 10**9).span_id = root_id
    post(shared_server, request)
    late = shown(shared_server, trace.hex())
    assert (late["run"]["agent"], late["run"]["stop"], late["run"]["tool_calls"]) == (
        "support",
        "answered",
        3,
    )
    assert late["spans"][0]["id"] == root_id.hex()


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("identity", lambda body: body),
        ("identity", lambda body: iter([body[:100], body[100:]])),  # chunked
        ("gzip", gzip.compress),
        ("GZIP", lambda body: gzip.compress(body[:100]) + gzip.compress(body[100:])),
        ("deflate", zlib.compress),
        ("zstd", zstandard.compress),
    ],
)
def test_each_encoding_is_stored_and_answered_in_kind(shared_server, encoding, pack):
    body, ids = standard_request(1)
    reply = post(shared_server, pack(body), PROTOBUF | {"Content-Encoding": encoding})
    assert (reply.status_code, reply.headers["content-type"], reply.content) == (
        200,
        "application/x-protobuf",
        b"",
    )
    assert not incomplete(shared_server, ids)

    trace = os.urandom(16).hex()
    headers = {"Content-Type": "Application/JSON; charset=utf-8", "Content-Encoding": encoding}
    reply = post(shared_server, pack(json_request(json_span(trace.upper()))), headers)
    assert (reply.status_code, reply.headers["content-type"], reply.json()) == (200, "application/json", {})
    assert shown(shared_server, trace)["run"]["duration_s"] == 1


@pytest.mark.parametrize("path", ["/v1/traces", "/v1/logs"])
@pytest.mark.parametrize(("body", "headers"), [(b"", PROTOBUF), (b"", JSON), (b"{}", JSON)])
def test_an_empty_request_succeeds(shared_server, path, body, headers):
    assert post(shared_server, body, headers, path).status_code == 200


@pytest.mark.parametrize(("body", "headers", "reply"), [(b"\n\x00", PROTOBUF, b""), (b"{}", JSON, b"{}")])
def test_metrics_are_accepted_and_dropped(shared_server, body, headers, reply):
    answer = post(shared_server, body, headers, "/v1/metrics")
    assert (answer.status_code, answer.content) == (200, reply)


def test_a_stock_exporters_default_batch_is_stored(server):
    trace = os.urandom(16)
    request, scope = new_request()
    for number in range(512):
        reply = f"{number} " + "was shipped " * 6000
        add_span(scope, trace, b"", "tool", TOOL | {"gen_ai.tool.call.result": reply})
    assert request.ByteSize() > 32 * 2**20
    assert post(server, request).status_code == 200
    assert shown(server, trace.hex())["run"]["tool_calls"] == 512
    assert server.peak_megabytes() < 400


def test_doctor_counts_what_was_refused(server, cli):
    assert post(server, bytes(MAX_BODY + 1)).status_code == 413
    assert post(server, b"{", JSON).status_code == 400
    assert post(server, json_request(json_span("no id"), json_span("no id")), JSON).status_code == 200
    lost = {"requests_too_large": 1, "requests_unreadable": 1, "spans_unreadable": 2}
    assert cli("doctor", "--json")["lost"] == lost


def test_one_bad_span_is_a_partial_success(shared_server):
    request, scope = new_request()
    good = add_span(scope, os.urandom(16), b"", "tool", TOOL)
    add_span(scope, b"short", b"", "tool", TOOL)
    partial = ExportTraceServiceResponse.FromString(post(shared_server, request).content).partial_success
    assert partial.rejected_spans == 1 and partial.error_message
    assert shown(shared_server, good.trace_id.hex())["run"]["tool_calls"] == 1

    trace = os.urandom(16).hex()
    reply = post(shared_server, json_request(json_span("no id"), json_span(trace)), JSON)
    assert reply.json()["partialSuccess"]["rejectedSpans"] == "1"
    assert shown(shared_server, trace)["run"]["tool_calls"] == 1


def test_a_malformed_body_is_a_400_that_says_why(shared_server):
    for body, encoding in (
        (b"\xff\xff\xff", ""),
        (b"plain", "gzip"),
        (gzip.compress(b"x" * 99, mtime=0)[:-9], "gzip"),
        (zlib.compress(b"")[:-2], "deflate"),
    ):
        reply = post(shared_server, body, PROTOBUF | {"Content-Encoding": encoding})
        assert reply.status_code == 400 and Status.FromString(reply.content).message
    for body in (b"{", b"[1]", b"\xff", b'{"resourceSpans":' + b"[" * 100_000):
        reply = post(shared_server, body, JSON)
        assert reply.status_code == 400 and reply.json()["message"], body[:20]
    assert post(shared_server, b"{}", {"Content-Type": "text/plain"}).status_code == 415
    assert post(shared_server, b"{}", JSON | {"Content-Encoding": "br"}).status_code == 415
    assert shared_server.client().get("/v1/traces").status_code == 405


def test_a_body_over_the_limit_is_a_413_within_a_memory_cap(data_dir):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (600 * 2**20,) * 2)

    megabyte = bytes(2**20)
    with Server(data_dir, before_start=cap_memory) as server:
        oversized = [
            (bytes(MAX_BODY + 1), ""),
            (iter([megabyte] * 100), ""),
            (gzip.compress(megabyte) * 2000, "gzip"),
            (zlib.compress(megabyte * 100, 1), "deflate"),
            (zstandard.compress(megabyte) * 2000, "zstd"),
        ]
        for body, encoding in oversized:
            reply = post(server, body, PROTOBUF | {"Content-Encoding": encoding})
            assert reply.status_code == 413 and "MiB" in Status.FromString(reply.content).message
        assert server.client().post("/signin", data={"token": "x" * 2**21}).status_code == 413
        assert server.peak_megabytes() < 250 and "Unexpected" not in server.log
        assert post(server, standard_request(1)[0]).status_code == 200


@pytest.mark.parametrize(("headers", "status"), [({}, 413), ({"Authorization": "Bearer revoked"}, 401)])
def test_a_client_that_sends_all_before_it_reads_still_gets_the_status(shared_server, headers, status):
    request = urllib.request.Request(
        f"{shared_server.url}/v1/traces", bytes(MAX_BODY + 1), PROTOBUF | headers
    )
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    with refusal.value as reply:
        assert reply.status == status


def test_a_busy_store_is_a_503_to_retry_and_healthz_says_so(server):
    body, ids = standard_request(1)
    other = apsw.Connection(str(server.folder / "traces.db"))
    other.set_busy_timeout(5000)
    other.execute("BEGIN IMMEDIATE")
    health = []
    asking = threading.Thread(target=lambda: health.append(server.client().get("/healthz")))
    asking.start()
    reply = post(server, body)
    asking.join()
    other.close()
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert health[0].status_code == 503 and str(server.folder) not in health[0].text + reply.text
    assert post(server, body).status_code == server.client().get("/healthz").status_code == 200
    assert not incomplete(server, ids)


def test_on_clickhouse_what_was_acknowledged_outlives_a_kill(data_dir, tmp_path):
    body, ids = standard_request(3)
    with (
        Server(data_dir, BACKTRAIL_STORE=f"chdb://{tmp_path / 'engine'}") as server,
        server.client() as browser,
    ):
        browser.get(server.sign_in)
        assert post(server, body).status_code == 200
        server.kill()
        server.start()
        assert {run["id"] for run in browser.get("/api/runs").json()} == set(ids)


def test_sigterm_lets_a_request_under_way_finish(server):
    body, ids = standard_request(5)
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)

    def interrupted_upload():
        yield body[:100]
        server.client().get("/healthz")  # by its answer, the server has also read our headers
        server.process.send_signal(signal.SIGTERM)
        time.sleep(0.4)
        yield body[100:]

    connection.request("POST", "/v1/traces", interrupted_upload(), PROTOBUF)
    assert connection.getresponse().status == 200
    assert server.process.wait(30) == 0
    assert not incomplete(server, ids) and not (server.folder / "server.url").exists()
