"""Values that become known late, or in another process."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from base64 import b64encode, encodebytes, urlsafe_b64encode
from contextlib import ExitStack, closing
from itertools import accumulate, cycle, islice, pairwise, permutations

import pytest
from msgspec import structs

from backtrail.api import retention
from backtrail.api.audit import audit_list, audit_show, audit_verify, open_arguments
from backtrail.api.health import store_stats
from backtrail.api.known_values import runs_that_know
from backtrail.api.runs import runs
from backtrail.api.vault import reveal
from backtrail.audit.entries import AuditQuery
from backtrail.privacy.keys import ReadingKeys, move_reading_keys, rotate_key
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.processing import remasking, scans, state
from backtrail.processing.vault import open_values
from backtrail.sdk.feedback import new_report
from backtrail.settings import load_settings
from backtrail.store.codec import decompress
from backtrail.store.interface import Batch
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Failure, Rejection, RunInfo
from backtrail.trace.times import now
from backtrail.trace.values import encode
from backtrail.workspace import Workspace
from tests.conftest import ROOT
from tests.disk import readable_bytes
from tests.serving import Server

NAME, PASSWORD = "zorvath quillon", "tulipgarden"
FIRST, SECOND, THIRD, FOURTH = (digit * 32 for digit in "1234")


def span(run, value, session=None, caller=None, **fields):
    fields = {"kind": "tool", "parent": "f" * 16, "id": os.urandom(8).hex()} | fields
    info = RunInfo(agent="support", session=session, parent=caller)
    return RawSpan(run=run, name="call", started_at=now(), input=encode(value), info=info, **fields)


def mention(run, session=None, **fields):
    return span(run, {"text": f"hi, {NAME} here, with {PASSWORD}"}, session, **fields)


def detection(run, session=None):
    return span(run, {"customer_name": NAME, "password": PASSWORD}, session)


def leaks(content):
    content = content if isinstance(content, bytes) else encode(content)
    return [word for word in (*NAME.split(), PASSWORD) if word.encode() in content]


def vault(store, keys, run=FIRST):
    return b"".join(open_values(store.sealed(run), ReadingKeys(keys)).values())


def write(*spans):
    """Write from a process of its own, as far as the pipeline can tell."""
    with Workspace() as other:
        other.pipeline.write(spans)


def test_the_next_request_is_masked_before_it_is_stored(workspace):
    write(detection(FIRST, "chat"))
    workspace.pipeline.write([mention(SECOND, "chat")])
    assert not workspace.store.known.tasks()
    assert not leaks(workspace.store.spans(SECOND))
    assert leaks(vault(workspace.store, workspace.settings.keys, SECOND)) == NAME.split()


@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_a_run_is_masked_by_the_session_of_its_callers_caller(workspace, order):
    spans = [
        detection(FIRST, "chat"),
        span(SECOND, {}, "chat"),
        mention(THIRD, "warehouse", caller=SECOND),
        mention(FOURTH, caller=THIRD),
    ]
    for index in order:
        write(spans[index])
    assert not leaks([workspace.store.spans(THIRD), workspace.store.spans(FOURTH)])
    assert leaks(vault(workspace.store, workspace.settings.keys, FOURTH)) == NAME.split()


@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_what_a_called_run_finds_reaches_the_session_of_its_callers_caller(workspace, order):
    spans = [
        mention(FIRST, "chat"),
        mention(SECOND, "chat"),
        mention(THIRD, caller=SECOND),
        span(FOURTH, {"customer_name": NAME, "password": PASSWORD}, caller=THIRD),
    ]
    for index in order:
        write(spans[index])
    assert not leaks([workspace.store.spans(run) for run in (FIRST, SECOND, THIRD)])
    assert leaks(vault(workspace.store, workspace.settings.keys)) == NAME.split()


@pytest.mark.parametrize("order", list(permutations(range(2))), ids=str)
def test_runs_of_the_same_caller_share_their_values(workspace, order):
    spans = [mention(SECOND, caller=FIRST), span(THIRD, {"password": PASSWORD}, caller=FIRST)]
    for index in order:
        write(spans[index])
    assert leaks(workspace.store.spans(SECOND)) == NAME.split()


def test_each_of_very_many_called_runs_is_masked_by_its_caller_alone(workspace, monkeypatch):
    monkeypatch.setattr("backtrail.store.known.SIBLINGS", 0)
    write(detection(FIRST))
    write(span(THIRD, {"password": "hazelnut-grove"}, caller=FIRST))
    workspace.pipeline.write([mention(SECOND, caller=FIRST), span(SECOND, "hazelnut-grove", caller=FIRST)])
    assert not workspace.store.known.tasks()
    assert not leaks(stored := encode(workspace.store.spans(SECOND))) and b"hazelnut" in stored


def test_another_session_is_left_alone(workspace):
    write(mention(FIRST, "chat"))
    write(detection(SECOND, "another chat"))
    assert leaks(workspace.store.spans(FIRST))


def test_earlier_text_is_masked_without_a_flush_and_found_by_the_value(workspace, monkeypatch, data_dir):
    monkeypatch.setattr(remasking, "_DELAY_S", 0.05)
    workspace.pipeline.write([mention(FIRST, "chat")])
    workspace.pipeline.write([detection(SECOND, "chat")])
    deadline = time.monotonic() + 30
    while workspace.store.known.tasks() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not leaks(readable_bytes(data_dir))
    assert {run.summary.id for run in runs(workspace, search=NAME)} == {FIRST, SECOND}


def test_the_end_of_a_run_needs_no_flush(workspace, data_dir):
    """An OTLP exporter sends none."""
    workspace.pipeline.write([mention(FIRST)])
    workspace.pipeline.write([detection(FIRST), span(FIRST, {}, kind="run", parent=None)])
    assert not leaks(readable_bytes(data_dir))


def test_another_process_finishes_what_a_killed_one_left(workspace, script, data_dir):
    write(mention(FIRST))
    source = """
        import os, sys
        sys.path[:0] = sys.argv[1:]
        from tests.processing.test_remasking import FIRST, Workspace, detection
        Workspace().pipeline.write([detection(FIRST)])
        os.kill(os.getpid(), 9)
    """
    script(source, ROOT, status=-9)
    assert leaks(workspace.store.spans(FIRST))
    workspace.pipeline.write([span(SECOND, {})])
    assert workspace.deliver(30)
    assert not leaks(readable_bytes(data_dir))


@pytest.mark.parametrize(("first", "second"), [(mention, detection), (detection, mention)])
def test_a_run_that_names_its_session_last_shares_values_with_it(workspace, first, second):
    write(first(FIRST, "chat"))
    write(second(SECOND))
    write(span(SECOND, {}, "chat", kind="run", parent=None))
    assert not leaks([workspace.store.spans(FIRST), workspace.store.spans(SECOND)])


def test_a_comment_is_masked_by_what_its_run_knows(workspace):
    write(detection(FIRST), span(FIRST, {}, sensitive=["Bluebird"]))
    rotate_key(workspace.settings.keys, "hash")
    report = workspace.pipeline.write_feedback(new_report(FIRST, "wrong", "Zorvath here, about bluebird"))
    assert report.comment.startswith("<name:") and "about <private:" in report.comment


def test_what_a_comment_labels_is_masked_in_its_run_and_session(workspace, data_dir):
    write(mention(FIRST, "s"), mention(SECOND, "s"))
    workspace.pipeline.write_feedback(
        new_report(FIRST, "wrong", f"My name is {NAME.title()}, password: {PASSWORD}")
    )
    assert not leaks(readable_bytes(data_dir))
    assert leaks(vault(workspace.store, workspace.settings.keys)) == NAME.split()


def test_a_reader_can_send_a_comment_that_labels_a_value(tmp_path):
    with Server(tmp_path / "server") as server, server.workspace() as stored:
        stored.pipeline.write([mention(FIRST)])
        report = f"import backtrail; backtrail.feedback({FIRST!r}, 'wrong', 'password: {PASSWORD}')"
        environment = server.remote("reader", tmp_path / "host")
        subprocess.run(
            [sys.executable, "-c", f"{report}; assert backtrail.flush(30)"], env=environment, check=True
        )
        assert len(stored.store.feedback(FIRST)) == 1
        assert PASSWORD not in leaks(stored.store.spans(FIRST))


def test_an_audit_entry_is_replaced_by_a_masked_copy(workspace):
    write(mention(FIRST, effect="write"))
    head = audit_verify(workspace).head
    write(detection(FIRST))
    correction, call = audit_list(workspace, everything=True)
    assert (correction.tool, call.tool, call.erased) == ("backtrail remask", "call", False)
    assert "<name:" in call.input and not leaks(call)
    assert leaks(open_arguments(workspace, audit_show(workspace, FIRST)[0])) == NAME.split()
    assert audit_verify(workspace, head).ok


def test_a_host_without_reading_keys_corrects_what_it_has_sealed(workspace, tmp_path):
    move_reading_keys(workspace.settings.keys, tmp_path / "stick")
    workspace.pipeline.write([mention(FIRST)])
    workspace.pipeline.write([detection(FIRST)])
    assert workspace.deliver(30)
    assert leaks(vault(workspace.store, tmp_path / "stick")) == NAME.split()


def test_a_servers_process_leaves_a_task_to_the_one_that_can_correct_the_vault(workspace, tmp_path):
    move_reading_keys(workspace.settings.keys, tmp_path / "stick")
    workspace.pipeline.write([mention(FIRST)])
    workspace.pipeline.write([detection(FIRST)])
    with Workspace() as sibling:
        sibling.remasker.keep_to_own_tasks()
        assert sibling.remasker.catch_up()
    assert workspace.deliver(30)
    assert leaks(vault(workspace.store, tmp_path / "stick")) == NAME.split()


def sealed_arguments(store, keys):
    blobs = [each.entry.sealed for each in store.audit.find(AuditQuery()) if each.entry.sealed]
    return b"".join(decompress(ReadingKeys(keys).unseal("audit", blob)) for blob in blobs)


def test_what_no_host_can_open_is_given_up_from_the_first_mention_on(workspace, tmp_path):
    move_reading_keys(workspace.settings.keys, stick := tmp_path / "stick")
    said = [("user", f"it is {PASSWORD}"), ("assistant", "ok"), ("user", "go on")]
    write(span(FOURTH, "good morning", "chat", effect="write"))
    write(mention(FIRST, "chat", effect="write"))
    write(span(SECOND, [{"role": role, "content": text} for role, text in said], "chat", kind="model"))
    write(detection(THIRD, "chat"))
    store = workspace.store
    assert vault(store, stick, FIRST) == vault(store, stick, SECOND) == b""
    assert vault(store, stick, FOURTH) == sealed_arguments(store, stick) == b'"good morning"'
    assert len(audit_list(workspace)) == 2 and audit_verify(workspace).ok
    with Workspace(load_settings({"keys": stick})) as reader:
        assert list(reveal(reader, FIRST)[0].not_kept) == ["input"]


def test_a_credential_that_nobody_mentioned_costs_no_values(workspace, tmp_path):
    move_reading_keys(workspace.settings.keys, stick := tmp_path / "stick")
    write(span(FIRST, f"hi, {NAME} here", "chat", effect="write"))
    write(detection(SECOND, "chat"))
    assert leaks(vault(workspace.store, stick)) == NAME.split()
    assert leaks(sealed_arguments(workspace.store, stick)) == NAME.split()


@pytest.mark.parametrize("mentioned", [f" {PASSWORD}.", f"\n{PASSWORD.upper()}", f"?q=a%20{PASSWORD}&b"])
def test_a_mention_that_no_preview_shows_is_given_up_too(workspace, tmp_path, mentioned):
    move_reading_keys(workspace.settings.keys, stick := tmp_path / "stick")
    write(span(FIRST, {"text": "so " * 4000 + mentioned}, "chat", effect="write"))
    write(span(SECOND, {"text": "so " * 4000 + NAME}, "chat", effect="write"))
    write(detection(THIRD, "chat"))
    store = workspace.store
    assert vault(store, stick, FIRST) == b""
    assert leaks(vault(store, stick, SECOND)) == leaks(sealed_arguments(store, stick)) == NAME.split()
    assert PASSWORD.upper().encode() not in sealed_arguments(store, stick)
    assert audit_verify(workspace).ok


def test_a_mention_that_was_sealed_before_the_keys_moved_is_masked_when_it_is_read(workspace, tmp_path):
    write(span(FIRST, {"text": "so " * 4000 + f"{NAME} {PASSWORD}"}, effect="write"))
    move_reading_keys(workspace.settings.keys, tmp_path / "stick")
    write(detection(FIRST))
    with Workspace(load_settings({"keys": tmp_path / "stick"})) as reader:
        assert leaks(reveal(reader, FIRST)) == NAME.split()
        assert leaks(open_arguments(reader, audit_show(reader, FIRST)[0])) == NAME.split()


def test_a_server_without_reading_keys_keeps_what_the_agent_has_corrected(tmp_path):
    server = Server(tmp_path / "served")
    token = server.token("writer")
    move_reading_keys(server.folder / "keys", stick := tmp_path / "stick")

    def host(name):
        return Workspace(load_settings({"dir": tmp_path / name, "url": server.url, "token": token}))

    with server, server.workspace() as served, host("one") as one, host("two") as two:
        for writer, raw in [
            (one, mention(FIRST, "chat")),
            (two, mention(SECOND, "chat")),
            (two, span(SECOND, "thank you", "chat")),
            (two, detection(SECOND, "chat")),
        ]:
            writer.pipeline.write([raw])
            assert writer.deliver(30)
        assert vault(served.store, stick, FIRST) == b""
        kept = vault(served.store, stick, SECOND)
        assert leaks(kept) == NAME.split() and b"thank you" in kept and b"hi, " in kept

        call = mention(THIRD, "chat", effect="write", audited=True)
        with host("three") as three:  # its intent is sealed before it has heard of the password
            three.pipeline.auditor.intend(call, three.pipeline.memory_of(call))
            three.pipeline.write([call])
        assert leaks(sealed_arguments(served.store, stick)) == NAME.split()


def test_a_server_that_was_down_and_cannot_open_the_vault(tmp_path):
    server = Server(tmp_path / "served")
    token = server.token("writer")
    move_reading_keys(server.folder / "keys", tmp_path / "stick")
    server.start().kill()
    settings = load_settings({"dir": tmp_path / "host", "url": server.url, "token": token})
    with Workspace(settings) as host:
        host.pipeline.write([mention(FIRST)])
        host.pipeline.write([detection(FIRST)])
        assert not host.deliver(0.1)
        assert not leaks(readable_bytes(tmp_path))
        with server, server.workspace() as served:
            assert host.deliver(30)
            assert not leaks(readable_bytes(tmp_path))
            assert leaks(vault(served.store, tmp_path / "stick")) == NAME.split()


@pytest.fixture
def outage(tmp_path):
    """Give a server that is down, and a function that opens one more process on an agent's host."""
    server = Server(tmp_path / "served")
    token = server.token("writer")
    server.start().kill()
    with ExitStack() as stack:
        settings = load_settings({"dir": tmp_path / "host", "url": server.url, "token": token})
        yield server, lambda: stack.enter_context(closing(Workspace(settings)))


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_the_processes_of_a_host_share_what_they_find_while_the_server_is_down(tmp_path, outage, order):
    server, process = outage
    call = mention(FIRST, "chat", effect="write", audited=True)
    first, second, third = process(), process(), process()

    def audited_call():
        first.pipeline.auditor.intend(call, first.pipeline.memory_of(call))
        first.pipeline.write([call])

    def commented_run():
        second.pipeline.write([span(SECOND, {}, "chat")])
        second.pipeline.write_feedback(new_report(SECOND, "wrong", comment=f"{NAME} here"))

    steps = [audited_call, commented_run, lambda: third.pipeline.write([detection(THIRD, "chat")])]
    for step in order:
        steps[step]()
    assert not any(each.deliver(0) for each in (first, second, third))
    assert not leaks(readable_bytes(tmp_path / "host"))
    with server, server.workspace() as served:
        assert third.deliver(30)
        assert not leaks(readable_bytes(tmp_path))
        assert leaks(vault(served.store, server.folder / "keys")) == NAME.split()
        assert leaks(sealed_arguments(served.store, server.folder / "keys")) == NAME.split()
        assert "<name:" in served.store.feedback(SECOND)[0].comment
        assert audit_verify(served).ok


def test_a_server_without_reading_keys_learns_what_a_host_has_masked_in_its_outbox(tmp_path, outage):
    server, process = outage
    move_reading_keys(server.folder / "keys", stick := tmp_path / "stick")
    first = process()
    first.pipeline.write([span(FOURTH, "good morning", "chat", effect="write")])
    first.pipeline.write([span(FIRST, "it is zq-xk", "chat", effect="write")])  # too short for a word hash
    process().pipeline.write([span(SECOND, {"password": "zq-xk"}, "chat")])
    assert b"zq-xk" not in readable_bytes(tmp_path / "host")
    with server, server.workspace() as served:
        assert first.deliver(30)
        assert vault(served.store, stick, FIRST) == b""
        assert (
            vault(served.store, stick, FOURTH) == sealed_arguments(served.store, stick) == b'"good morning"'
        )


def test_a_host_keeps_known_values_through_an_outage_until_a_person_is_forgotten(tmp_path, outage):
    server, process = outage
    with server, process() as first:
        first.pipeline.write([detection(FIRST, "chat")])
    with closing(process()) as second:
        second.pipeline.write([mention(SECOND, "chat")])
    assert not leaks(readable_bytes(tmp_path / "host"))
    admin = server.remote("admin", tmp_path / "host")
    with server:
        subprocess.run([sys.executable, "-m", "backtrail", "forget", NAME, "--yes"], env=admin, check=True)
    assert not process()._outbox.known.records([FIRST, SECOND])


@pytest.mark.parametrize("was_delivered", [False, True], ids=["never sent", "sent, but not acknowledged"])
def test_an_audit_entry_is_corrected_while_it_waits_for_a_server(tmp_path, was_delivered):
    server = Server(tmp_path / "served")
    token = server.token("writer")
    server.start().kill()
    settings = load_settings({"dir": tmp_path / "host", "url": server.url, "token": token})
    with Workspace(settings) as host, server.workspace() as served:
        call = mention(FIRST, effect="write", audited=True)
        host.pipeline.auditor.intend(call, host.pipeline.memory_of(call))
        host.pipeline.write([call])
        if was_delivered:
            served.store.audit.receive(host.journal.find(AuditQuery()))
        assert leaks(readable_bytes(tmp_path / "host"))
        host.pipeline.write([detection(FIRST)])
        assert not leaks(readable_bytes(tmp_path / "host"))
        with server:
            assert host.deliver(30)
        assert not leaks(readable_bytes(tmp_path))
        assert leaks(sealed_arguments(served.store, server.folder / "keys")) == NAME.split()
        (listed,) = audit_list(served)
        assert (listed.outcome, listed.damage) == ("ok", None) and "<secret:" in listed.input
        assert audit_verify(served).ok


def test_an_agent_with_keys_of_its_own_gets_late_masking(tmp_path):
    with Server(tmp_path / "served") as server, server.workspace() as served:
        for raw in (mention(FIRST, "chat"), detection(SECOND, "chat")):
            with Workspace(load_settings({"dir": tmp_path / "host", "url": server.url})) as host:
                host.pipeline.write([raw])
                assert host.keys.hash_id != served.keys.hash_id
        assert served.store.spans(FIRST) and not leaks(readable_bytes(tmp_path))
        assert vault(served.store, host.settings.keys) == b""


def test_known_values_outlast_sampling_and_then_expire(workspace, prune):
    write(detection(FIRST, "chat"))
    workspace.store.eraser.drop_detail([FIRST], "sampled")
    prune(days=10)
    assert runs_that_know(workspace, NAME)
    prune(days=15)
    assert [record.blob for page in workspace.store.known.pages() for record in page] == [b""]
    prune(days=450)
    assert not workspace.store.known.records([FIRST])


@pytest.mark.parametrize("sampled", [False, True])
def test_known_values_are_forgotten_with_the_person(workspace, sampled):
    write(span(FIRST, {"customer_name": NAME}, "chat"), span(SECOND, {"customer_name": "Anna Kowalska"}))
    workspace.store.eraser.drop_detail([FIRST] * sampled, "sampled")
    retention.forget(workspace, NAME.title(), erase=True)
    assert [record.run for page in workspace.store.known.pages() for record in page if record.blob] == [
        SECOND
    ]


def test_memory_for_ended_runs_is_bounded_and_eviction_loses_nothing(data_dir, monkeypatch):
    monkeypatch.setattr(state, "ENDED_BYTES", 100_000)
    with Workspace() as workspace:
        workspace.pipeline.write([detection(FIRST, "chat"), span(FIRST, {}, kind="run", parent=None)])
        for number in range(8):
            secrets = [{"password": f"secret-{number}-{each}"} for each in range(100)]
            workspace.pipeline.write([span(f"{number:032x}", secrets, f"s{number}", kind="run", parent=None)])
        sessions = workspace.pipeline._states._sessions
        assert "chat" not in sessions and 0 < len(sessions) < 5
        workspace.pipeline.write([mention(SECOND, "chat")])
        assert not leaks(workspace.store.spans(SECOND))


def test_past_its_limit_a_session_stores_only_vital_values(workspace, monkeypatch):
    monkeypatch.setattr(state, "STORED_BYTES", 10)
    write(span(FIRST, {"customer_name": "Anna Kowalska"}, "chat"))
    write(detection(FIRST, "chat"))
    write(mention(SECOND, "chat"))
    assert leaks(workspace.store.spans(SECOND)) == NAME.split()


def test_a_name_that_answers_a_question_is_masked(workspace):
    said = [("assistant", "Thanks. What's your last name?"), ("user", "Zorvath")]
    write(span(FIRST, [{"role": role, "content": text} for role, text in said], kind="model"))
    assert workspace.store.spans(FIRST)[0].input.preview.startswith("<name:")


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("text", "value", "how"),
    [
        ("asthma", {"diagnosis": {"label": "asthma"}}, {"mask": ("diagnosis",)}),
        ("85,000.50", {"salary": 85000.5}, {"mask": ("salary",)}),
        ("beaten by Anna Kowalska at home", {"n": "beaten by Anna Kowalska at home"}, {"mask": ("n",)}),
        (
            " ".join(f"w{n}" for n in range(900)),
            {"n": " ".join(f"w{n}" for n in range(900))},
            {"mask": ("n",)},
        ),
        ("Anna-Kowalska-xq99!", {"password": "Anna-Kowalska-xq99!"}, {}),
        ("4821", {"pin": "4821"}, {}),
        ("WX1234A", {"license_plate": "WX 1234A"}, {}),
        ("the old mill, zorvath", {"address": "the old mill, zorvath"}, {}),
        ("plan Anna Kowalska blue", {}, {"sensitive": ["plan Anna Kowalska blue"]}),
        ("the deal with Anna Kowalska is off", "the deal with Anna Kowalska is off", {"confidential": True}),
    ],
    ids=lambda each: str(each)[:12],
)
@pytest.mark.parametrize("as_large", [False, True])
def test_nothing_of_a_value_stays_where_it_is_mentioned(
    workspace, monkeypatch, text, value, how, late, as_large
):
    if as_large:
        monkeypatch.setattr(scans, "_LARGEST_VIEWED", 0)
    spans = [span(FIRST, f"So: {text}", kind="step"), span(FIRST, value, **how)]
    for batch in ([each] for each in spans) if late else [spans]:
        write(*batch)
    [preview] = [each.input.preview for each in workspace.store.spans(FIRST) if each.kind == "step"]
    assert PSEUDONYM.sub("", preview).rstrip("… ") == "So:"


def sliced(text, *sizes):
    cuts = [0, *accumulate(islice(cycle(sizes), len(text)))]
    return [text[start:end] for start, end in pairwise(cuts) if start < len(text)]


DISGUISES = {
    "SQL": lambda text: text.replace("'", "''"),
    "CSV": lambda text: '"' + text.replace('"', '""') + '"',
    "shlex": shlex.quote,
    "a shell in a shell": lambda text: shlex.quote(shlex.quote(text)),
    "SQL in chunks": lambda text: sliced(text.replace("'", "''"), 16, 99),
    "URL-safe base64": lambda text: urlsafe_b64encode(f"{text}???>>>".encode()).decode().rstrip("="),
    "MIME base64": lambda text: encodebytes((text + " and so on" * 9).encode()).decode(),
    "a shell": lambda text: text.replace("'", "'\\''"),
    "backslashes": lambda text: re.sub(r"([ $!_*])", r"\\\1", text),
    "wrapped lines": lambda text: text.replace(" ", "\r\n    "),
    "SQL in JSON": lambda text: json.dumps({"query": text.replace("'", "''")}),
    "uneven chunks": lambda text: sliced(text, 13, 9, 21),
    "chunks of bytes": lambda text: [{"utf8_bytes": piece} for piece in sliced(text, 14, 300)],
    "long chunks": lambda text: [{"text": piece} for piece in sliced(text + "." * 600, 14, 700)],
    "base64": lambda text: b64encode(text.encode()).decode(),
    "long base64": lambda text: b64encode((text + " and so on" * 90).encode()).decode(),
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_known_password_is_found_however_it_is_quoted_or_cut(workspace, disguise, late):
    password = """zorvax's $qu!ll_on "xyvern*9"""
    shown = DISGUISES[disguise](f"He typed {password} twice")
    spans = [span(FIRST, shown, kind="step"), span(FIRST, {"password": password})]
    for batch in ([each] for each in spans) if late else [spans]:
        write(*batch)
    stored = encode(workspace.store.spans(FIRST)) + vault(workspace.store, workspace.settings.keys)
    parts = ["zorva", "ll_on", "xyver"] if "base64" not in disguise else [shown[12:32]]
    assert not [part for part in parts if part.encode() in stored]


def test_a_password_in_base64_is_masked_where_it_is_repeated(workspace, data_dir):
    write(span(FIRST, b64encode(encode({"password": PASSWORD})).decode()), span(FIRST, f"So: {PASSWORD}"))
    assert not leaks(readable_bytes(data_dir))


MEMO = "The board agreed that the snorvik deal is signed on Monday at the head office"


@pytest.mark.parametrize(
    "how",
    [
        *({"output": encode(sliced(MEMO, size))} for size in (1, 4, 12, 32)),
        {"output": encode([{"utf8_bytes": piece} for piece in sliced(MEMO, 4, 9)])},
        {"output": encode([{"delta": {"content": piece}} for piece in sliced(MEMO, 6)])},
        {"error": Failure("ValueError", MEMO)},
        {"rejection": Rejection("denied", MEMO)},
    ],
)
def test_a_confidential_stream_or_error_is_recognised_when_quoted(workspace, how):
    write(span(FIRST, {}, confidential=True, **how), span(FIRST, f"So: {MEMO}", kind="step"))
    [preview] = [each.input.preview for each in workspace.store.spans(FIRST) if each.kind == "step"]
    assert PSEUDONYM.sub("", preview) == "So: "


def test_tasks_that_another_process_has_finished_are_forgotten(workspace):
    workspace.pipeline.write([mention(FIRST)])
    workspace.pipeline.write([detection(FIRST)])
    assert workspace.remasker._own_tasks
    with Workspace() as sibling:
        assert sibling.remasker.catch_up()
    assert workspace.remasker.catch_up()
    assert not workspace.remasker._own_tasks


@pytest.mark.parametrize("found_by", [FIRST, SECOND], ids=["its run", "its session"])
def test_a_comment_that_comes_before_its_run_is_masked_later(workspace, data_dir, found_by):
    if found_by == SECOND:
        write(detection(SECOND, "s"))
    workspace.pipeline.write_feedback(new_report(FIRST, "wrong", f"it lost {PASSWORD} again"))
    write(detection(FIRST, "s") if found_by == FIRST else span(FIRST, {}, "s"))
    assert [report.comment[:16] for report in workspace.store.feedback(FIRST)] == ["it lost <secret:"]
    assert not leaks(readable_bytes(data_dir))


@pytest.mark.parametrize("password", ['zorvaxq"', '"zorvaxq', "\\zorvaxq", "zorvaxq\\"])
def test_arguments_stay_json_when_a_password_with_a_quote_is_found_late(workspace, password):
    write(span(FIRST, {"text": password, "more": f"try {password} now"}))
    write(span(FIRST, {"password": password}))
    arguments = json.loads(workspace.store.spans(FIRST)[0].input.preview)
    assert [PSEUDONYM.sub("*", text) for text in arguments.values()] == ["*", "try * now"]


@pytest.mark.parametrize("password", ["%,Xr0ub4dor9xQ!", "%,Xr0ub4dor9xQ@]", "zq密ñXr0ub4dor9xQ"])
def test_a_figure_beyond_the_preview_keeps_no_part_of_a_late_password(workspace, password):
    answer = encode("so " * 3000 + f"try {password} now, for **$1,249.99** (order ZAM-1041).")
    write(span(FIRST, [{"role": "user", "content": "Hi"}], kind="model", output=answer))
    write(span(FIRST, {"password": password}))
    stored = encode(workspace.store.spans(FIRST))
    assert b"Xr0ub4" not in stored and b"1,249.99" in stored and b"ZAM-1041" in stored


LOOK_UP = {"id": "c1", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
PLACES_OF_FIGURES = {
    "an answer": lambda text: text,
    "past an answer's preview": lambda text: "so " * 3000 + text,
    "at the preview's cut": lambda text: "so " * 2660 + text + " so" * 20,
    "beside a call": lambda text: {"role": "assistant", "content": f"Wait. {text}", "tool_calls": [LOOK_UP]},
    "an argument": lambda text: {
        "role": "assistant",
        "tool_calls": [LOOK_UP | {"function": {"name": "f", "arguments": {"body": "so " * 3000 + text}}}],
    },
}


@pytest.mark.parametrize("place", PLACES_OF_FIGURES)
@pytest.mark.parametrize(
    "private", [{"password": "-$$Xr0ub4dor:Zorvaxq!"}, "Xr0ub4dor Zorvaxq7", "Xr0ub4dor\\tZorvaxq7"], ids=str
)
def test_no_figure_keeps_a_piece_of_a_value_that_is_found_late(workspace, place, private):
    is_password = isinstance(private, dict)
    answer = PLACES_OF_FIGURES[place](f"Try {private['password'] if is_password else private} now.")
    write(span(FIRST, [{"role": "user", "content": "Hi"}], kind="model", output=encode(answer)))
    write(span(FIRST, private) if is_password else span(FIRST, {}, sensitive=[private]))
    assert not re.search(b"Xr0ub4|orvaxq", encode(workspace.store.spans(FIRST)))


def test_a_retrieval_keeps_no_copy_of_a_figure_that_is_a_piece_of_a_late_value(workspace):
    documents = [{"id": "kb-1", "text": "so " * 300 + "Project Xr0ub4dor starts with order ZAM-1041."}]
    found = span(FIRST, {}, output=encode(documents), purpose="retriever")
    answer = encode("It is Project Xr0ub4dor, for ZAM-1041.")
    workspace.pipeline.write([span(FIRST, [{"role": "user", "content": "Hi"}], kind="model", output=answer)])
    workspace.pipeline.write([found])

    def held():
        (retrieval,) = (each for each in workspace.store.spans(FIRST) if each.id == found.id)
        return [source.value for source in retrieval.output.documents[0].holds]

    assert held() == ["Xr0ub4dor", "ZAM-1041"]
    write(span(FIRST, {}, sensitive=["Project Xr0ub4dor"]))
    assert held() == ["ZAM-1041"]


@pytest.mark.parametrize("shown", range(5, 20))
def test_a_preview_keeps_no_start_of_a_late_confidential_text_wherever_it_was_cut(workspace, shown):
    memo = "zorva, quill xyver: snorv is signed"
    write(span(FIRST, {}, output=encode("." * (498 - shown) + f" {memo}")))
    write(span(FIRST, {}, output=encode(memo), confidential=True))
    assert b"zorva" not in encode(workspace.store.spans(FIRST))


def test_a_run_is_masked_at_once_with_what_its_other_sessions_know(workspace):
    write(detection(FIRST, "other"))
    workspace.pipeline.write([mention(SECOND, "own", other_sessions=("other",))])
    assert not leaks(workspace.store.spans(SECOND))


def test_a_summary_that_has_outlived_its_spans_is_masked_again(workspace, data_dir):
    for run in (FIRST, SECOND):
        root = span(run, {}, "s", kind="run", parent=None)
        root.info.tags = {"hint": f"try {PASSWORD}", "plan": "gold"}
        write(root)
    workspace.store.eraser.drop_detail([FIRST, SECOND], "sampled")
    write(detection(THIRD, "s"))
    assert [workspace.store.run(run).summary.tags for run in (FIRST, SECOND)] == [{"plan": "gold"}] * 2
    assert not leaks(readable_bytes(data_dir))


def test_all_that_outlives_an_expired_run_and_its_callee_is_masked_again(workspace, data_dir, prune):
    root = span(FIRST, {}, "s", kind="run", parent=None)
    root.info.tags = {"hint": f"try {PASSWORD}"}
    step = structs.replace(span(FIRST, {}, "s", kind="step", parent=root.id), name=f"try {PASSWORD}")
    write(root, step, mention(FIRST, "s", effect="write", parent=root.id))
    write(mention(THIRD, caller=FIRST, effect="write"))
    report = new_report(FIRST, "wrong", f"it lost {PASSWORD} again")
    workspace.pipeline.write_feedback(structs.replace(report, triaged_at=now(), cause=f"ignored {PASSWORD}"))
    assert prune(days=30).expired == 2 and len(leaks(readable_bytes(data_dir))) == 3
    write(detection(SECOND, "s"))
    assert not leaks(readable_bytes(data_dir))


def test_the_audit_entry_of_a_forgotten_run_is_still_masked_by_its_session(workspace, data_dir):
    write(span(FIRST, {"customer_name": NAME, "text": PASSWORD}, "s", effect="write"))
    retention.forget(workspace, NAME, erase=True)
    assert leaks(readable_bytes(data_dir)) == [PASSWORD]
    write(span(SECOND, {"password": PASSWORD}, "s"))
    assert not leaks(readable_bytes(data_dir))


def test_a_session_still_withholds_what_a_forgotten_run_had_found(workspace, data_dir):
    write(detection(FIRST, "s"), span(FIRST, {}, "s", output=encode(MEMO), confidential=True))
    assert retention.forget(workspace, NAME, erase=True).runs == [FIRST]
    assert not runs_that_know(workspace, NAME)
    write(span(SECOND, f"{MEMO}, says {PASSWORD}", "s"))
    assert not re.search(f"snorvik|{PASSWORD}".encode(), readable_bytes(data_dir))


def test_a_stored_text_that_cannot_be_masked_again_is_counted(workspace, monkeypatch):
    workspace.pipeline.write([mention(FIRST)])
    scan = workspace.masker.scan_stored
    monkeypatch.setattr(workspace.masker, "scan_stored", lambda text: 1 / 0 if b"hi," in text else scan(text))
    workspace.pipeline.write([span(FIRST, {"customer_name": NAME})])
    assert workspace.deliver(30)
    assert store_stats(workspace).losses == {"values_masking_failed": 1}


def test_what_an_audit_intent_finds_during_a_batch_reaches_calls_outside_the_run(workspace, monkeypatch):
    pipeline = workspace.pipeline
    pipeline.write([span(FIRST, {}), mention(SECOND, outside=True)])
    mask_run = pipeline._mask_run

    def with_an_intent(*arguments):
        masked = mask_run(*arguments)
        pipeline.learn([detection(FIRST)])
        return masked

    with monkeypatch.context() as patched:
        patched.setattr(pipeline, "_mask_run", with_an_intent)
        pipeline.write([span(FIRST, {})])
    pipeline.write([mention(THIRD, outside=True)])
    assert workspace.deliver(30)
    assert not leaks([workspace.store.spans(SECOND), workspace.store.spans(THIRD)])


@pytest.mark.parametrize("has_keys", [True, False])
def test_an_agents_correction_does_not_bring_back_what_another_host_has_found(workspace, tmp_path, has_keys):
    keys = workspace.settings.keys
    write(mention(FIRST, "s"))
    if not has_keys:
        move_reading_keys(keys, keys := tmp_path / "stick")
    stale = workspace.store.sealed(FIRST)
    write(detection(SECOND, "s"))
    assert PASSWORD not in leaks(vault(workspace.store, keys))
    with Workspace() as server:
        server.sink.write(Batch(resealed=stale))
    assert PASSWORD not in leaks(vault(workspace.store, keys))
