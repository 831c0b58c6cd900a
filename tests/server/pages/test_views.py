"""What the pages hold, read over HTTP."""

import html
import re
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backtrail.api.retention import prune
from backtrail.api.runs import find_run
from backtrail.server.pages import ROUTES, markup
from backtrail.server.pages.pagination import Gap, windowed
from backtrail.server.pages.run import LongRun
from backtrail.server.pages.trail import Trail
from backtrail.store.interface import Batch
from backtrail.trace.records import Failure, Source, Value
from backtrail.trace.times import now
from tests.server.pages.shop import EMAIL, PAST_THE_PREVIEW
from tests.store.samples import batch_of, run_id, run_spans, span

pytestmark = pytest.mark.every_store


@pytest.fixture
def reader(shop):
    with shop.client("reader") as client:
        client.follow_redirects = True
        yield client


def listed(response):
    assert response.status_code == 200, response.text
    return re.findall(r'id="r-(\w+)"', response.text)


def link(response, label):
    return html.unescape(re.search(rf'href="([^"]+)"[^>]*>[^<]*{label}', response.text)[1])


def words(markup_text):
    return " ".join(html.unescape(re.sub("<[^>]+>", "", str(markup_text))).split())


def test_a_raw_value_finds_its_run_and_is_in_no_address_page_or_log(shop, reader):
    found = reader.post("/search", data={"search": EMAIL.upper(), "agent": "shop", "stop": ""})
    assert listed(found) == listed(reader.get(found.url)) == [shop.runs.mailed]
    assert "kowalska" not in f"{found.url} {found.text} {shop.log}".lower()
    echoed = html.unescape(re.search(r'name="search" value="([^"]+)"', found.text)[1])
    assert listed(reader.post("/search", data={"search": echoed})) == [shop.runs.mailed]


def test_filters_and_sessions(shop, reader):
    runs = shop.runs
    assert listed(reader.get("/?session=chat-1")) == [runs.braked, runs.mailed]
    assert listed(reader.get("/?agent=shop&failed=1")) == [runs.wrong, runs.braked]
    assert listed(reader.get("/?stop=turns&since=1h")) == [runs.braked]
    assert "No run matches" in reader.get("/?agent=nobody").text


def test_paging_meets_each_run_once_and_leads_back(reader):
    first = reader.get("/?agent=shop")
    second = reader.get(link(first, "Older"))
    assert len(set(listed(first) + listed(second))) == len(listed(first) + listed(second)) == 58
    assert "Older →" not in second.text
    back = reader.get(link(second, "Newer"))
    assert listed(back) == listed(first)
    assert "← Newer" not in back.text


def test_each_bar_opens_as_many_runs_as_it_counts(reader):
    page = reader.get("/signals?agent=shop").text
    bars = re.findall(r'<a href="([^"]+)" aria-label="[^"]*: (\d+)(?: runs?|, failed \d+)"', page)
    assert len(bars) >= 4
    for address, count in bars:
        assert len(listed(reader.get(html.unescape(address)))) == min(int(count), 50)
    assert 'class="release"' in page and "code 2 (was 1)" in page


def test_next_and_previous_stay_with_the_agent(shop, reader):
    page = reader.get(f"/runs/{shop.runs.braked}")
    assert link(page, "Previous") == f"/runs/{shop.runs.mailed}"
    assert link(page, "Next") == f"/runs/{shop.runs.wrong}"
    assert "<button disabled>Next" in reader.get(link(page, "Next")).text


def test_compare_leads_with_the_changed_argument(shop, reader):
    page = reader.get(f"/compare?run={shop.runs.wrong}").text
    assert "First difference list_orders: limit is 1 (was 50)" in words(page)
    assert [words(mark) for mark in re.findall("<mark>.*?</mark>", page)[:2]] == ["limit=50", "limit=1"]


def test_evals_put_versions_side_by_side_and_what_fails_now_first(reader):
    rows = re.findall(r'<th scope="row">.*?</tr>', reader.get("/evals").text, re.DOTALL)
    found = [re.findall(r">(greeting|order-count|refund|pass|fail|fixed|broke)<", row) for row in rows]
    assert found == [
        ["refund", "broke", "pass"],
        ["order-count", "fixed", "fail"],
        ["greeting", "pass", "pass"],
    ]


def test_no_span_shows_a_sealed_value(shop, reader):
    run = shop.runs.mailed
    spans = reader.get(f"/api/runs/{run}").json()["spans"]
    pages = [
        reader.get(f"/runs/{run}", params={"span": each["id"], "view": view}).raise_for_status().text
        for each in spans
        for view in ("tree", "conversation")
    ]
    whole = "".join([*pages, shop.client("admin").get("/audit").text])
    assert "Terms of sale" in whole and "MSG-501" in whole
    assert PAST_THE_PREVIEW not in whole and EMAIL not in whole


def test_an_auditor_asks_why_and_sees_no_trace(shop):
    auditor = shop.client("auditor")
    found = auditor.post("/audit", data={"search": EMAIL}, follow_redirects=True)
    assert "send_mail" in found.text and f"/audit?run={shop.runs.mailed}" in found.text
    assert "kowalska" not in f"{found.url} {found.text}"
    assert "The log is intact" in auditor.get("/audit?verify=1").text


def test_every_page_and_form_is_guarded(shop):
    run = f"/runs/{shop.runs.good}"
    reads = [
        ("GET", path) for path in ("/", run, f"{run}/pane", "/compare", "/signals", "/feedback", "/evals")
    ]
    reads += [("POST", path) for path in ("/search", f"{run}/pin", f"{run}/triage")]
    for asked, wrong_role in ((reads, "auditor"), ([("GET", "/audit"), ("POST", "/audit")], "reader")):
        nobody, other, admin = shop.client(), shop.client(wrong_role), shop.client("admin")
        for method, path in asked:
            assert (nobody.request(method, path).status_code, other.request(method, path).status_code) == (
                401,
                403,
            )
            assert admin.request(method, path, headers={"Origin": "https://example.com"}).status_code == 403


def test_pin_and_triage_of_an_unreported_run(shop, reader):
    run = listed(reader.get("/?agent=shop"))[20]
    assert ">Unpin<" in reader.post(f"/runs/{run}/pin", data={"pinned": "1"}).text
    assert ">Pin<" in reader.post(f"/runs/{run}/pin", data={"pinned": "0"}).text
    assert reader.post(f"/runs/{run}/triage", data={"cause": "model", "action": "shrug"}).status_code == 422
    assert "reported wrong" not in reader.get(f"/runs/{run}").text


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("/runs/ffffffff", 404, "No run is called"),
        ("/runs/last?span=00", 404, "has no such span"),
        ("/nowhere", 404, "no page at this address"),
        ("/static/none.css", 404, "no page at this address"),
        ("/?since=lately", 400, "is not a valid time"),
        ("/?before=x", 400, "is not a valid time"),
        ("/?stop=x", 400, "is not a valid stop"),
        ("/?find=é", 400, "Search again"),
        ("/signals?since=1h&until=2h", 400, "Swap the two times"),
        ("/feedback?skip=-1", 200, "to triage"),
        ("/compare?run=last&row=" + "9" * 30, 200, "First difference"),
    ],
)
def test_errors_explain_themselves(reader, path, status, says):
    response = reader.get(path)
    assert (response.status_code, says in response.text) == (status, True)


def test_every_page_refuses_a_parameter_that_it_does_not_take(shop):
    # Mail programs add parameters to a feedback link, and a static file's address carries its version.
    paths = {
        re.sub(r"\{.*?}", "last", route.path)
        for route in ROUTES
        if "GET" in route.methods and not route.path.startswith(("/static", "/report", "/feedback.js"))
    }
    with shop.client("admin") as client:
        replies = {path: client.get(f"{path}?agnet=shop") for path in [*paths, "/api/runs/last"]}
    assert len(replies) > 10
    assert [path for path, reply in replies.items() if "Unknown parameter" not in reply.text] == []


def test_an_empty_store_then_a_long_run_then_its_expiry(server, workspace):
    reader = server.client("reader")
    assert "@backtrail.run" in reader.get("/").text
    for path in ("/signals", "/feedback", "/compare", "/evals"):
        assert reader.get(path).status_code == 200

    calls = [span(1, place, "tool", f"call_{place}") for place in range(3, 5000)]
    calls[3000].status, calls[3000].error = "error", Failure("TimeoutError", "no answer")
    workspace.store.write(batch_of(run_spans(1) + calls))
    page = reader.get(f"/runs/{run_id(1)}", params={"span": calls[1000].id})
    assert page.text.count("data-row") < 300
    assert ">call_1003<" in page.text and "TimeoutError: no answer" in page.text
    assert ">call_2000<" not in page.text
    assert ">call_4<" in reader.get(link(page, "the first")).text

    prune(workspace, (now() + timedelta(days=15)).isoformat())
    assert "Its detail has expired" in reader.get(f"/runs/{run_id(1)}").text
    assert reader.get(f"/compare?run={run_id(1)}").status_code == 410


def test_a_missing_key_is_named_to_those_signed_in(server, workspace):
    workspace.store.write(Batch(key_ids=["vault-0123abcd"]))
    assert "vault-0123abcd" in server.client("reader").get("/signals").text
    assert "vault-0123abcd" not in server.client().get("/signals").text


@given(st.integers(0, 5000), st.integers(0, 5000), st.lists(st.integers(0, 5000), max_size=20))
def test_a_window_accounts_for_every_row_and_keeps_its_landmarks(count, centre, landmarks):
    rows = list(windowed(count, centre, landmarks))
    assert sum(row.rows if isinstance(row, Gap) else 1 for row in rows) == count
    assert {place for place in (centre, *landmarks) if place < count} <= set(rows)
    assert len(rows) <= 400


def test_a_value_links_to_the_call_that_gave_it_though_its_id_was_used_again():
    replies = [
        ("lookup", "ZAM-1"),
        ("lookup", "ZAM-1"),
        ("lookup", "ZAM-2"),
        ("track", "ZAM-1"),
        ("ship", ""),
    ]
    calls = [
        span(1, place, "tool", name, call_id="call_1", output=Value(reply, 5, None))
        for place, (name, reply) in enumerate([*replies, ("lookup", "ZAM-1")], 1)
    ]
    calls[4].sources = [Source("order", "ZAM-1", "tool", "lookup", "call_1")]
    assert Trail(calls, [], "?").marks(calls[4])["order"].href.endswith(calls[1].id)


def test_choosing_a_span_of_a_long_run_builds_no_tree_until_the_run_changes(workspace):
    calls = [span(1, place, "tool", "lookup") for place in range(3, 2100)]
    workspace.store.write(batch_of(run_spans(1) + calls))
    long_run = LongRun()
    served = long_run.read(workspace, find_run(workspace, "last"))
    assert long_run.recall(workspace, find_run(workspace, "last")) is served
    prune(workspace, (now() + timedelta(days=15)).isoformat())
    assert long_run.recall(workspace, find_run(workspace, "last")).spans == []


def test_a_run_that_returned_nothing_shows_its_models_last_words(server, workspace):
    last = span(1, 9, "model", "ask", output=Value("It ships today.", 15, None), started_at=now())
    workspace.store.write(batch_of([*run_spans(1), last]))
    assert "<dt>Answer</dt><dd><p>It ships today.</p>" in server.client("reader").get("/runs/last").text


def test_a_mark_finds_its_value_at_any_depth():
    preview = '{"a":[{"b":{"c":1}},{"b":[[2]]}],"d":{}}'
    for path, value in markup.fields_in(Value(preview, 0, None)):
        [marked] = re.findall("<mark>.*?</mark>", markup.brief(preview, {path: markup.Highlight(wrong=True)}))
        assert words(marked).endswith(str(value))


@pytest.mark.parametrize(
    ("preview", "shown"),
    [
        ('{"a":[{"x":1,"y":"two words"}],"b":"5"}', 'a=[{x=1 y="two words"}] b="5"'),
        ('{"a": 1, b: 2}', '{"a": 1, b: 2}'),
        ('{"a":1} and more', '{"a":1} and more'),
    ],
    ids=["whole", "malformed", "followed by text"],
)
def test_a_preview_is_shown_by_field_only_as_far_as_that_is_true(preview, shown):
    assert words(markup.brief(preview)) == shown


def test_a_figure_is_marked_only_where_it_stands_whole():
    marked = markup.figures("$5, 55, 5.50, 1,5 and <name:5abcdef012>", {"5": markup.Highlight(wrong=True)})
    assert marked.count("<mark>") == 1 and marked.startswith("$<mark>5</mark>")
