"""The Signals page in Chromium, as a team lead uses it."""

import pytest
from playwright.sync_api import expect

from backtrail.trace.records import Rejection
from tests.diagnosis.made import later, model, report, run, stored, tool
from tests.metrics.test_findings import days


def listed(page):
    """The ids of the runs that the Runs page lists."""
    expect(page.locator("tr[data-row]").first).to_be_visible()
    links = page.locator("tr[data-row] a[href^='/runs/']").evaluate_all("all => all.map(a => a.pathname)")
    return {link.removeprefix("/runs/") for link in links}


@pytest.mark.parametrize("part", ["code", "name", "prompt", "tool_version"])
def test_a_finding_opens_exactly_the_runs_that_it_counted(page, server, workspace, part):
    old, new, odd = ({part: version} for version in ("1.0", "1.1", 'a "b"'))
    stored(workspace.store, *days(0, 3, 50, **old), *days(3, 3, 0, **new))
    stored(workspace.store, *days(6, 2, 50, env="staging", **old))
    returned = stored(workspace.store, *days(6, 2, 50, **old))
    stored(workspace.store, *days(5, 1, 100, runs=1, **odd))
    page.goto(f"{server.url}/signals")
    expect(page.get_by_text("better", exact=True)).to_have_count(0)
    page.locator("li", has_text="1.0 again").get_by_role("link", name="All such runs").click()
    assert listed(page) == {each for each in returned if workspace.store.run(each).summary.failed}


@pytest.mark.every_store
def test_a_canarys_finding_leaves_out_the_version_beside_it(page, server, workspace):
    stored(workspace.store, *days(0, 8, 5, runs=60))
    canary = stored(workspace.store, *days(4, 3, 70, runs=10, code="2.0 rc"))
    page.goto(f"{server.url}/signals")
    page.locator("li", has_text="beside it").get_by_role("link", name="All such runs").click()
    assert listed(page) == {each for each in canary if workspace.store.run(each).summary.failed}


@pytest.mark.every_store
def test_the_bars_of_retries_and_argument_errors_open_only_their_runs(page, server, workspace):
    invalid = {"status": "rejected", "rejection": Rejection("invalid_arguments", "")}
    denied = {"status": "rejected", "rejection": Rejection("denied", "")}
    calls = [tool("find", fields=fields) for fields in ({"retries": 1}, invalid, denied, None, None)]
    retried, rejected, _, triaged, _, slow = stored(workspace.store, *map(run, [*calls, model(retries=2)]))
    stored(workspace.store, run(model(), at=later(days=3)))
    report(workspace.store, triaged, cause="tool_argument", span="2")
    for chart, runs in (("Retries", {retried, slow}), ("Argument error rate", {rejected, triaged})):
        page.goto(f"{server.url}/signals")
        page.get_by_role("group", name=chart, exact=True).get_by_role("link").click()
        assert listed(page) == runs
        page.get_by_role("searchbox").press("Enter")  # the filter survives the page's own form
        page.wait_for_load_state()
        assert listed(page) == runs


def test_filters_dates_and_releases_in_a_long_range(page, server, workspace):
    for first, count, code in ((0, 59, "a"), (59, 39, "b"), (98, 3, "c")):
        stored(workspace.store, *days(first, count, 0, runs=1, code=code))
    stored(workspace.store, run(model(), agent="billing"))
    page.goto(f"{server.url}/signals?agent=support")
    expect(page.locator(".releases li")).to_contain_text(["Nov 19, 2026", "Dec 28, 2026"])
    expect(page.get_by_label("Agents").locator("option")).to_have_text(["All agents", "support", "billing"])
    page.get_by_label("From", exact=True).fill("2026-11-01")
    page.get_by_label("To", exact=True).fill("2026-11-30")
    page.get_by_role("button", name="Show").click()
    expect(page.locator(".tiles a").first).to_have_text("30")
