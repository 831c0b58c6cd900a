"""Reporting and triage, as people do them in a browser."""

import socket
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

import backtrail
from backtrail.api.feedback import add_feedback
from backtrail.api.inbox import inbox
from backtrail.api.triage import triage
from backtrail.privacy.links import feedback_link
from tests.server.pages.proxy import free_port, tls_proxy
from tests.server.pages.shop import answer, list_orders
from tests.server.pages.test_browser import another_site, signed_in
from tests.serving import Server
from tests.store.samples import batch_of, run_id, run_spans

TAG = '<link rel="icon" href="data:,"><p><script src="{server}/feedback.js" data-url="{link}"></script>'


@pytest.fixture
def reported(workspace):
    run = answer("How many orders do I have?").id
    assert backtrail.flush(30)
    add_feedback(workspace, run, "wrong", "First")
    return run


def triaged(workspace, run):
    return [(each.comment, each.cause, each.action) for each in workspace.store.feedback(run)]


def test_the_demo_chat_takes_every_key_and_asks_the_agent_once(demo, workspace, new_page):
    with Server(demo / "data", cwd=demo.parent, command="demo") as server:
        page = signed_in(new_page, server)
        page.goto(f"{server.url}/chat")
        before = page.request.get(f"{server.url}/api/signals").json()["runs"]
        page.get_by_role("button", name="Please send the invoice").click()
        page.get_by_role("link", name="the inbox").click()
        page.go_back()
        page.reload()
        page.get_by_role("button", name="This answer is wrong").click()
        expect(page.get_by_role("status")).to_have_text("Reported. Thank you.")
        page.keyboard.press("Enter")
        page.keyboard.type("I just checked [k]")
        expect(page.get_by_role("status")).to_have_text("Reported. Thank you.")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("Your comment")
        assert page.request.get(f"{server.url}/api/signals").json()["runs"] == before + 1
    assert inbox(workspace).open[-1].comment == "I just checked [k]"


def test_the_button_keeps_its_keys_from_the_page_and_says_when_the_server_hangs(server, browser, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hanging, another_site(tmp_path) as site:
        link = f"http://127.0.0.1:{hanging.getsockname()[1]}/report"
        (tmp_path / "index.html").write_text(TAG.format(server=server.url, link=link))
        with browser.new_context() as context:
            page = context.new_page()
            page.add_init_script("AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, 1500)")
            page.goto(site)
            page.get_by_role("button").click()
            expect(page.get_by_role("status")).to_have_text("Sending…")
            expect(page.get_by_role("status")).to_contain_text("did not go through")

            with server.workspace() as workspace:
                link = feedback_link(server.url, workspace.keys.hash_secret, run_id(1))
            page.locator("backtrail-feedback").evaluate(
                "(button, link) => button.setAttribute('url', link)", link
            )
            page.evaluate("addEventListener('keydown', (event) => event.preventDefault())")
            page.get_by_role("button").click()
            page.get_by_role("textbox").press_sequentially("all keys")
            expect(page.get_by_role("textbox")).to_have_value("all keys")


def test_the_button_and_the_styled_form_work_behind_a_proxy_that_hides_the_rest(data_dir, new_page, tmp_path):
    port = free_port()
    with (
        Server(data_dir, BACKTRAIL_PUBLIC_URL=f"https://127.0.0.1:{port}") as server,
        tls_proxy(tmp_path, port, server.url, ["/feedback.js", "/report/"]) as public,
        another_site(tmp_path) as site,
        server.workspace() as workspace,
    ):
        links = [feedback_link(public, workspace.keys.hash_secret, run_id(number)) for number in (1, 2)]
        (tmp_path / "index.html").write_text(TAG.format(server=public, link=links[0]))
        page = new_page(ignore_https_errors=True)
        page.goto(site)
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_have_text("Reported. Thank you.")
        page.goto(links[1])
        expect(page.get_by_role("button", name="Report it")).to_have_css("font-weight", "600")
        page.get_by_role("textbox").press_sequentially("Too low")
        page.get_by_role("button", name="Report it").click()
        expect(page.get_by_role("heading")).to_have_text("Thank you")
        page.goto(links[1][:-1])
        expect(page.get_by_role("heading")).to_have_text("Your report was not sent")
        assert [report.comment for report in inbox(workspace).open] == [None, "Too low"]


def test_a_later_triage_keeps_what_it_leaves_out(reported, cli):
    [first] = cli("feedback", "triage", reported, "--cause", "Stale Cache", "--span", "list_orders", "--json")
    [second] = cli("feedback", "triage", reported, "--action", "eval_case", "--json")
    [third] = cli("feedback", "triage", reported, "--cause", "model", "--json")
    assert (second["cause"], second["span"], second["action"]) == ("Stale Cache", first["span"], "eval_case")
    assert (third["cause"], third["span"], third["action"]) == ("model", first["span"], "eval_case")


def test_saving_leaves_newer_reports_open_and_asks_before_replacing_a_colleague(
    server, reported, workspace, new_page
):
    mine, colleagues = signed_in(new_page, server), signed_in(new_page, server)
    for page, cause in ((mine, "my cause"), (colleagues, "their cause")):
        page.goto(f"{server.url}/runs/{reported}")
        page.get_by_label("Or your own").press_sequentially(cause)
    add_feedback(workspace, reported, "wrong", "Second")

    colleagues.keyboard.press("Enter")
    expect(colleagues.get_by_role("status")).to_contain_text("Triaged as their cause")
    mine.keyboard.press("Enter")
    expect(mine.get_by_role("alert")).to_contain_text("triaged this run as their cause")
    expect(mine.get_by_label("Or your own")).to_have_value("my cause")
    assert triaged(workspace, reported) == [("First", "their cause", "none"), ("Second", None, None)]


def test_naming_a_span_keeps_the_form_and_pin_keeps_the_span(server, reported, workspace, new_page):
    page = signed_in(new_page, server)
    page.goto(f"{server.url}/runs/{reported}")
    page.get_by_label("Action").select_option("prompt")
    page.get_by_label("Or your own").press_sequentially("bad limit")
    page.locator("#spans").get_by_role("link", name="list_orders").first.click()
    expect(page.locator("#pane h2")).to_contain_text("list_orders")
    page.get_by_role("link", name="Name this span as the cause").click()
    page.get_by_role("button", name="Save the cause").click()
    expect(page.get_by_role("status")).to_contain_text("Triaged as bad limit at list_orders, action prompt")
    page.get_by_role("button", name="Pin").click()
    expect(page.get_by_role("button", name="Unpin")).to_be_visible()
    expect(page.locator("#pane h2")).to_contain_text("list_orders")


@pytest.mark.parametrize("script", [True, False])
def test_an_incomplete_form_stays_on_the_page(server, workspace, new_page, script):
    with backtrail.run("empty") as run:
        run.output = "Hello"
    assert backtrail.flush(30)
    page = signed_in(new_page, server, java_script_enabled=script)
    page.goto(f"{server.url}/runs/{run.id}")
    (page.get_by_role("link", name="Triage") if script else page.get_by_text("Nobody has")).click()
    page.get_by_label("Action").select_option("prompt")
    page.locator("#triage button").click()
    expect(page.get_by_label("Action")).to_have_value("prompt")
    assert triaged(workspace, run.id) == []
    page.get_by_label("Or your own").press_sequentially("tone")
    page.locator("#triage button").click()
    expect(page.get_by_role("status")).to_contain_text("Triaged as tone")


def test_a_running_runs_refresh_keeps_the_form(server, new_page):
    page = signed_in(new_page, server)
    with backtrail.run("slow") as run:
        list_orders("KL-1", 1)
        assert backtrail.flush(30)
        page.goto(f"{server.url}/runs/{run.id}")
        page.get_by_role("link", name="Triage").click()
        page.get_by_label("Or your own").press_sequentially("half typed")
        for _ in range(4):
            backtrail.reject("delete_order", {"order": "ZAM-1"}, "no such tool", "unknown_tool")
        backtrail.stop("loop")
    assert backtrail.flush(30)
    expect(page.locator("#summary")).to_contain_text("brake: loop")
    expect(page.get_by_label("Or your own")).to_have_value("half typed")


def test_a_report_whose_run_never_came_can_be_closed(server, workspace, new_page, cli):
    for number in (1, 2):
        add_feedback(workspace, run_id(number), "wrong", f"Lost {number}")
    cli("feedback", "triage", run_id(1))
    page = signed_in(new_page, server)
    page.goto(f"{server.url}/feedback")
    page.get_by_role("button", name="Close the report").click()
    expect(page.get_by_text("Every report has its cause.")).to_be_visible()
    assert {report.cause for report in inbox(workspace).closed} == {"run_not_recorded"}


@pytest.mark.every_store
def test_a_month_counts_each_run_once_and_links_to_those_runs(server, workspace, new_page):
    runs = []
    for month, cause in ((1, "Stale Cache"), (2, "stale  cache"), (2, "STALE CACHE")):
        root, *_ = run_spans(len(runs) + 1)
        workspace.store.write(batch_of([replace(root, started_at=datetime(2026, month, 5, tzinfo=UTC))]))
        runs.append(root.run)
        for comment in ("One", "Two"):
            add_feedback(workspace, root.run, "wrong", comment)
        triage(workspace, root.run, cause, "prompt")

    now, *earlier = inbox(workspace).months
    assert (now.wrong, now.actions) == (6, {"prompt": 3})
    assert [(each.month, each.causes) for each in earlier] == [
        ("2026-02", {"Stale Cache": 2}),
        ("2026-01", {"Stale Cache": 1}),
    ]
    page = signed_in(new_page, server)
    page.goto(f"{server.url}/feedback")
    page.get_by_role("link", name="Stale Cache 2").click()
    expect(page.locator("tr[data-row]")).to_have_count(2)
