"""Signing in through an OpenID Connect provider on loopback."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import backtrail
from backtrail.errors import BacktrailError
from backtrail.settings import load_settings
from tests.conftest import missing
from tests.server.pages.proxy import free_port, tls_proxy
from tests.server.pages.shop import answer
from tests.serving import Server

PEOPLE = {
    "anna": {"email": "Anna@Example.com", "email_verified": True},
    "both": {"email": "ola@example.com", "email_verified": True, "groups": ["compliance"]},
    "auditor": {"preferred_username": "kim", "groups": ["compliance", "other"]},
    "stranger": {"email": "anna@example.com.evil.test", "email_verified": True, "groups": ["Compliance"]},
    "unverified": {"email": "anna@example.com", "email_verified": False},
    "group named like an address": {"groups": ["anna@example.com"]},
}
SETTINGS = """
[auth]
issuer = "{issuer}"
client_id = "backtrail"
[auth.roles]
"*@example.com" = "reader"
compliance = "auditor"
"""


@contextmanager
def provider_for(public_url):
    if not (shutil.which("node") and Path(sys.prefix, "node_modules", "oidc-provider").is_dir()):
        missing("Node.js and oidc-provider, which .ci/run installs")
    command = [
        "node",
        Path(__file__).with_name("oidc_provider.mjs"),
        sys.prefix,
        f"{public_url}/signin/callback",
    ]
    with subprocess.Popen([*command, json.dumps(PEOPLE)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("issuer ")).split()[1]
        finally:
            process.kill()


@pytest.fixture
def serve(tmp_path, data_dir):
    """Start a server on the test's data folder, with a provider that knows its public address."""

    def start(public_url=None, issuer=None, secret="s3cret"):
        server = Server(data_dir, BACKTRAIL_CLIENT_SECRET=secret)
        server.port = free_port()
        if public_url:
            server.environment["BACKTRAIL_PUBLIC_URL"] = public_url
        server.issuer = issuer or running.enter_context(
            provider_for(public_url or f"http://127.0.0.1:{server.port}")
        )
        (tmp_path / "backtrail.toml").write_text(SETTINGS.format(issuer=server.issuer))
        return running.enter_context(server)

    with ExitStack() as running:
        yield start


def callback_for(client, subject, page="/"):
    """Begin a sign-in and pass the provider's form. Return the address that it sends the browser back to."""
    at_provider = client.get("/signin/start", params={"next": page}).headers["location"]
    with httpx.Client(trust_env=False) as visitor:
        form = visitor.get(at_provider, follow_redirects=True).url
        return visitor.get(visitor.post(form, data={"sub": subject}).headers["location"]).headers["location"]


def test_roles_come_from_verified_addresses_and_groups_and_nobody_else_gets_in(serve):
    server, allowed = serve(), {}
    for subject in PEOPLE:
        client = server.client()
        signed_in = client.get(callback_for(client, subject))
        allowed[subject] = (
            signed_in.status_code,
            client.get("/").status_code,
            client.get("/audit").status_code,
        )
    assert allowed == {
        "anna": (303, 200, 403),
        "both": (303, 200, 200),
        "auditor": (303, 403, 200),
        "stranger": (403, 401, 401),
        "unverified": (403, 401, 401),
        "group named like an address": (403, 401, 401),
    }


def test_a_sign_in_ends_only_in_the_browser_that_began_it_and_only_once(serve):
    server = serve()
    client, other = server.client(), server.client()
    callback, second_tab = (
        callback_for(client, "anna", "//evil.test/"),
        callback_for(client, "anna", "/signals"),
    )
    cookies = httpx.Cookies(client.cookies)
    callback_for(other, "auditor")

    assert other.get(callback).status_code == 401
    assert client.get(callback).headers["location"] == "/"
    assert client.get(second_tab).headers["location"] == "/signals"
    other.cookies = cookies
    assert other.get(callback).status_code == 401


def test_a_provider_that_is_down_or_says_no_is_named(serve):
    client = serve().client()
    refused = client.get(callback_for(client, "", "/signals"))
    assert refused.status_code == 401 and "did not sign you in" in refused.text
    assert "/signin/start?next=%2Fsignals" in refused.text

    client = serve(secret="mistyped").client()
    assert "BACKTRAIL_CLIENT_SECRET" in client.get(callback_for(client, "anna")).text

    down = serve(issuer=f"http://127.0.0.1:{free_port()}")
    failed = down.client().get("/signin/start")
    assert failed.status_code == 502 and "check <code>issuer</code>" in failed.text
    assert down.client("admin").get("/").status_code == 200


def test_an_issuer_without_tls_is_refused():
    with pytest.raises(BacktrailError, match="https://"):
        load_settings({"auth": {"issuer": "http://localhost.evil.test", "client_id": "backtrail"}})


def test_any_server_finishes_a_sign_in_and_revoking_ends_it_on_all(serve, cli):
    balancer = f"http://127.0.0.1:{free_port()}"
    one = serve(balancer)
    two, client = serve(balancer, one.issuer), one.client()
    client.headers["host"] = balancer.removeprefix("http://")
    assert client.get(callback_for(client, "anna").replace(balancer, two.url, 1)).status_code == 303
    assert [client.get(server.url).status_code for server in (one, two)] == [200, 200]
    assert [grant["name"] for grant in cli("token", "list", "--json")] == ["anna@example.com"]

    cli("token", "revoke", "anna@example.com")

    assert [client.get(server.url).status_code for server in (one, two)] == [401, 401]


def test_behind_tls_a_shared_link_opens_its_page_and_changes_name_the_person(serve, new_page, cli, tmp_path):
    port = free_port()
    server = serve(f"https://127.0.0.1:{port}")
    run = answer("How many orders do I have?")
    assert backtrail.flush(30)
    link = cli("open", run.id, "--json", env=server.environment)["url"]
    assert "code" not in link + server.sign_in

    with tls_proxy(tmp_path, port, server.url):
        page = new_page(ignore_https_errors=True)
        page.goto(link)
        page.get_by_role("link", name="Sign in with your company account").click()
        page.get_by_label("Name").press_sequentially("anna")
        page.get_by_role("button", name="Go on").click()
        expect(page).to_have_url(link)
        [cookie] = [each for each in page.context.cookies() if each["name"].startswith("backtrail")]
        assert cookie["secure"] and cookie["httpOnly"]

        page.get_by_role("button", name="Pin").click()
        expect(page.locator("#summary")).to_contain_text(re.compile(r"Pinned by\s*anna@example.com"))
        page.get_by_role("link", name="Triage").click()
        page.get_by_label("Or your own").press_sequentially("stale cache")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("by anna@example.com")
        opened = page.request.post(
            f"https://127.0.0.1:{port}/v1/questions/sealed_values", data={"run": run.id, "purpose": "reveal"}
        )
        assert opened.ok, opened.text()

    events = {(row["tool"], row["user"]) for row in cli("audit", "list", "--all", "--json")}
    assert {("backtrail pin", "anna@example.com"), ("backtrail reveal", "anna@example.com")} <= events


def test_a_mistyped_token_an_expired_link_and_open_all_keep_the_shared_page(server, new_page, cli):
    shared, page = f"{server.url}/signals?agent=shop&since=7d", new_page()
    page.goto(f"{server.url}/signin?code=expired&next=/signals%3Fagent%3Dshop%26since%3D7d")
    expect(page.locator(".command")).to_contain_text("backtrail open '/signals?agent=shop&since=7d'")
    for token in ("bt_mistyped", server.token("reader")):
        page.get_by_label("Or paste a token").press_sequentially(token)
        page.keyboard.press("Enter")
        page.wait_for_load_state()
    expect(page).to_have_url(shared)

    page = new_page()
    page.goto(cli("open", shared, "--json")["url"])
    expect(page).to_have_url(shared)
