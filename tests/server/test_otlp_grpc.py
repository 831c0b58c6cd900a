"""OTLP over gRPC, against a real server."""

import gzip
import re

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.metrics.export import MetricExportResult, MetricsData
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from backtrail.server.decompression import MAX_BODY
from drills.load import incomplete, standard_request
from tests.ingest.test_conventions import GENAI
from tests.server.test_otlp_http import AGENT, TOOL, shown
from tests.serving import Server

Code = grpc.StatusCode


def address_of(server):
    return re.search(r"gRPC on (\S+:\d+)", server.log)[1]


def export(server, body, compression=None, **metadata):
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address_of(server), options, compression) as channel:
        call = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        try:
            call(body, metadata=list(metadata.items()), timeout=60)
        except grpc.RpcError as error:
            return error.code()
    return Code.OK


def bearer(server, role):
    return f"Bearer {server.token(role).partition('.')[0]}"


@pytest.fixture(scope="module")
def grpc_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("grpc"), "--grpc-port", "0") as server:
        yield server
        assert server.stop() == 0
    assert "Unexpected" not in server.log and "Traceback" not in server.log, server.log


@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_a_stock_exporters_run_equals_the_one_sent_over_http(grpc_server, shared_server, compression):
    provider = TracerProvider(shutdown_on_exit=False)
    for exporter in (
        GrpcExporter(address_of(grpc_server), insecure=True, compression=compression),
        HttpExporter(f"{shared_server.url}/v1/traces"),
    ):
        provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    with tracer.start_as_current_span("agent", attributes=AGENT) as root:
        tracer.start_span("chat", attributes=GENAI).end()
        tracer.start_span("tool", attributes=TOOL | {"gen_ai.tool.call.result": "shipped " * 500}).end()
    provider.shutdown()
    over_grpc, over_http = (
        shown(server, f"{root.get_span_context().trace_id:032x}") for server in (grpc_server, shared_server)
    )
    assert over_grpc["run"] == over_http["run"] and over_grpc["run"]["tokens_in"] == 100
    assert [(span["id"], span["output"] and span["output"]["size"]) for span in over_grpc["spans"]] == [
        (span["id"], span["output"] and span["output"]["size"]) for span in over_http["spans"]
    ]


def test_metrics_are_accepted(grpc_server):
    exporter = OTLPMetricExporter(address_of(grpc_server), insecure=True)
    assert exporter.export(MetricsData([])) is MetricExportResult.SUCCESS
    exporter.shutdown()


def test_tokens_are_checked_as_over_http(grpc_server):
    body, ids = standard_request(1)
    assert export(grpc_server, body, authorization="Bearer revoked") is Code.UNAUTHENTICATED
    assert export(grpc_server, body, authorization=bearer(grpc_server, "reader")) is Code.PERMISSION_DENIED
    assert export(grpc_server, body, forwarded="for=192.0.2.1") is Code.UNAUTHENTICATED
    assert incomplete(grpc_server, ids)
    assert export(grpc_server, body, authorization=bearer(grpc_server, "writer")) is Code.OK
    assert not incomplete(grpc_server, ids)


def test_a_server_that_others_can_reach_needs_a_token(data_dir):
    with Server(data_dir, "--grpc-port", "0", "--allow-host", "traces.example.com") as server:
        assert export(server, b"") is Code.UNAUTHENTICATED
        assert export(server, b"", authorization=bearer(server, "writer")) is Code.OK


def test_what_is_refused_is_counted(grpc_server):
    assert export(grpc_server, b"\xff\xff") is Code.INVALID_ARGUMENT
    assert export(grpc_server, bytes(MAX_BODY + 1)) is Code.RESOURCE_EXHAUSTED
    assert export(grpc_server, bytes(MAX_BODY + 1), grpc.Compression.Gzip) is Code.RESOURCE_EXHAUSTED
    assert export(grpc_server, gzip.compress(bytes(2**20)) * 2000) is Code.RESOURCE_EXHAUSTED
    assert grpc_server.peak_megabytes() < 300
    with grpc_server.workspace() as workspace:
        assert workspace.store.losses() == {"requests_unreadable": 1, "requests_too_large": 3}


def test_a_port_that_is_taken_is_an_error(grpc_server, data_dir):
    with pytest.raises(RuntimeError, match="Choose another with --grpc-port"):
        Server(data_dir, "--grpc-port", address_of(grpc_server).rpartition(":")[2]).start()
