"""The Audit page in Chromium, as an auditor uses it."""

import re
from datetime import timedelta

import apsw
import pytest
from playwright.sync_api import expect

import backtrail
from backtrail.api.retention import forget
from backtrail.trace.raw import RawSpan
from backtrail.trace.times import now
from tests.agents import send_mail, serve


def rows(page):
    return page.locator("tr[data-row]")


def tamper(data_dir, statement):
    connection = apsw.Connection(str(data_dir / "audit.db"))
    connection.execute(statement)
    connection.close()


def test_each_damaged_row_is_marked_and_the_others_stay(page, server, workspace, data_dir):
    for number in range(6):
        serve(mail_to=f"user{number}@example.com")
        assert backtrail.flush(30)
    forget(workspace, "user0@example.com", erase=True, audit=True)
    tamper(data_dir, "UPDATE audit_links SET line = '', sealed = x'', terms = '[]' WHERE seq IN (3, 4)")
    tamper(data_dir, "UPDATE audit_links SET line = replace(line, 'About', 'Abort') WHERE seq = 6")
    tamper(data_dir, "UPDATE audit_links SET facts = CAST(x'7bff' AS TEXT), at_us = 1 << 62 WHERE seq = 8")
    page.goto(f"{server.url}/audit")
    for note in ("Erased by", "no erasure is on record", "does not match its hash", "cannot be read"):
        expect(rows(page).filter(has_text=note)).to_have_count(1)
    expect(rows(page).filter(has_text="11, 12")).to_contain_text(str(now().year))

    page.get_by_role("button", name="Verify the log").click()
    expect(page.get_by_role("status")).to_contain_text("entry 6 was edited")
    page.get_by_role("link", name="Show entry 6").click()
    expect(rows(page)).to_have_count(1)
    expect(rows(page)).to_contain_text("Abort")


def test_a_kept_head_finds_a_cut_tail(page, server, data_dir):
    serve(mail_to="anna@example.com")
    assert backtrail.flush(30)
    page.goto(f"{server.url}/audit?verify=1")
    head = page.get_by_role("status").locator("code").inner_text()
    tamper(data_dir, "DELETE FROM audit_links WHERE seq = 2; DELETE FROM own_chain")
    for given, role, said in ((head, "status", "the tail was cut"), (head[:-1], "alert", "not a valid head")):
        page.get_by_label("An earlier head").fill(given)
        page.get_by_role("button", name="Verify the log").click()
        expect(page.get_by_role(role)).to_contain_text(said)
        expect(rows(page)).to_have_count(1)


def test_why_pages_through_all_its_results_and_marks_a_lookup(page, server):
    with backtrail.run("newsletter"):
        for number in range(103):
            send_mail("anna@example.com", f"Issue {number}")
        backtrail.tool(lambda address: "found", name="find_customer")("olaf@example.com")
    assert backtrail.flush(30)
    page.goto(f"{server.url}/audit")

    def ask(text):
        page.get_by_role("searchbox").fill(text)
        page.get_by_role("button", name="Why?").click()

    ask("Anna <anna@example.com>,")
    expect(page.get_by_text("There are more")).to_be_visible()
    page.get_by_role("link", name="Older").click()
    expect(rows(page)).to_have_count(3)
    ask("olaf@example.com")
    expect(rows(page)).to_contain_text("not a recorded write")


def test_a_date_range_and_calls_that_share_a_time(page, server, workspace):
    day = now() - timedelta(days=3)
    workspace.pipeline.write(
        [
            RawSpan(run=f"{n + 1:032x}", id="1" * 16, kind="tool", name="pay", effect="write", started_at=at)
            for n, at in enumerate([now(), *[day] * 105, day - timedelta(days=1)])
        ]
    )
    page.goto(f"{server.url}/audit")
    expect(rows(page)).to_have_count(106)
    page.get_by_role("link", name="Older").click()
    expect(rows(page)).to_have_count(1)
    for label in ("From", "To"):
        page.get_by_label(label, exact=True).fill(f"{day:%Y-%m-%d}")
    page.get_by_role("button", name="Show").click()
    expect(rows(page)).to_have_count(105)
    expect(page.get_by_label("To", exact=True)).to_have_value(f"{day:%Y-%m-%d}")


@pytest.mark.every_store
def test_nothing_leads_to_a_run_that_is_gone(page, server, prune):
    run = serve(mail_to="anna@example.com", brake="loop")
    prune(days=15)
    for path in ("/compare", f"/runs/{run}"):
        page.goto(server.url + path)
        expect(
            page.locator(f"a[href*='run={run}']").filter(has_text=re.compile("support|Compare"))
        ).to_have_count(0)
    prune(days=500)
    page.goto(f"{server.url}/audit")
    expect(rows(page).filter(has_text="no trace")).to_have_count(1)
    assert page.goto(f"{server.url}/runs/{run}").status == 410
    expect(page.get_by_text("audit entries are still there")).to_be_visible()
