import gzip
import json

import pytest
from msgspec import structs

from backtrail.api.runs import show
from backtrail.api.triage import triage
from backtrail.errors import BacktrailError
from backtrail.trace.records import Document, Failure, Rejection, Score
from benchmarks import suspects as benchmark
from tests.diagnosis.made import later, model, report, run, step, stored, tool, value
from tests.diagnosis.shop import OPENING, agent, call, user

AGREED = agent("Shall I cancel ZAM-1002?") + user("Yes.")
CANCELLED = call("cancel_order", {"order_id": "ZAM-1002"}, order_id="ZAM-1002") + agent(
    "I have cancelled it."
)


@pytest.fixture
def heard(workspace):
    """The suspects of a conversation."""

    def suspects(messages, wrong=True):
        (run_id,) = benchmark.imported(workspace, [messages])
        if wrong:
            report(workspace.store, run_id)
        return show(workspace, run_id).suspects

    return suspects


@pytest.fixture
def after_good_runs(workspace):
    """The suspects of a run that follows twelve others, each made by `usual` from its day."""

    def suspects(usual, spans, wrong=True):
        *_, run_id = stored(workspace.store, *(usual(day) for day in range(-12, 0)), spans)
        if wrong:
            report(workspace.store, run_id)
        return show(workspace, run_id).suspects

    return suspects


def night(day, back=1, rows=40, version="1", env=None, tool_version="1", **arguments):
    arguments = {"start": str(later(days=day - back).date()), "limit": 500, "bank": "main"} | arguments
    listing = tool(
        "list_transactions",
        list(range(rows + day % 3)) if rows else [],
        {"version": tool_version},
        **arguments,
    )
    return run(step("fetch", listing), step("sum", model()), at=later(days=day), version=version, env=env)


def test_a_clean_run_has_no_suspect_until_it_is_reported(heard, after_good_runs):
    assert heard(OPENING + AGREED + CANCELLED, wrong=False) == []
    assert after_good_runs(night, night(0), wrong=False) == []
    assert heard(OPENING + AGREED + CANCELLED)[0].name == "cancel_order"


def test_a_date_unlike_those_of_good_runs_names_the_version_that_brought_it(after_good_runs):
    (found,) = after_good_runs(night, night(0, back=2, version="2"), wrong=False)
    assert found.reason == (
        "start is 2 days before the run; in the last 12 good runs it was 1; that came with code 2 (was 1)"
    )
    assert (found.name, found.argument, found.cause) == ("list_transactions", "start", "tool_argument")


@pytest.mark.parametrize("version", ["1", "2"])
def test_the_fault_ran_unreported_for_some_nights(after_good_runs, version):
    def usual(day):
        return night(day, back=2, version=version) if day >= -4 else night(day)

    assert after_good_runs(usual, usual(0))[0].reason.startswith("start is 2 days before the run")


def test_a_weekly_pattern_is_not_flagged(after_good_runs):
    def usual(day):
        return night(day, back=1 if day % 6 else 3)

    assert after_good_runs(usual, usual(0), wrong=False) == []


def test_good_runs_of_another_environment_are_no_baseline(after_good_runs):
    assert after_good_runs(night, night(0, back=2, env="staging"), wrong=False) == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"limit": 50}, "limit is 50; in the last 12 good runs it was 500"),
        ({"bank": None}, "bank is empty (null); in the last 12 good runs it was text"),
        ({"rows": 0}, "replied with nothing, which it never did in 12 calls of good runs"),
        ({"rows": 81}, "replied with 81 items; in the good runs it was 40 to 42"),
        ({"tool_version": "2"}, "tool list_transactions 2 (was 1) is new since the last good run"),
    ],
)
def test_what_good_runs_never_did(after_good_runs, change, reason):
    first = after_good_runs(night, night(0, **change))[0]
    assert first.name == "list_transactions"
    assert reason in first.reason


def test_an_amount_of_another_magnitude(after_good_runs):
    def paying(day, unit=1):
        return run(tool("charge", amount=(100 + day) * unit), at=later(days=day))

    assert "between 88 and 99" in after_good_runs(paying, paying(0, unit=100), wrong=False)[0].reason


BOOM = {"status": "error", "error": Failure("TimeoutError", "no reply")}
REFUSED = {"status": "rejected", "rejection": Rejection("denied", "locked"), "effect": "write"}


@pytest.mark.parametrize(
    ("spans", "rule", "name"),
    [
        (run(tool("a"), step("s", tool("b", fields=BOOM), **BOOM), root=BOOM), "fatal_error", "b"),
        (run(tool("a"), tool("b", fields=BOOM), model()), "failure_passed", "b"),
        (run(tool("a"), tool("b", fields=REFUSED), model()), "refused_write", "b"),
        (run(tool("a"), *[tool("b")] * 4, root={"brake": "loop"}), "repeated_call", "b"),
        (run(tool("send_mail"), tool("send_mail"), model()), "repeated_call", "send_mail"),
        (run(tool("get_order", {"id": "B-2"}, id="A-1"), model()), "reply_about_another", "get_order"),
    ],
)
def test_strong_evidence_needs_no_report(workspace, spans, rule, name):
    first = show(workspace, *stored(workspace.store, spans)).suspects[0]
    assert (first.rule, first.name, first.strong) == (rule, name, True)


def test_a_retry_that_worked_is_no_suspect(workspace):
    spans = run(tool("b", fields=BOOM), tool("b", fields=BOOM), tool("b"), model())
    assert show(workspace, *stored(workspace.store, spans)).suspects == []


def test_a_score_below_that_of_all_good_runs(after_good_runs):
    def scoring(day, correct=12):
        return run(
            step("classify", scores={"correct": Score(correct, 13)}), step("sum", model()), at=later(days=day)
        )

    assert after_good_runs(scoring, scoring(0, correct=7))[0].reason == "classify scored correct 7 of 13"


@pytest.mark.parametrize(
    ("messages", "turn", "rule"),
    [
        (
            agent("There are 5 available lamp options.") + user("Cancel the kettle.") + AGREED + CANCELLED,
            5,
            "wrong_figure",
        ),
        (
            agent("You will get $374.81 back.") + user("Cancel the kettle.") + AGREED + CANCELLED,
            5,
            "no_source",
        ),
        (AGREED + agent("I have cancelled it."), 6, "claimed_action"),
        (
            AGREED
            + call("cancel_order", "Error: sent", order_id="ZAM-1002")
            + agent("It has been cancelled."),
            7,
            "claimed_action",
        ),
        (agent("I could not find a rug in your order.") + user("Oh.") + agent("Bye."), 5, "false_absence"),
        (
            call("update_order", "ok", order_id="ZAM-1001", note="gift")
            + AGREED
            + CANCELLED
            + call("update_order_address", "Error: the order is closed", order_id="ZAM-1002"),
            7,
            "earlier_write",
        ),
        (
            call("find_slots", ["9:00"], day="2026-09-21") + agent("On September 22 we can come at 9:00."),
            5,
            "wrong_source",
        ),
        (agent("It is the dimmest that we have."), 5, "last_word"),
    ],
)
def test_causes_in_a_shop_conversation(heard, messages, turn, rule):
    assert (turn, rule) in [
        (found.turn, found.rule)
        for found in heard(OPENING + messages)[: 2 if rule == "claimed_action" else 1]
    ]


def test_a_write_that_was_skipped_for_one_of_the_records_named(heard):
    asked = OPENING + agent("How can I help?") + user("Cancel ZAM-1001 and ZAM-1002.")
    first = heard(asked + CANCELLED)[0]
    assert (first.rule, first.turn) == ("skipped_write", 7)
    assert first.reason.startswith("the user named ZAM-1001 along with ZAM-1002")
    both = asked + call("cancel_order", "ok", order_id="ZAM-1001") + CANCELLED
    assert "skipped_write" not in [found.rule for found in heard(both)]


def test_a_refusal_that_the_agent_passed_on_is_no_suspect_in_a_good_run(heard):
    refused = OPENING + AGREED + call("cancel_order", "Error: already sent", order_id="ZAM-1002")
    assert heard(refused + agent("Sorry, it has already left us."), wrong=False) == []
    assert heard(refused + agent("All done."), wrong=False)[0].rule == "refused_write"


@pytest.mark.parametrize("messages", [agent("It is the dimmest that we have."), AGREED + CANCELLED])
def test_without_evidence_no_cause_is_proposed(heard, workspace, messages):
    found = heard(OPENING + messages)
    assert {(each.cause, each.reason.partition(",")[0]) for each in found} == {(None, "no evidence")}
    with pytest.raises(BacktrailError, match="No suspect proposes a cause"):
        triage(workspace, found[0].run)


RETURNS = ("returns", "Goods can be sent back within 30 days of delivery.")
SHIPPING = ("shipping", "Parcels leave our warehouse every morning.")


def answering(day, *texts):
    documents = [Document(name, None, None, text) for name, text in texts or (SHIPPING, RETURNS)]
    output = structs.replace(value("documents"), documents=documents)
    search = tool("search", fields={"output": output}, query="send goods back")
    return run(search, model(documents[-1].text), at=later(days=day))


@pytest.mark.parametrize(
    ("used", "rule", "reason"),
    [
        (RETURNS, "cited_document", "the answer rests on document returns"),
        (("returns", RETURNS[1].replace("30", "14")), "changed_document", "within 14 days of delivery.” was"),
        (("old", RETURNS[1]), "unusual_document", "did not get in 12 similar calls; they got returns"),
    ],
)
def test_the_document_behind_a_wrong_answer(after_good_runs, used, rule, reason):
    first = after_good_runs(answering, answering(0, SHIPPING, used))[0]
    assert (first.name, first.rule, first.cause, first.strong) == ("search", rule, "missing_data", False)
    assert reason in first.reason


def test_chunks_of_one_source_are_not_a_changed_document(after_good_runs):
    def chunks(day):
        return answering(day, ("faq", SHIPPING[1]), ("faq", RETURNS[1]))

    assert after_good_runs(chunks, chunks(0))[0].rule == "cited_document"


def test_a_claim_may_be_about_a_write_of_an_earlier_run(workspace):
    def claiming(session):
        return run(tool("get_order"), model("I have cancelled it."), at=later(hours=1), session=session)

    _, same, other = stored(workspace.store, run(tool("cancel_order"), session="a"), *map(claiming, "ab"))
    assert show(workspace, same).suspects == []
    assert show(workspace, other).suspects[0].rule == "claimed_action"


def test_no_piece_of_a_masked_value_is_kept_as_a_source(workspace):
    text = "We will pay 45.20 to PL61 1090 1014 0000 0712 1981 2874 and then write to anna1990@example.com."
    (run_id,) = benchmark.imported(
        workspace, [user("Refund me.") + call("send_mail", "ok", body=text) + agent(text)]
    )
    kept = {source.value for span in show(workspace, run_id).spans for source in span.sources or ()}
    assert kept == {"45.20"}


def test_the_demo_names_the_date_and_the_code_that_brought_it(demo, cli):
    view = cli("show", "last-failed", "--json")
    first = view["suspects"][0]
    assert (first["name"], first["argument"]) == ("list_transactions", "start")
    assert f"code {view['run']['version']}" in first["reason"]


def test_the_airline_benchmark_meets_its_targets(workspace, shared):
    runs = json.loads(gzip.decompress((shared / "chats/tau-airline/gpt-4o-airline.json.gz").read_bytes()))
    real, seeded = list(benchmark.real_failures(runs)), list(benchmark.seeded_faults(runs, seed=1))
    results, flagged = benchmark.score(workspace, runs, real + seeded)
    on_real, on_seeded = results[: len(real)], results[len(real) :]
    assert len(real) == 78
    assert sum(result.within(1) for result in on_real) > sum(map(benchmark.plain_guess_is_right, real))
    assert sum(result.within(1) for result in on_seeded) >= 0.8 * len(seeded)
    assert sum(result.within(3) for result in on_seeded) >= 0.95 * len(seeded)
    assert flagged <= 3
