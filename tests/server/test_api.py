"""The JSON API, /metrics and the webhook, against a real server."""

import json
import os
import time
from datetime import timedelta

import pytest
import time_machine
from prometheus_client.parser import text_string_to_metric_families

from backtrail.errors import BacktrailError
from backtrail.ingest.otlp.requests import read_traces
from backtrail.server.alerts import post_new_findings
from backtrail.settings import load_settings
from backtrail.trace.times import now
from backtrail.workspace import Workspace
from drills.load import PROTOBUF, add_span, new_request, standard_request
from tests.remote.relay import Relay
from tests.serving import Server

HOSTILE = 'a"}\\ <!channel>'


def braked_runs(agent, count=30):
    request, scope = new_request()
    for _ in range(count):
        facts = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": agent,
            "backtrail.brake": "turns",
        }
        add_span(scope, os.urandom(16), b"", "agent", facts)
    return request.SerializeToString()


@pytest.fixture(scope="module")
def reader(shared_server):
    for body in (standard_request(120)[0], braked_runs(HOSTILE)):
        shared_server.client().post("/v1/traces", content=body, headers=PROTOBUF).raise_for_status()
    return shared_server.client("reader")


def test_the_api_gives_what_the_commands_give(reader, shared_server, cli):
    for path, command in {
        "/api/runs?failed=true&limit=7": ("runs", "--failed", "--limit", 7),
        "/api/runs/last": ("show", "last"),
        "/api/signals?agent=support": ("signals", "--agent", "support"),
    }.items():
        given, printed = reader.get(path).json(), cli(*command, "--json", env=shared_server.environment)
        if "storage" in given:  # the server's indexing changes the size
            given["storage"] = printed["storage"]
        assert given == printed, path


def test_a_long_run_is_sent_in_pieces_that_make_the_same_json(server, cli):
    request, scope = new_request()
    root = add_span(scope, trace := os.urandom(16), b"", "agent", {"backtrail.kind": "run"})
    for _ in range(4100):
        add_span(scope, trace, root.span_id, "look", {"backtrail.kind": "tool"})
    server.client().post("/v1/traces", content=request.SerializeToString(), headers=PROTOBUF)
    reply = server.client("reader").get("/api/runs/last")
    assert "content-length" not in reply.headers and reply.json() == cli("show", "last", "--json")


def test_pages_of_runs_hold_each_run_once(reader):
    pages = [reader.get("/api/runs?agent=support&limit=40")]
    while "next" in pages[-1].links:
        pages.append(reader.get(pages[-1].links["next"]["url"]))
    assert [len(page.json()) for page in pages] == [40, 40, 40]
    assert len({run["id"] for page in pages for run in page.json()}) == 120
    assert len(reader.get("/api/runs").json()) == 50


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/api/runs?limit=-1", 400),
        ("/api/runs?limit=many", 400),
        ("/api/runs?agnet=support", 400),
        ("/api/runs?before=nonsense", 400),
        ("/api/signals?since=soon", 400),
        ("/api/compare", 400),
        ("/api/runs/" + "0" * 32, 404),
        ("/api/nothing", 404),
        ("/api/pin?run=last", 405),
    ],
)
def test_a_bad_request_is_explained(reader, path, status):
    reply = reader.get(path)
    assert reply.status_code == status and reply.json()["message"]


def test_the_api_is_read_only_and_lists_what_the_role_may_ask(reader):
    assert reader.post("/api/runs").status_code == reader.delete("/api/runs/last").status_code == 405
    listed = reader.get("/api/").json()
    assert "since" in listed["signals"]["parameters"]["properties"]
    assert not {"pin", "tokens", "audit_list"} & set(listed)


def test_metrics_parse_and_match_the_runs(reader):
    families = text_string_to_metric_families(reader.get("/metrics").text)
    figures = {
        (each.name, *each.labels.values()): each.value for family in families for each in family.samples
    }
    assert figures["backtrail_runs", "support", "answered"] == 120
    assert figures["backtrail_tokens", "support", "in"] == 120 * 1500
    assert figures["backtrail_forced_stop_ratio", HOSTILE] == 1
    assert ("backtrail_cost_usd", HOSTILE) not in figures
    assert figures["backtrail_uploads_total", "stored"] == 2


def test_a_finding_is_posted_once_even_across_restarts_and_again_after_a_failure(data_dir, tmp_path):
    statuses = [500]
    with Relay(answer=lambda *_: (statuses[0], b"")) as hook:
        (tmp_path / "backtrail.toml").write_text(
            f'[alerts]\nwebhook = "{hook.url}/s3cret"\nforced_share = 0.5'
        )
        with Workspace(load_settings()) as workspace:
            workspace.pipeline.write(read_traces(braked_runs(HOSTILE), json=False).spans)
            with pytest.raises(BacktrailError, match="500") as raised:
                post_new_findings(workspace)
            assert "s3cret" not in str(raised.value)
            statuses[0] = 200
            hook.requests.clear()
            with Server(data_dir):
                deadline = time.monotonic() + 30
                while not workspace.store.kv_items("alerts") and time.monotonic() < deadline:
                    time.sleep(0.05)
            post_new_findings(workspace)
            posts = [post for _, _, body in hook.requests if "finding" in (post := json.loads(body))]
            assert len({post["finding"]["key"] for post in posts}) == len(posts)
            assert "alert" in [post["finding"]["kind"] for post in posts]
            assert not any("<!channel>" in post["text"] for post in posts)

            with time_machine.travel(now() + timedelta(days=30)):
                post_new_findings(workspace)
            assert workspace.store.kv_items("alerts") == {}


def test_the_server_ages_its_store_by_itself(data_dir):
    body, (run,) = standard_request(1)
    with Workspace() as workspace:
        workspace.pipeline.write(read_traces(body, json=False).spans)
        (data_dir.parent / "backtrail.toml").write_text("[retention]\ndetail_days = 0\n")
        with Server(data_dir):
            deadline = time.monotonic() + 30
            while workspace.store.spans(run) and time.monotonic() < deadline:
                time.sleep(0.05)
        assert workspace.store.run(run).detail == "expired"
