import os
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import backtrail
from backtrail.api import retention
from backtrail.api.audit import audit_list, audit_show, audit_verify
from backtrail.api.evals import CaseResult, EvalResult, eval_results, keep_eval_result
from backtrail.api.why import why
from backtrail.errors import BacktrailError
from backtrail.retention import forget as forgetting
from backtrail.store.query import RunQuery, RunScope
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Assessment, Feedback
from backtrail.trace.times import now
from tests.agents import serve

ANNA, OLAF = "anna@example.com", "olaf@example.com"


def forget(workspace, value, **options):
    assert backtrail.flush(30)
    return retention.forget(workspace, value, erase=True, **options)


def test_it_shows_first_and_erases_only_on_a_yes(workspace, cli):
    run = serve(ANNA)
    assert backtrail.flush(30)
    assert workspace.store.run(run).summary.name in cli("forget", ANNA, input="", status=2).stdout
    assert cli("forget", ANNA, "--dry-run", "--json")["runs"] == [run]
    assert workspace.store.spans(run)
    assert cli("forget", ANNA.upper(), "--json", input="y\n")["erased"]
    assert (workspace.store.spans(run), workspace.store.sealed(run)) == ([], [])
    assert "Nothing stored mentions" in cli("forget", ANNA).stdout


def test_the_bytes_go_and_the_figures_and_other_people_stay(workspace, stored_bytes):
    own = serve("quokkamarker", user=ANNA, tags={"contact": ANNA, "plan": "gold"})
    past_the_preview, other = serve("x " * 400 + ANNA), serve(OLAF, user=OLAF)
    assert backtrail.flush(30)
    backtrail.feedback(other, "wrong", f"It mixed me up with {ANNA}")
    assert backtrail.flush(30)
    retention.pin(workspace, own)
    store = workspace.store
    figures, sealed = store.rollups(RunScope(), "month"), store.sealed(own)
    digits = re.search(r":(\w+)>", store.run(own).summary.user)[1].encode()
    assert store.runs(RunQuery(words="quokkamarker")) and digits in stored_bytes()

    found = forget(workspace, ANNA)

    assert (set(found.runs), found.pinned, found.comments) == ({own, past_the_preview}, 1, 1)
    left = stored_bytes()
    assert not any(gone in left for gone in (digits, b"okkamarker", *(e.blob[-24:] for e in sealed)))
    assert store.rollups(RunScope(), "month") == figures
    assert (store.run(own).summary.tags, store.run(own).detail) == ({"plan": "gold"}, "forgotten")
    assert store.spans(other) and store.run(other).summary.user and store.run(other).summary.wrong


def test_a_summary_that_outlived_its_detail_loses_the_person_too(workspace, prune):
    run = serve(user="customer-77", session="chat-1")
    prune(days=15)
    assert forget(workspace, "customer-77").summaries == 1
    summary = workspace.store.run(run).summary
    assert (summary.user, summary.session) == (None, "chat-1")


@pytest.mark.parametrize(("value", "trace"), [("zorvath", "zorvath"), (ANNA, "<email:")])
@pytest.mark.parametrize("expired", [False, True])
def test_tool_and_score_names_lose_the_person_too(workspace, prune, stored_bytes, value, trace, expired):
    def call(name):
        with backtrail.step("work"):
            backtrail.tool(name=name, effect="read", version="1")(lambda: backtrail.retry("busy"))()

    with backtrail.run("support") as run:
        call(f"look up {value}")
        call("search")
        backtrail.score(f"kind to {value}", 1)
        backtrail.score("speed", 1)
    assert backtrail.flush(30)
    backtrail.score(f"rated by {value}", 1, run=run.id)
    if expired:
        prune(days=15)
    forget(workspace, value)
    store = workspace.store
    summary, (month,) = store.run(run.id).summary, store.rollups(RunScope(), "month")
    assert trace not in repr([summary, month, store.feedback(assessments=True)])
    assert (summary.tools, summary.scores) == (["search"], {"speed": 1})
    assert [count for key, count in month.counters.items() if key.startswith("retries\t")] == [1, 1]
    assert value.encode() not in stored_bytes()


def test_a_readable_id_counts_only_as_a_whole(workspace):
    own, longer, apart = serve("client KL-0012"), serve("client KL-00123"), serve("KL-0012 is no client")
    assert forget(workspace, "client kl-0012").runs == [own]
    assert workspace.store.spans(longer) and workspace.store.spans(apart)


def test_a_readable_word_is_found_past_the_preview_in_pinned_and_newer_runs(workspace, monkeypatch):
    pinned, older, other, newer = (serve("x " * 4100 + word) for word in ("quux", "quux", "quuxes", "quux"))
    assert backtrail.flush(30)
    retention.pin(workspace, pinned)
    monkeypatch.setattr(forgetting, "MOST_OPENED", 2)
    found = forget(workspace, "quux")
    assert (found.runs, found.unopened) == ([newer, pinned], 1)
    assert forget(workspace, "quux").runs == [older]
    assert workspace.store.sealed(other)


def test_a_trace_that_is_no_run_goes_too(workspace, cli):
    own, other = "a" * 32, "b" * 32
    names = {own: f"GET /users/{ANNA}", other: f"GET /users/{OLAF}"}
    workspace.pipeline.write([RawSpan(run=run, id="1" * 16, kind="other", name=names[run]) for run in names])
    assert cli("forget", ANNA, "--yes", "--json")["other_traces"] == 1
    assert not workspace.store.spans(own) and workspace.store.spans(other)


def test_a_name_does_not_take_its_namesakes(workspace):
    own, namesake = serve({"first_name": "Anna", "last_name": "Kowalska"}), serve({"full_name": "Anna Nowak"})
    assert forget(workspace, "Anna Kowalska").runs == [own]
    assert workspace.store.spans(namesake)


def test_it_finds_what_was_stored_under_an_older_hash_key(cli):
    run = serve(mail_to=ANNA)
    assert backtrail.flush(30)
    cli("keys", "rotate", "hash")
    assert [cause["run"] for cause in cli("why", ANNA, "--json")] == [run]
    assert cli("forget", ANNA, "--yes", "--json")["runs"] == [run]


def test_audit_entries_stay_unless_asked_for_and_the_chain_holds_either_way(workspace, stored_bytes):
    run, other = serve(mail_to=ANNA), serve(mail_to=OLAF)
    assert backtrail.flush(30)
    head, (call,) = audit_verify(workspace).head, audit_show(workspace, run)
    assert forget(workspace, ANNA).audit_entries == 2
    assert [cause.run for cause in why(workspace, ANNA)] == [run]
    assert audit_verify(workspace, head).ok

    forget(workspace, ANNA, audit=True)
    assert audit_verify(workspace, head).ok
    assert why(workspace, ANNA) == [] and call.sealed[-24:] not in stored_bytes()
    rows = [(row.run, row.outcome, row.erased) for row in audit_list(workspace, tool="send_mail")]
    assert rows == [(other, "ok", False), (run, "ok", True)]
    assert len(audit_list(workspace, tool="backtrail forget", everything=True)) == 2


def test_a_call_made_for_a_person_is_theirs_to_erase_but_no_answer_to_why(workspace):
    serve(mail_to=OLAF, user=ANNA)
    assert backtrail.flush(30)
    assert why(workspace, ANNA) == []
    forget(workspace, ANNA, audit=True)
    assert [(row.user, row.erased) for row in audit_list(workspace)] == [(None, True)]


def test_an_empty_value_is_refused(workspace):
    with pytest.raises(BacktrailError, match="empty"):
        forget(workspace, " ")


@pytest.mark.parametrize("keys_elsewhere", [False, True])
def test_a_name_found_late_goes_from_the_histories_that_repeated_it(cli, tmp_path, keys_elsewhere):
    ask, history = backtrail.model(lambda messages: "Noted."), []

    def say(text, history):
        history.append({"role": "user", "content": text})
        with backtrail.run("support", session="chat-1") as run:
            history.append({"role": "assistant", "content": ask(history)})
        assert backtrail.flush(30)
        return run.id

    say("Hello.", history)
    mentioning = [say("Ask oktavex about it.", history), say("Any news?", history)]
    say("This starts afresh.", [])
    mentioning.append(serve({"last_name": "oktavex"}, session="chat-1"))
    assert backtrail.flush(30)
    if keys_elsewhere:
        cli("keys", "move", str(tmp_path / "stick"))
    assert cli("forget", "oktavex", "--yes", "--json")["runs"] == mentioning[::-1]


@pytest.mark.parametrize("asked_by", ["value", "pseudonym", "value, keys elsewhere"])
def test_of_a_shared_session_only_the_runs_that_hold_the_value_go(cli, workspace, tmp_path, asked_by):
    ask = backtrail.model(lambda messages: "Noted.")

    def say(user, text, history):
        history.append({"role": "user", "content": text})
        with backtrail.run("support", session="front-desk", user=user) as run:
            history.append({"role": "assistant", "content": ask(history)})
        assert backtrail.flush(30)
        return run.id

    hers, his = ([{"role": "system", "content": "Be brief. " * 30}] for _ in range(2))
    say("u1", "Hello.", hers)
    say("u2", "Hello.", his)
    holding = [say("u1", "Ask oktavex about it.", hers)]
    say("u2", "Where is my parcel?", his)
    holding += [say("u1", "Any news?", hers), say("u3", "I have joined this chat.", hers)]
    say("u2", "Is it late?", his)
    holding.append(serve({"last_name": "oktavex"}, session="front-desk", user="u1"))
    say("u2", "Thank you.", his)
    assert backtrail.flush(30)
    value = f"<name:{workspace.handles('oktavex')[0][:10]}>" if asked_by == "pseudonym" else "oktavex"
    if "elsewhere" in asked_by:
        cli("keys", "move", str(tmp_path / "stick"))
    assert cli("forget", value, "--yes", "--json")["runs"] == holding[::-1]


@given(turns=st.lists(st.tuples(st.integers(0, 9), st.sampled_from([ANNA, OLAF, "Hello."]), st.booleans())))
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_chats_that_branch_within_a_session_do_not_share_what_they_mention(workspace, turns):
    ask, session = backtrail.model(lambda messages: "Noted."), os.urandom(8).hex()
    histories, holding = [[{"role": "system", "content": "Be brief. " * 30}]], set()
    for branch, text, flushed in turns:
        history = [*histories[-1 - branch % len(histories)], {"role": "user", "content": text}]
        with backtrail.run("support", session=session) as run:
            histories.append([*history, {"role": "assistant", "content": ask(history)}])
        holding |= {run.id} if ANNA in repr(history) else set()
        assert not flushed or backtrail.flush(30)
    assert set(forget(workspace, ANNA).runs) == holding


def test_a_record_number_is_found_past_the_preview_of_any_run(workspace, monkeypatch):
    own, longer, _ = (serve("x " * 4100 + client) for client in ("KL-12", "KL-12-B", "KL-123"))
    monkeypatch.setattr(forgetting, "MOST_OPENED", 0)
    assert forget(workspace, "KL-12").runs == [own]
    assert workspace.store.sealed(longer)


def test_a_part_of_a_record_number_takes_no_run(workspace):
    serve("x " * 4100 + "ZAM-7731")
    assert forget(workspace, "7731").runs == []


def test_a_persons_comment_goes_after_their_run_has_lost_its_detail(workspace, prune):
    own, other = serve(user=ANNA), serve(user=OLAF)
    for run in (own, other):
        backtrail.feedback(run, "wrong", "I am in hospital, and this did not help.")
    prune(days=15)
    assert forget(workspace, ANNA).comments == 1
    assert [report.run for report in workspace.store.feedback() if report.comment] == [other]


def test_an_explanation_loses_what_it_quotes_from_an_erased_run(workspace):
    own, other = serve(user=ANNA), serve(user=OLAF)
    about = {"verdict": "explanation", "at": now(), "assessment": Assessment("model", run=own)}
    quoting = Feedback(id="", run=other, quote="I am in hospital.", **about)
    workspace.pipeline.write_feedback(quoting)
    forget(workspace, ANNA)
    assert [report.quote for report in workspace.store.feedback(other, assessments=True)] == [None]


def test_a_session_that_is_named_after_the_person_goes(workspace):
    named, other = (serve("Anna Kowalska", session=session) for session in ("anna.kowalska-17", "chat-17"))
    forget(workspace, "Anna Kowalska")
    assert [workspace.store.run(run).summary.session for run in (named, other)] == [None, "chat-17"]


@pytest.mark.parametrize(
    "users",
    [
        ("j.smith", "jsmith"),
        ("j.smith", "j_smith"),
        ("kim.lee", "lee.kim"),
        ("anna.qz", "anna.qz.1"),
        ("aB3xK9", "Ab3Xk9"),
    ],
)
def test_a_user_with_a_similar_name_keeps_their_runs_and_their_session(workspace, users):
    own, other = (serve(user=user, session=f"{user}-chat") for user in users)
    assert backtrail.flush(30)
    first, second = (workspace.store.run(run).summary for run in (own, other))
    assert first.user != second.user and first.session != second.session
    assert forget(workspace, users[0]).runs == [own]


@pytest.mark.parametrize("other", ["kim.lee@example.com", "kim+lee@example.com", "lee@example.com.au"])
def test_an_address_that_holds_the_forgotten_one_keeps_its_runs(workspace, other):
    own, _ = serve("lee@example.com"), serve(other)
    assert forget(workspace, "lee@example.com").runs == [own]


def test_a_double_barrelled_surname_is_another_name(workspace):
    own, _ = serve("I am Anna Nowak"), serve("I am Anna Nowak-Zielinska")
    assert forget(workspace, "Anna Nowak").runs == [own]


@pytest.mark.parametrize("form", [list, lambda cells: dict(enumerate(cells))])
def test_a_name_is_found_in_a_table_that_is_stored_by_column(workspace, form):
    own = serve({"first_name": form(["Anna", "Piotr"]), "last_name": form(["Nowak", "Lis"])})
    assert forget(workspace, "Piotr Nowak").runs == []
    assert forget(workspace, "Anna Nowak").runs == [own]


def test_a_further_user_of_a_run_is_masked_and_forgotten(workspace, stored_bytes):
    with backtrail.run("digest", user="ola.zorvax") as run:
        serve("mail for tom.quillon", user="tom.quillon")
    assert backtrail.flush(30) and b"quillon" not in stored_bytes()
    assert forget(workspace, "tom.quillon").runs == [run.id]


@pytest.mark.parametrize(
    ("mention", "is_theirs"),
    [
        *((each, False) for each in ({"total": 1042}, {"order_id": "1042"}, "FV/1042/2026", "it is $1042")),
        *(
            (each, False)
            for each in ({"orders": [{"id": 1042}]}, {"totalAmount": 1042}, {"amount_cents": 1042})
        ),
        *((each, True) for each in ({"account_id": 1042}, "/users/1042/orders", "ask 1042 again")),
    ],
)
def test_a_numeric_user_takes_no_run_with_the_same_amount_or_order(workspace, mention, is_theirs):
    own = serve(user="1042")
    with backtrail.run("support", user="77") as other:
        backtrail.tool("look_up")(lambda query: query)(mention)
    assert set(forget(workspace, "1042").runs) == ({own, other.id} if is_theirs else {own})


def test_an_eval_result_loses_the_reasons_that_have_the_value(workspace, stored_bytes):
    case = CaseResult(name="late", passed=False, why=['got "KL-0012"', "stop: error"])
    keep_eval_result(workspace, EvalResult(passed=0, failed=1, cases=[case], id="1", at=now(), suite="evals"))
    assert forget(workspace, "KL-0012").eval_results == 1
    assert eval_results(workspace)[0].cases[0].why == ["stop: error"] and b"KL-0012" not in stored_bytes()


@pytest.mark.parametrize(
    ("value", "mention", "is_theirs"),
    [
        ("Robert Tanaka", {"full_name": "Robert J. Tanaka"}, True),
        ("Robert Tanaka", "see robert_tanaka_2024.pdf", True),
        ("mark", "please mark it as paid", False),
        ("ola@firma.pl", "ola@firma.pl.uk", False),
    ],
)
def test_it_takes_other_spellings_of_a_name_but_no_lookalikes(workspace, value, mention, is_theirs):
    run = serve(**{"tags": mention} if isinstance(mention, dict) else {"query": mention})
    assert forget(workspace, value).runs == [run] * is_theirs


def test_a_number_that_a_confidential_tool_was_given_still_finds_its_runs(workspace):
    mentioning, other = (serve(query, session="s") for query in ("KL-0012", "nothing"))
    with backtrail.run("support", session="s") as run:
        backtrail.tool("rate", confidential=True)(lambda customer: "poor")("KL-0012")
    assert set(forget(workspace, "KL-0012").runs) == {mentioning, run.id}
    assert workspace.store.spans(other)
