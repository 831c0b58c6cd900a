"""Two servers on one ClickHouse, which share nothing else but a key folder."""

import os

import pytest

from drills.load import PROTOBUF, add_span, new_request
from tests.remote.test_agents_elsewhere import AGENT
from tests.server.test_otlp_http import AGENT as ROOT
from tests.server.test_otlp_http import TOOL
from tests.serving import Server

pytest.importorskip("chdb")


def test_any_request_may_go_to_either(tmp_path, script, cli):
    from tests.store.clickhouse.front import Front
    from tests.store.clickhouse_backend import fresh_url

    with Front() as front, fresh_url(front.url()) as url:
        shared = {"BACKTRAIL_STORE": url, "BACKTRAIL_KEYS": str(tmp_path / "keys")}
        with Server(tmp_path / "one", **shared) as one, Server(tmp_path / "two", **shared) as two:
            token = cli("token", "create", "me", "--role", "admin", "--json", env=one.environment)["token"]
            laptop = os.environ | {"BACKTRAIL_TOKEN": token, "BACKTRAIL_KEYS": shared["BACKTRAIL_KEYS"]}
            via_one, via_two = (laptop | {"BACKTRAIL_URL": server.url} for server in (one, two))

            trace, (first, first_scope), (second, second_scope) = os.urandom(16), new_request(), new_request()
            root = add_span(first_scope, trace, b"", "invoke_agent support", ROOT)
            add_span(second_scope, trace, root.span_id, "tool", TOOL)
            for server, request in ((two, second), (one, first), (one, second)):
                reply = server.client().post(
                    "/v1/traces", content=request.SerializeToString(), headers=PROTOBUF
                )
                assert reply.status_code == 200
            summary = cli("show", trace.hex(), "--json", env=via_two)["run"]
            assert (summary["stop"], summary["tool_calls"]) == ("answered", 1)

            run = script(AGENT, env=via_one).stdout.strip()
            assert cli("reveal", run, "--json", env=via_two)
            assert cli("signals", "--json", env=via_one)["runs"] == 2
            verdict = cli("audit", "verify", "--json", env=via_one)
            assert (verdict["ok"], verdict["chains"]) == (True, 2)

            assert two.client().get(one.sign_in.removeprefix(one.url)).status_code == 303
            cli("token", "revoke", "me", env=via_one)
            assert "revoked" in cli("runs", env=via_two, status=2).stderr
            assert "Unexpected" not in one.log + two.log
