"""The pages in Chromium."""

import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

import backtrail
from backtrail.api.inbox import inbox
from backtrail.privacy.links import feedback_link
from tests.server.pages.shop import HOSTILE, answer

PHONE = {"width": 360, "height": 740}
expect.set_options(timeout=20_000)


@contextmanager
def another_site(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as site:
        threading.Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}/"
        site.shutdown()


def signed_in(new_page, server, **options):
    page = new_page(**options)
    page.goto(server.sign_in)
    return page


def test_from_the_button_to_the_wrong_argument_in_two_clicks(server, new_page, workspace, tmp_path):
    engineer = signed_in(new_page, server)
    expect(engineer.get_by_role("heading", name="No runs yet")).to_be_visible()
    for n in range(9):
        answer(f"Question {n}")
    run = answer("How many orders do I have?", version="2")
    assert backtrail.flush(30)
    expect(engineer.locator("tr[data-row]")).to_have_count(10)

    tag = f'<script src="{server.url}/feedback.js" data-url="{run.link}"></script>'
    (tmp_path / "index.html").write_text(f'<link rel="icon" href="data:,"><p>You have 1 orders.</p>{tag}')
    with another_site(tmp_path) as chat:
        customer = new_page()
        customer.goto(chat)
        customer.get_by_role("button", name="This answer is wrong").click()
        expect(customer.get_by_role("status")).to_have_text("Reported. Thank you.")
        assert inbox(workspace).open_count == 1
        customer.keyboard.type("I have three")
        customer.keyboard.press("Enter")
        expect(customer.get_by_role("status")).to_contain_text("Your comment")

    clicks = []
    engineer.expose_function("clicked", lambda: clicks.append(1))
    engineer.add_init_script("addEventListener('pointerdown', () => clicked())")
    engineer.reload()
    engineer.get_by_role("link", name="Feedback").click()
    engineer.get_by_role("link", name="I have three").click()
    cause = engineer.get_by_role("region", name="Likely cause")
    expect(cause.locator("mark")).to_have_text("limit=1")
    expect(cause.locator("mark")).to_be_in_viewport()
    expect(cause.locator(".reason")).to_contain_text("it was 50; that came with code 2 (was 1)")
    assert len(clicks) == 2

    engineer.get_by_role("button", name="Save the cause").click()
    expect(engineer.get_by_role("status")).to_contain_text("Triaged as tool_argument at list_orders")
    assert len(clicks) == 3
    [report] = inbox(workspace).closed
    assert (report.run, report.action) == (run.id, "tool_fix") and report.seconds_to_cause > 0


@pytest.mark.parametrize(
    "look",
    [{"color_scheme": "light"}, {"color_scheme": "dark", "viewport": PHONE}],
    ids=["light", "dark phone"],
)
def test_every_page_is_accessible_and_fits_the_screen(shop, new_page, look):
    page, runs = signed_in(new_page, shop, **look), shop.runs
    with shop.workspace() as workspace:
        report = feedback_link("", workspace.keys.hash_secret, runs.good)
    for path in (
        *("/?failed=1", f"/runs/{runs.wrong}", f"/runs/{runs.hostile}?view=conversation"),
        *(
            f"/compare?run={runs.wrong}",
            "/signals",
            "/feedback",
            "/evals",
            "/audit?verify=1",
            "/signin",
            report,
        ),
    ):
        page.goto(shop.url + path)
        found = Axe().run(page).response["violations"]
        serious = [
            (each["id"], each["nodes"][0]["html"])
            for each in found
            if each["impact"] in ("serious", "critical")
        ]
        assert not serious, path
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path


def test_hostile_text_stays_text_on_every_page(shop, new_page):
    # With the policy off, so that the escaping alone is under test.
    page, run = signed_in(new_page, shop, bypass_csp=True), shop.runs.hostile
    spans = shop.client("reader").get(f"/api/runs/{run}").json()["spans"]
    for path in (
        *("/", "/signals", "/feedback", "/evals", "/audit", "/compare", f"/compare?run={run}"),
        *(f"/runs/{run}?view=conversation", *(f"/runs/{run}?span={span['id']}" for span in spans)),
        *(f"/?search={HOSTILE}&counted={HOSTILE}", f"/signals?agent={HOSTILE}", f"/compare?run={HOSTILE}"),
    ):
        page.goto(shop.url + path)
        assert page.locator(".planted").count() == 0, path
        assert "<img src=x onerror" in page.locator("main").text_content(), path


def test_a_run_by_keyboard(shop, new_page):
    page = signed_in(new_page, shop)
    for key in ("/", *"mail", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("tr[data-row]")).to_have_count(1)
    page.wait_for_load_state()
    for key in ("j", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url(f"**/runs/{shop.runs.mailed}")
    page.evaluate("window.sameDocument = true")
    for key in "jjjk":
        page.keyboard.press(key)
    expect(page.locator("#pane h2")).to_have_text("list_orders")
    assert page.evaluate("window.sameDocument")
    page.reload()
    expect(page.locator("#pane h2")).to_have_text("list_orders")
    page.keyboard.press("t")
    expect(page.get_by_label("Cause")).to_be_focused()
    for key in ("Escape", "]"):
        page.keyboard.press(key)
    page.wait_for_url(f"**/runs/{shop.runs.braked}")


@pytest.mark.parametrize("scripted", [True, False])
def test_a_value_leads_to_its_source_and_any_span_can_be_blamed(shop, new_page, scripted):
    page = signed_in(new_page, shop, java_script_enabled=scripted)
    page.goto(f"{shop.url}/runs/{shop.runs.mailed}")
    page.locator(".tree").get_by_role("link", name="ZAM-4700").click()
    expect(page.locator("#pane h2")).to_have_text("list_orders")
    page.get_by_role("link", name="Name this span as the cause").click()
    page.get_by_label("Or your own").fill(f"stale cache {scripted}")
    page.locator("#triage button").click()
    expect(page.get_by_role("status")).to_contain_text(f"Triaged as stale cache {scripted} at list_orders")


def test_a_pasted_token_leads_to_the_page_asked_for_and_the_theme_is_remembered(shop, new_page):
    page = new_page(color_scheme="light")
    page.goto(f"{shop.url}/signals?agent=shop")
    page.get_by_label("Or paste a token").fill(shop.token("reader"))
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile(r"/signals\?agent=shop"))
    expect(page.get_by_role("heading", name="Signals")).to_be_visible()
    page.get_by_role("button", name="Switch between light and dark").click()
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_a_live_page_does_not_reload_while_its_reader_leaves_it(server, new_page):
    page, held = signed_in(new_page, server), []
    page.route("**/signals", lambda route: held.append(route))
    with page.expect_request("**/signals"):
        page.evaluate("setTimeout(() => location.assign('/signals'))")
    answer("Question")
    assert backtrail.flush(30)
    page.wait_for_timeout(3500)  # the page's next look at the server finds the first run
    held[0].continue_()
    expect(page).to_have_url(f"{server.url}/signals")
