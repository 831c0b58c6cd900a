import asyncio
import contextlib
import json
import signal

import apsw
import pytest

import backtrail
from backtrail.api.audit import audit_list, audit_show, audit_verify, open_arguments
from backtrail.api.why import why
from backtrail.audit.entries import AuditQuery
from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.privacy.masker import Masker
from backtrail.store.sqlite.audit import Journal, SQLiteAudit
from tests.agents import look_up, send_mail, serve
from tests.store.test_audit_log import entry

ANNA = "anna@example.com"


def calls(workspace, **conditions):
    assert backtrail.flush(30)
    return audit_list(workspace, **conditions)


def test_the_intent_is_on_disk_before_the_tool_runs_and_the_outcome_follows(workspace, recorded):
    @backtrail.tool(effect="write")
    def book(address, seat):
        (during,) = audit_list(workspace)
        return [during.outcome, during.key == backtrail.idempotency_key()]

    with backtrail.run("desk", user="u-1") as run:
        look_up("ZAM-1")
        assert book(ANNA, "12A") == ["unknown", True]
    (call,) = calls(workspace)
    assert (call.run, call.span, call.tool) == (run.id, recorded().spans[-1].id, "book")
    assert (call.outcome, call.after_the_fact, call.agent) == ("ok", False, "desk")
    assert call.user == recorded().run.user
    assert "12A" in call.input and ANNA not in call.input
    assert open_arguments(workspace, audit_show(workspace, call.key)[0]) == {"address": ANNA, "seat": "12A"}


def test_outcomes(workspace):
    @backtrail.tool(effect="write")
    async def pay(failure):
        raise failure

    for failure in (
        ValueError("down"),
        backtrail.Rejected("too much", kind="denied"),
        asyncio.CancelledError(),
    ):
        with pytest.raises(type(failure)):
            asyncio.run(pay(failure))
    assert [call.outcome for call in calls(workspace)] == ["cancelled", "rejected", "error"]


def test_kill_9_inside_an_irreversible_tool_leaves_its_entry(script, cli, stored_bytes):
    source = """
        import os, signal, backtrail

        @backtrail.tool(effect="irreversible")
        def send_mail(address, order):
            os.kill(os.getpid(), signal.SIGKILL)

        with backtrail.run("mailer") as run:
            print(run.id, flush=True)
            send_mail("anna@example.com", "ZAM-9999")
    """
    run = script(source, status=-signal.SIGKILL).stdout.strip()
    assert ANNA.encode() not in stored_bytes()
    (call,) = cli("audit", "list", "--json")
    assert (call["run"], call["tool"], call["outcome"]) == (run, "send_mail", "unknown")
    assert cli("audit", "show", run, "--json")[0]["arguments"] == {"address": ANNA, "order": "ZAM-9999"}
    assert [cli("why", text, "--json")[0]["run"] for text in (ANNA, "ZAM-9999")] == [run, run]


def test_a_tool_whose_intent_cannot_be_stored_does_not_run(script, data_dir):
    data_dir.mkdir()
    (data_dir / "audit.db").write_text("no database " * 1000)
    source = """
        import backtrail
        print(backtrail.tool(lambda: "read", name="look", effect="read")())
        backtrail.tool(lambda: print("sent"), name="send_mail", effect="irreversible")()
    """
    done = script(source, status=1)
    assert done.stdout == "read\n"
    assert "send_mail did not run" in done.stderr and "audit.db" in done.stderr


def test_a_log_that_breaks_during_a_call_holds_up_no_trace(workspace, monkeypatch, caplog):
    def refuse(*_):
        raise StoreUnavailable("audit.db is full")

    with monkeypatch.context() as broken:
        with backtrail.run("support") as run:
            backtrail.tool(
                lambda: broken.setattr(SQLiteAudit, "append", refuse), name="pay", effect="write"
            )()
        assert not backtrail.flush(30)
        assert workspace.store.run(run.id).summary.tool_calls == 1
        assert [call.outcome for call in audit_list(workspace)] == ["unknown"]
    assert [call.outcome for call in calls(workspace)] == ["ok"]
    assert ["audit.db is full" in message for message in caplog.messages] == [True]


def test_what_only_the_run_knows_to_be_secret_never_lands(workspace, stored_bytes):
    clause = "The acquisition of Northwind closes on the ninth of March at forty-one a share."
    read_contract = backtrail.tool(lambda: clause, name="read_contract", confidential=True)

    @backtrail.tool(effect="write", mask=["code"])
    def file_note(text, code, late):
        backtrail.sensitive(late)

    with backtrail.run("legal") as run:
        backtrail.sensitive("wombatfirst")
        look_up({"last_name": "Zxqvist", "password": "hunter2hunter2"})
        read_contract()
        file_note(f"wombatfirst Zxqvist hunter2hunter2. {clause}", "wombatcode", "wombatlate")
    assert backtrail.flush(30)
    assert [
        word for word in (b"wombat", b"Zxqvist", b"hunter2", b"Northwind") if word in stored_bytes()
    ] == []
    sealed = json.dumps(open_arguments(workspace, audit_show(workspace, run.id)[0]))
    assert "Zxqvist" in sealed and "hunter2" not in sealed and "Northwind" not in sealed


def test_a_confidential_write_tool_is_entered_with_no_arguments(workspace):
    sign = backtrail.tool(lambda terms: "signed", name="sign", effect="write", confidential=True)
    sign("forty-one a share")
    (call,) = calls(workspace)
    assert (call.outcome, call.input, audit_show(workspace, call.key)[0].sealed) == ("ok", None, None)


def test_a_call_is_entered_with_no_arguments_when_the_masker_raises(workspace, monkeypatch, stored_bytes):
    monkeypatch.setattr(Masker, "scan", lambda *_: 1 / 0)
    send_mail(ANNA, "hello")
    (call,) = calls(workspace)
    assert call.outcome == "ok" and audit_show(workspace, call.key)[0].sealed is None
    assert ANNA.encode() not in stored_bytes()


def test_why_answers_from_a_key_an_id_or_an_address_after_the_trace_is_gone(workspace, prune):
    serve("ZAM-22", mail_to="olaf@example.com")
    serve(ANNA)
    with backtrail.run("support") as run:
        sent = send_mail(ANNA, "x" * 900)
    prune(days=500)
    for text in (sent["key"], sent["message_id"], ANNA, f" {ANNA.upper()} "):
        assert [(cause.run, cause.tool) for cause in why(workspace, text)] == [(run.id, "send_mail")]
    assert why(workspace, "nobody@example.com") == []


@pytest.mark.parametrize(
    ("returned", "asked"),
    [
        ("<20260921.abc123@mail.example.com>", "<20260921.abc123@mail.example.com>"),
        ({"refund": {"id": "re_3NkA9xLm2"}}, "re_3NkA9xLm2"),
        ('{"id": 48211}', "48211"),
        ("Created https://tickets.example.com/browse/OPS-42.", "ops-42"),
        ({"sent_to": "+48 601 234 567"}, "601234567"),
    ],
)
def test_why_knows_ids_as_systems_return_them(workspace, returned, asked):
    for result in ("done", returned):
        backtrail.tool(lambda: result, name=f"gave {result == returned}", effect="write")()  # noqa: B023
    assert backtrail.flush(30)
    assert [cause.tool for cause in why(workspace, asked)] == ["gave True"]


def test_why_falls_back_on_traces_for_a_tool_that_declares_no_effect(workspace):
    notify = backtrail.tool(lambda address: "queued as Q-771", name="notify")
    with backtrail.run("support") as run:
        look_up(ANNA)
        notify(ANNA)
    assert backtrail.flush(30)
    for text in (ANNA, "Q-771"):
        assert [(cause.run, cause.tool) for cause in why(workspace, text)] == [(run.id, "notify")]


def test_listing_filters_and_limits(workspace):
    rare = backtrail.tool(lambda: None, name="rare", effect="write")
    rare()
    runs = [serve(mail_to=ANNA) for _ in range(12)]
    assert [call.run for call in calls(workspace, limit=2)] == runs[:-3:-1]
    assert len(calls(workspace, limit=0)) == len(calls(workspace, since="1h")) == 13
    assert [call.tool for call in calls(workspace, tool="rare", limit=1)] == ["rare"]
    assert [call.run for call in calls(workspace, run=runs[3][:10])] == [runs[3]]
    assert calls(workspace, until="1h") == []


@pytest.mark.parametrize(
    "tampering",
    [
        "UPDATE audit_links SET facts = replace(facts, 'send_mail', 'look_up') WHERE n = 1",
        "UPDATE audit_links SET terms = 'not JSON' WHERE n = 2",
        "UPDATE audit_links SET line = CAST(x'ff' AS TEXT) WHERE n = 1",
        "DROP TABLE audit_links",
        "DELETE FROM audit_terms WHERE link = 1",
        "DELETE FROM audit_links WHERE n = 1",
        "DELETE FROM audit_links WHERE n = 2; DELETE FROM own_chain",
    ],
)
def test_verify_exits_1_on_a_file_that_was_tampered_with(workspace, cli, data_dir, tampering):
    serve(mail_to=ANNA)
    assert backtrail.flush(30)
    verdict = audit_verify(workspace)
    with contextlib.closing(apsw.Connection(str(data_dir / "audit.db"))) as connection:
        connection.execute(tampering)
    assert verdict.ok and "Broken" in cli("audit", "verify", "--head", verdict.head, status=1).stdout


def test_a_journal_is_forwarded_once_though_an_acknowledgement_is_lost(tmp_path):
    journal, log = Journal(tmp_path), SQLiteAudit(tmp_path)

    def unacknowledged(links):
        log.receive(links)
        raise BacktrailError("the connection broke")

    journal.append([entry(1), entry(2), entry(3)])
    with pytest.raises(BacktrailError):
        journal.forward(unacknowledged, page=2)
    assert (journal.pending(), journal.forward(log.receive, page=2), journal.pending()) == (3, 3, 0)
    journal.append([entry(4)])
    journal.forward(log.receive)
    assert [link.seq for link in log.find(AuditQuery())] == [4, 3, 2, 1]


def test_why_takes_a_value_as_people_copy_it(workspace, prune):
    serve(mail_to="olaf@example.com")
    with backtrail.run("support") as run:
        sent = send_mail(ANNA, "Hello")
    prune(days=500)
    for text in (
        *(f"Anna Nowak <{ANNA}>", f'To: "Nowak, Anna" <{ANNA}>;', f"{ANNA},", f"({ANNA}).", f"'{ANNA}'"),
        *(f"mailto:{ANNA}", "MAILTO:anna%40example.com?cc=olaf@example.com", f"{ANNA}, nobody@example.com"),
        *(f"{sent['message_id']},", f"`{sent['key']}`", run.id[:8], f"run {run.id[:8].upper()}."),
        *(f"support-2026-09-21-{run.id[:8]}", f"https://traces.example.com/runs/{run.id}?span=1"),
    ):
        assert [cause.run for cause in why(workspace, text)] == [run.id], text
    assert len(why(workspace, f"{ANNA}; olaf@example.com")) == 2
    assert [call.run for call in audit_list(workspace, run.id[:8])] == [run.id]


def test_why_finds_a_confidential_call_by_its_recipient_but_confirms_no_guess(workspace, stored_bytes):
    @backtrail.tool(effect="irreversible", confidential=True)
    def send_offer(to, terms, price):
        return {"envelope": "ENV-90417"}

    send_offer(ANNA, "forty-one a share", 4100)
    assert calls(workspace)[0].input is None
    found = [len(why(workspace, text)) for text in (ANNA, "ENV-90417", "forty-one a share", "4100")]
    assert found == [1, 1, 0, 0]
    assert not any(text in stored_bytes() for text in (b"anna@", b"ENV-90417", b"forty-one"))


def test_the_commands_say_when_there_is_more_and_what_is_not_a_write(cli):
    for _ in range(3):
        serve(mail_to=ANNA)
    backtrail.tool(lambda address: "found", name="find_customer")("olaf@example.com")
    assert backtrail.flush(30)
    for command in (("why", ANNA), ("audit", "list")):
        assert "there are more" in cli(*command, "--limit", 2).stdout
    assert "may only have read" in cli("why", "olaf@example.com").stdout
