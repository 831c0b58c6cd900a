"""Tokens, roles, signing in, and the Host and Origin checks, against a real server."""

import asyncio
from datetime import timedelta
from types import NoneType
from typing import get_type_hints

import httpx
import pytest
import time_machine
from hypothesis import given
from hypothesis import strategies as st

from backtrail.api.catalogue import all_operations
from backtrail.errors import BacktrailError, Denied
from backtrail.privacy.tokens import Token, new_secret, parse_token
from backtrail.server import serve, sessions
from backtrail.server.security import SecurityMiddleware
from backtrail.server.site import Site
from backtrail.store.interface import Batch, KnownRecord
from backtrail.trace.times import now
from drills.load import PROTOBUF, standard_request
from tests.serving import Server

ROLES = (None, "writer", "reader", "auditor", "admin")
SECRET = "bt_" + "0" * 48


def send(client, **headers):
    return client.post("/v1/traces", content=standard_request(1)[0], headers=PROTOBUF | headers).status_code


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/api/runs", {"reader", "admin"}),
        ("/api/signals", {"reader", "admin"}),
        ("/metrics", {"reader", "admin"}),
        ("/api/audit", {"auditor", "admin"}),
        ("/api/tokens", {"admin"}),
        ("/healthz", set(ROLES)),
    ],
)
def test_each_role_reads_only_what_is_its_own(shared_server, path, allowed):
    for role in ROLES:
        expected = 200 if role in allowed else 403 if role else 401
        assert shared_server.client(role).get(path).status_code == expected, role


def test_no_question_is_answered_to_a_writer_or_a_stranger(shared_server):
    stranger, writer = shared_server.client(), shared_server.client("writer")
    for name, question in all_operations().items():
        if name == "known_records":  # a writer must mask by these, and gets only those that it names
            continue
        if "writer" in question.roles:
            assert get_type_hints(question.function)["return"] is NoneType, f"{name} tells a writer something"
            continue
        assert stranger.post(f"/v1/questions/{name}", json={}).status_code == 401, name
        assert writer.post(f"/v1/questions/{name}", json={}).status_code == 403, name


def test_a_writer_gets_the_known_values_only_of_what_it_names(shared_server):
    records = [
        KnownRecord(digit * 32, digit, session, "personal", b"x")
        for digit, session in zip("123", ("a", "a", ""), strict=True)
    ]
    with shared_server.workspace() as workspace:
        workspace.store.write(Batch(known=records))

    def ids(**named):
        reply = shared_server.client("writer").post("/v1/questions/known_records", json=named)
        return sorted(record["id"] for record in reply.json())

    assert ids() == ids(sessions=[""]) == ids(runs=[""]) == []
    assert ids(sessions=["a"]) == ids(runs=["1" * 32]) == ["1", "2"]


def test_sending_needs_no_token_on_loopback_but_a_wrong_one_is_refused(shared_server):
    statuses = {role: send(shared_server.client(role)) for role in ROLES}
    assert statuses == {None: 200, "writer": 200, "reader": 403, "auditor": 403, "admin": 200}
    assert send(shared_server.client(), authorization=f"Bearer {new_secret()}") == 401
    assert send(shared_server.client(), authorization=f"bearer {shared_server.token('writer')}") == 200


def test_what_comes_through_a_proxy_needs_a_token(shared_server):
    assert send(shared_server.client(), **{"x-forwarded-for": "127.0.0.1"}) == 401


def test_with_a_public_url_sending_needs_a_token_and_the_cookie_is_secure(data_dir):
    with Server(data_dir, BACKTRAIL_PUBLIC_URL="https://traces.test") as public:
        assert send(public.client()) == 401
        assert send(public.client("writer"), host="traces.test", origin="https://traces.test") == 200
        assert public.sign_in.startswith("https://traces.test/signin?")
        reply = public.client().get(public.sign_in.removeprefix("https://traces.test"))
        assert "Secure" in reply.headers["set-cookie"]
        redirect = public.client().get("/signals/", headers={"Host": "traces.test"})
        assert redirect.headers["location"] == "https://traces.test/signals"


def test_it_does_not_listen_beyond_loopback_before_a_token_exists(workspace, monkeypatch):
    monkeypatch.setattr(serve, "_listen", lambda *_: pytest.fail("it went on to listen"))
    with pytest.raises(BacktrailError, match="token create"):
        serve.serve(workspace, "0.0.0.0", 0, (), print)


def test_a_crash_is_logged_without_its_message(caplog):
    async def broken(scope, receive, send):
        raise KeyError("ewa@example.com")

    async def ask():
        transport = httpx.ASGITransport(SecurityMiddleware(broken, Site("127.0.0.1", 1), []))
        return await httpx.AsyncClient(transport=transport).get("http://localhost/api/runs")

    reply = asyncio.run(ask())
    assert reply.status_code == 500 and "KeyError" in caplog.text
    assert "ewa" not in reply.text + caplog.text


def test_a_taken_port_is_explained(shared_server, cli):
    assert "--port" in cli("serve", "--port", shared_server.port, status=2).stderr


def test_a_token_is_stored_hashed_listed_and_revoked_at_once(server, cli, stored_bytes):
    token = cli("token", "create", "ana", "--role", "reader", "--json")["token"]
    assert token.removeprefix("bt_").encode() not in stored_bytes()
    assert "exists" in cli("token", "create", "ana", "--role", "admin", status=2).stderr
    assert [(each["name"], each["role"]) for each in cli("token", "list", "--json")] == [("ana", "reader")]
    browser, bearer = server.client(), {"Authorization": f"Bearer {token}"}
    assert browser.post("/signin", data={"token": token}).status_code == 303
    assert browser.get("/api/runs").status_code == 200
    assert server.client().get("/api/runs", headers=bearer).status_code == 200

    cli("token", "revoke", "ana")
    assert browser.get("/api/runs").status_code == 401
    assert server.client().get("/api/runs", headers=bearer).status_code == 401


def test_the_printed_link_signs_in_until_signed_out(shared_server):
    browser = shared_server.client()
    reply = browser.get(shared_server.sign_in)
    assert (reply.status_code, reply.headers["location"]) == (303, "/")
    assert "HttpOnly" in reply.headers["set-cookie"] and "SameSite=lax" in reply.headers["set-cookie"]
    assert browser.get("/api/runs").status_code == 200
    cookies = dict(browser.cookies)
    assert shared_server.client().get("/signin", params={"code": [*cookies.values()]}).status_code == 401
    browser.post("/signout")
    assert httpx.get(f"{shared_server.url}/api/runs", cookies=cookies, trust_env=False).status_code == 401


def test_a_link_expires(shared_server):
    with shared_server.workspace() as workspace, time_machine.travel(now() - timedelta(minutes=61)):
        code = sessions.issue(workspace, "links", sessions.OWNER)
    assert shared_server.client().get("/signin", params={"code": code}).status_code == 401


@pytest.mark.parametrize("page", ["//other.test", "/\\other.test", "https://other.test", "/\t/other.test"])
def test_signing_in_leads_to_no_other_site(shared_server, page):
    reply = shared_server.client().post(
        "/signin", data={"token": shared_server.token("reader"), "next": page}
    )
    assert reply.headers["location"] == "/"


def test_open_prints_a_link_to_the_run_with_the_role_of_whoever_asks(shared_server, cli, tmp_path):
    body, (run,) = standard_request(1)
    shared_server.client().post("/v1/traces", content=body, headers=PROTOBUF)
    local = cli("open", run[:8], env=shared_server.environment).stdout
    remote = cli("open", run[:8], env=shared_server.remote("reader", tmp_path)).stdout
    for link, tokens_status in ((local, 200), (remote, 403)):
        assert link.startswith(shared_server.url)
        browser = shared_server.client()
        assert browser.get(link.strip()).headers["location"] == f"/runs/{run}"
        assert browser.get("/api/tokens").status_code == tokens_status


def test_open_says_when_no_server_runs(cli):
    assert "backtrail serve" in cli("open").stderr


def test_other_hosts_and_origins_are_refused_even_with_a_token(shared_server):
    admin, port = shared_server.client("admin"), shared_server.port
    for headers in ({"host": "other.test"}, {"origin": "http://other.test"}, {"origin": "null"}):
        assert admin.get("/api/runs", headers=headers).status_code == 403
        assert send(admin, **headers) == 403
    assert send(admin, origin=f"http://127.0.0.1:{port + 1}") == 403
    assert send(admin, **{"sec-fetch-site": "cross-site"}) == 403
    assert admin.get("/api/runs", headers={"sec-fetch-site": "cross-site"}).status_code == 200
    assert send(admin, host=f"localhost:{port}", origin=f"http://localhost:{port}") == 200


def test_the_names_that_a_site_answers_to():
    local, fleet = Site("127.0.0.1", 1), Site("0.0.0.0", 1, "https://Traces.test/", ("backtrail",))
    assert all(map(local.answers_to, ["localhost:1", "127.0.0.1", "[::1]:1"]))
    assert not any(map(local.answers_to, ["", "192.0.2.1", "localhost.other.test", "[bad"]))
    assert all(map(fleet.answers_to, ["traces.test", "BACKTRAIL:1", "192.0.2.1:1", "localhost"]))
    assert not fleet.answers_to("other.test")


@pytest.mark.parametrize("path", ["/", "/healthz", "/api/runs", "/nowhere"])
def test_every_response_forbids_framing_and_inline_script(shared_server, path):
    headers = shared_server.client().get(path).headers
    policy = headers["content-security-policy"]
    assert "script-src 'self';" in policy and "frame-ancestors 'none'" in policy
    assert headers["x-content-type-options"] == "nosniff"


@given(st.none() | st.binary(min_size=1, max_size=200))
def test_a_token_reads_back(keys):
    token = Token(new_secret(), keys)
    assert parse_token(f" {token.spelt()}\r\n") == token


@pytest.mark.parametrize("text", ["", "bt_12", SECRET + ".", SECRET + ".A", SECRET + "\nX: y"])
def test_a_damaged_token_is_refused(text):
    with pytest.raises(Denied, match="incomplete"):
        parse_token(text)
