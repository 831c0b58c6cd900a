"""The outbox as a sink: its cap, its backlog, and what it does when the server says no."""

import math
import os
import socket
import time
from contextlib import closing

import pytest

from backtrail.audit.entries import AuditQuery, Entry
from backtrail.remote.status import problems_of, read_status
from backtrail.remote.wire import CHUNK_BYTES
from backtrail.settings import load_settings
from backtrail.store.interface import Batch, RunPart, Sealed
from backtrail.trace.records import Span, Value
from backtrail.trace.times import now, to_us
from backtrail.workspace import Workspace
from tests.remote.relay import Relay


def part(spans=1, sealed_bytes=0, name="look_up", preview="seen"):
    run, value = os.urandom(16).hex(), Value(preview, 4, "ab")
    tools = [
        Span(run=run, id=os.urandom(8).hex(), kind="tool", name=name, output=value) for _ in range(spans)
    ]
    return RunPart(run, tools, [Sealed(run, "ab", os.urandom(sealed_bytes))] if sealed_bytes else [])


def entry(run):
    at = to_us(now())
    return Entry(id=os.urandom(16).hex(), kind="intent", run=run, at_us=at, entered_us=at, facts="{}")


@pytest.fixture
def host(shared_server, tmp_path):
    def opened(url=shared_server.url, token=None, **settings):
        token = token or shared_server.token("writer")
        return closing(
            Workspace(load_settings({"dir": tmp_path / "host", "url": url, "token": token} | settings))
        )

    return opened


@pytest.fixture
def store(shared_server):
    with shared_server.workspace() as served:
        yield served.store


@pytest.fixture
def down():
    with Relay(answer=lambda *_: (502, b"Bad Gateway")) as relay:
        yield relay.url


def test_a_backlog_waits_with_one_warning_and_the_next_process_sends_it_joined(
    host, store, down, shared_server, caplog
):
    parts = [part() for _ in range(30)]
    with host(down) as first:
        for each in parts:
            first.sink.write(Batch([each]))
        first.journal.append([entry(parts[0].id)])
        assert not first.deliver(0.7)
        backlog = read_status(first.outbox_folder)
    assert (backlog.spans, backlog.audit_entries, len(caplog.records)) == (30, 1, 1)
    assert "502" in problems_of(backlog)[0]

    with Relay(shared_server) as relay, host(relay.url) as second:
        assert second.deliver(30)
        assert problems_of(read_status(second.outbox_folder)) == []
    assert [path for path, _, _ in relay.requests] == ["/v1/audit", "/v1/batches"]
    assert all(store.spans(each.id) == each.spans for each in parts)
    assert len(store.audit.find(AuditQuery(runs=[parts[0].id]))) == 1


def test_over_tls_nothing_is_sent_until_the_certificate_is_trusted(
    host, store, shared_server, tmp_path, monkeypatch
):
    sent = part()
    with Relay(shared_server).secure(tmp_path / "relay.pem") as relay:
        with host(relay.url) as wary:
            wary.sink.write(Batch([sent]))
            assert not wary.deliver(1) and not relay.requests
            assert "certificate" in read_status(wary.outbox_folder).trouble
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "relay.pem"))
        with host(relay.url) as trusting:
            assert trusting.deliver(30) and store.spans(sent.id)


def test_a_server_that_hangs_holds_up_no_write_and_is_given_up_on(host, caplog):
    with (
        socket.create_server(("127.0.0.1", 0)) as deaf,
        host(f"http://127.0.0.1:{deaf.getsockname()[1]}") as agent,
    ):
        for _ in range(3):
            agent.sink.write(Batch([part()]))
        assert not agent.deliver(math.inf, stall=0.3)
        assert read_status(agent.outbox_folder).spans == 3
        assert ["does not answer" in message for message in caplog.messages] == [True]


def test_waiting_goes_on_for_as_long_as_there_is_progress(host, shared_server, down):
    with host(down) as first:
        first.sink.write(Batch([part(sealed_bytes=CHUNK_BYTES // 2) for _ in range(10)]))
    with Relay(shared_server, lambda *_: time.sleep(0.25)) as slow, host(slow.url) as second:
        assert second.deliver(math.inf, stall=2)


def test_a_full_outbox_gives_up_values_then_previews_then_spans_and_never_audit_entries(host, store, down):
    parts = [part(8, sealed_bytes=20_000, preview=os.urandom(3000).hex()) for _ in range(40)]
    parts += [part(8, name=os.urandom(3000).hex(), preview=os.urandom(3000).hex()) for _ in range(80)]
    with host(down, outbox_mb=1) as first:
        for each in parts:
            first.sink.write(Batch([each]))
            first.journal.append([entry(each.id)])
        assert read_status(first.outbox_folder).bytes < 2**20
        assert first.sink.holds(parts[0].id, "ab") and not first.sink.holds(parts[39].id, "ab")
    with host() as second:
        assert second.deliver(30)

    def what_is_left(run):
        values = [span.output for span in store.spans(run)]
        return 0 if not values else 1 if not values[0].preview else 2 if values[0].not_kept else 3

    left = [what_is_left(each.id) for each in parts]
    assert left == sorted(left, reverse=True) and set(left) == {0, 1, 2, 3}
    assert store.losses()["spans_outbox_full"] == 8 * left.count(0)
    assert len(store.audit.find(AuditQuery(runs=[each.id for each in parts]))) == len(parts)


def test_a_large_batch_travels_in_pieces_and_arrives_whole(host, store, shared_server):
    large = part(6000, sealed_bytes=600_000)
    with Relay(shared_server) as relay, host(relay.url) as agent:
        agent.sink.write(Batch([large, part()]))
        assert agent.deliver(60)
    assert max(len(body) for _, _, body in relay.requests) <= CHUNK_BYTES
    assert len(store.spans(large.id)) == 6000 and store.sealed(large.id) == large.sealed


def test_a_refused_batch_is_set_aside_in_sight_and_holds_up_no_other(
    host, store, down, shared_server, cli, tmp_path, caplog
):
    before, bad, after = part(), part(2), part()
    bad.spans[0].id = "not an id"
    with host(down) as first:
        for each in (before, bad, after):
            first.sink.write(Batch([each]))
    with host() as second:
        assert not second.deliver(30)
    assert [len(store.spans(each.id)) for each in (before, bad, after)] == [1, 0, 1]
    assert "refused" in caplog.text

    environment = shared_server.remote("writer", tmp_path / "host")
    assert "out of range" in cli("outbox", "--send", env=environment, status=1).stdout
    assert cli("outbox", "--drop-refused", "--send", "--json", env=environment)["refused_batches"] == 0
    assert store.losses()["spans_refused"] == 2


def test_a_revoked_token_is_reported_at_once_and_a_new_one_sends_the_backlog(host, store, shared_server, cli):
    token = cli("token", "create", "gone", "--role", "writer", "--json", env=shared_server.environment)[
        "token"
    ]
    cli("token", "revoke", "gone", env=shared_server.environment)
    waiting = part()
    with host(token=token) as first:
        first.sink.write(Batch([waiting]))
        assert not first.deliver(math.inf)
        assert "revoked" in problems_of(read_status(first.outbox_folder))[0]
    with host() as second:
        assert second.deliver(30) and store.spans(waiting.id)


@pytest.mark.parametrize(
    "answer",
    [
        lambda _, body: (200, b"<html>Back soon \xe9</html>"),
        lambda _, body: (200, b""),
        lambda _, body: (200, b"{}"),
        lambda _, body: (200, b'{"stored": []}'),
        lambda _, body: (200, b'{"stored": ["%s"]}' % (b"0" * 32)),
        lambda _, body: (200, body),
        lambda _, body: (202, b"{}"),
        lambda _, body: (302, b""),
        lambda _, body: (400, b'{"message": "No such route"}'),
        lambda _, body: (403, b'{"message": "Forbidden"}'),
    ],
)
@pytest.mark.parametrize("path", ["/v1/batches", "/v1/audit"])
def test_only_the_servers_acknowledgement_empties_the_outbox(host, store, shared_server, answer, path):
    sent = part()
    with (
        Relay(shared_server, lambda asked, body: answer(asked, body) if asked == path else None) as proxy,
        host(proxy.url) as agent,
    ):
        agent.journal.append([entry(sent.id)])
        agent.sink.write(Batch([sent]))
        while sum(asked == path for asked, *_ in proxy.requests) < 1:
            time.sleep(0.005)
        assert not agent.deliver(0.05)
        status = read_status(agent.outbox_folder)
        assert (status.batches, status.audit_entries, status.refused_batches) == (1, path == "/v1/audit", 0)
        proxy.answer = lambda *_: None
        assert agent.deliver(30)
    assert store.spans(sent.id) and store.audit.find(AuditQuery(runs=[sent.id]))


def test_a_removed_outbox_starts_anew_and_builds_on_nothing_that_it_held(host, down, caplog, tmp_path):
    with host(down) as agent:
        agent.sink.write(Batch([lost := part(sealed_bytes=8)]))
        assert agent.sink.holds(lost.id, "ab")
        agent.outbox_folder.rename(tmp_path / "gone")  # at one stroke, as the sender makes new files
        assert not agent.sink.holds(lost.id, "ab")
        agent.sink.write(Batch([part(spans=3)]))
        assert read_status(agent.outbox_folder).spans == 3
    assert "was removed" in caplog.text
