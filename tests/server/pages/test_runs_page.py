"""Finding runs on the Runs page, in Chromium and key by key."""

import re
from urllib.parse import unquote_plus

import pytest
from playwright.sync_api import expect

import backtrail
from backtrail.api.tokens import create_token, revoke_token
from backtrail.trace.times import now
from tests.server.pages.shop import EMAIL, ask, list_orders, send_mail

expect.set_options(timeout=20_000)


@pytest.fixture
def page(server, new_page):
    """Shows four runs. The dearer a run, the later it is, and only the last is gold and mails a customer."""
    for place in range(4):
        plan = "gold" if place == 3 else "free plan"
        with backtrail.run("Shop", user=f"u-{place % 2}", tags={"plan": plan}) as run:
            run.input = f"question {place}"
            list_orders("KL-1", 1)
            for _ in range(place + 1):
                ask([{"role": "user", "content": run.input}], "Done.")
            if place == 3:
                send_mail(EMAIL, "ZAM-1")
            if place == 0:
                backtrail.stop("turns")
    assert backtrail.flush(30)
    opened = new_page()
    opened.goto(server.sign_in)
    return opened


def expect_questions(page, *numbers):
    expect(page.locator(".runs .question .clip")).to_have_text([f"question {n}" for n in numbers])


def search(page, text):
    page.keyboard.press("/")
    page.keyboard.press("Control+a")
    page.keyboard.type(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


@pytest.mark.every_store
def test_typing_a_query_with_suggestions_sorting_clicking_and_grouping(page):
    box, options = page.get_by_role("searchbox"), page.get_by_role("option").locator("visible=true")
    asked = []
    page.on("request", lambda request: asked.append(unquote_plus(request.url)))
    page.keyboard.press("/")
    page.keyboard.type("-tag.p")
    expect(page.locator("#suggestions li")).to_have_text([re.compile("^tag.plan:")])
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("#suggestions li")).to_have_text(
        [re.compile('"free plan" 3 runs'), re.compile("gold")]
    )
    page.keyboard.type("go")
    expect(page.locator("#suggestions li")).to_have_count(1)
    options.filter(has_text="gold").click()
    page.keyboard.type("cost>0.003")
    expect(box).to_have_value("-tag.plan:gold cost>0.003")
    page.keyboard.press("Enter")
    expect_questions(page, 2, 1)

    page.get_by_role("link", name="Cost").click()
    expect(page.get_by_role("columnheader", name="Cost")).to_have_attribute("aria-sort", "descending")
    page.get_by_role("link", name="Cost").click()
    expect_questions(page, 1, 2)

    for link, term, numbers in (
        ("send_mail", "tool:send_mail", [3]),
        ("plan=free plan", 'tag.plan:"free plan"', [2, 1, 0]),
    ):
        page.get_by_role("link", name="Clear").click()
        page.get_by_role("link", name=link).first.click()
        expect_questions(page, *numbers)
        expect(box).to_have_value(term)
    page.get_by_role("link", name="clerk").first.click()
    expect(box).to_have_value('tag.plan:"free plan" model:clerk')

    page.get_by_label("Group by").select_option("user")
    page.get_by_role("button", name="Search").click()
    expect(page.locator(".groups tbody td:nth-child(2)")).to_have_text(["2", "1"])
    page.locator(".groups tbody a").first.click()
    expect_questions(page, 2, 0)

    search(page, f"question Anna Kowalska <{EMAIL}>")
    expect_questions(page, 3)
    search(page, box.input_value())
    expect_questions(page, 3)
    search(page, "tol:x")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean tool?")
    expect(box).to_have_value("tol:x")
    assert not [address for address in asked if "owalska" in address]


def test_the_agent_box_the_dates_and_going_back(page):
    agent = page.get_by_label("Agent", exact=True)
    for typed, numbers in ((EMAIL, []), ("shop", [3, 2, 1, 0])):
        agent.click()
        page.keyboard.press("Control+a")
        page.keyboard.type(typed)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect_questions(page, *numbers)
        assert "kowalska" not in page.url

    page.get_by_label("Failed").click()
    expect_questions(page, 0)
    page.go_back()
    expect_questions(page, 3, 2, 1, 0)
    expect(page.get_by_label("Failed")).not_to_be_checked()

    for typed, numbers in (("01012020", []), (f"{now():%m%d%Y}", [3, 2, 1, 0])):
        page.locator("[name=to]").focus()
        page.keyboard.type(typed)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect_questions(page, *numbers)
    expect(page.locator("[name=to]")).to_have_value(f"{now():%Y-%m-%d}")


def test_the_list_says_when_it_is_no_longer_live(server, page, new_page, workspace):
    token = create_token(workspace, "colleague", "reader").token
    other = new_page(extra_http_headers={"Authorization": f"Bearer {token}"})
    other.goto(server.url)
    expect(other.locator("#live")).to_have_text("live")
    revoke_token(workspace, "colleague")
    expect(other.locator("#live")).to_contain_text("signed out")
    other.close()
    server.stop()
    expect(page.locator("#live")).to_contain_text("not updating")


def test_signals_break_cost_and_time_down_and_unknown_parameters_are_refused(server, page):
    page.get_by_role("link", name="Signals").click()
    by_plan = page.get_by_role("region", name="By tag.plan")
    expect(by_plan.locator("tbody td:nth-child(4)")).to_have_text(["$0.012", "$0.008"])
    expect(page.get_by_role("region", name="By user").locator("tbody tr")).to_have_count(2)
    by_plan.get_by_role("link", name="gold").click()
    expect_questions(page, 3)
    reader = server.client("reader")
    for path in ("/?user=u-1", "/signals?model=clerk", "/api/runs?user=u-1"):
        reply = reader.get(path)
        assert (reply.status_code, "Unknown parameter" in reply.text) == (400, True)
    groups = reader.get("/api/runs", params={"where": "user:u-1", "group_by": "tool"}).json()
    assert [(group["key"], group["runs"]) for group in groups] == [("list_orders", 2), ("send_mail", 1)]
