"""The client's HTTP path, against a loopback front to the real engine."""

import ipaddress
import socket
import ssl
import threading
import traceback
from datetime import timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from backtrail.audit.chain import AdminEvent, record_admin_event, verify
from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.store.clickhouse.address import parse_address
from backtrail.store.interface import Batch
from backtrail.store.query import RunQuery, RunScope
from backtrail.trace.times import now
from tests.store.clickhouse.front import PASSWORD, Front
from tests.store.samples import batch_of, run_id, run_spans


def failure(work):
    """All that a log could show of it."""
    with pytest.raises(StoreUnavailable) as raised:
        work()
    return "".join(traceback.format_exception(raised.value))


def test_runs_are_written_found_and_erased_and_a_search_text_never_travels(connect, front, http_url):
    store, agent = connect(http_url), "o'brien\\'; DROP TABLE runs; -- {x:String} :agent %s\n"
    store.write(batch_of(run_spans(1, agent, text="quokka"), run_spans(2)))
    assert [run.summary.id for run in store.runs(RunQuery(agent=agent, words="quokka"))] == [run_id(1)]
    assert store.runs(RunQuery(words="kowalska")) == []
    assert not any(b"kowalska" in request for request in front.received)
    store.eraser.drop_detail([run_id(1)], "forgotten")
    assert (store.spans(run_id(1)), store.usage().runs, store.usage().runs_with_detail) == ([], 2, 1)


def test_a_wrong_password_is_named_as_the_cause_and_never_shown(connect, front):
    wrong = "wr@ng/" + "horse"
    told = failure(connect(front.url(wrong)).check)
    assert "user and password" in told and "horse" not in told


def test_a_server_that_is_down_is_unavailable(connect):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unserved.getsockname()[1]}"
        told = failure(connect(f"clickhouse://me:{'horse'}@{host}").check)
    assert f"clickhouse://{host}/backtrail" in told and "horse" not in told


def test_a_server_that_does_not_answer_times_out_and_is_used_again_later(connect, front, http_url):
    connect().check()
    store, released = connect(f"{http_url}?timeout=1"), threading.Event()
    front.fault = lambda statement: released.wait(30)
    told = failure(lambda: store.spans(run_id(1)))
    released.set()
    assert "timed out" in told and PASSWORD not in told
    assert store.spans(run_id(1)) == []


def test_a_full_server_fails_writes_and_the_health_check_but_not_reads(connect, front, http_url):
    store = connect(http_url)
    store.write(batch_of(run_spans(1)))
    front.fault = lambda statement: "refuse" if statement.startswith(b"INSERT") else None
    assert "Free some disk space" in failure(lambda: store.write(batch_of(run_spans(2))))
    assert "Free some disk space" in failure(store.check)
    assert [cell.counters["runs"] for cell in store.rollups(RunScope(), "day")] == [1]


def test_inserts_that_the_client_repeats_after_a_lost_answer_count_once(connect, front, http_url):
    connect().check()
    store, seen = connect(http_url), set()

    def lose_each_first_answer(statement):
        if statement.startswith(b"INSERT") and statement not in seen:
            seen.add(statement)
            return "hang up"
        return None

    front.fault = lose_each_first_answer
    store.write(Batch(batch_of(run_spans(1)).runs, losses={"spans_queue_full": 2}))
    record_admin_event(store.audit, "reveal", AdminEvent("shown"))
    front.fault = lambda statement: None
    assert len(seen) > 5
    assert (store.usage().runs, len(store.spans(run_id(1))), store.losses()) == (
        1,
        3,
        {"spans_queue_full": 2},
    )
    assert (verify(store.audit).ok, verify(store.audit).entries) == (True, 1)


def test_tls_is_verified(connect, url, tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=front")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now() - timedelta(1), now() + timedelta(1))
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, file = serialization.Encoding.PEM, tmp_path / "front.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(certificate.public_bytes(pem) + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(file)
    connect().write(batch_of(run_spans(1)))
    with Front(tls) as front:
        address = f"{front.url()}/{url.rpartition('=')[2]}"
        assert "certificate verify failed" in failure(connect(address).check)
        assert len(connect(f"{address}?ca_cert={file}").spans(run_id(1))) == 3


@pytest.mark.parametrize(
    "bad",
    [
        "clickhouse://",
        "chdb://",
        "postgres://me:horse@127.0.0.1",
        "clickhouse://me:horse/battery@127.0.0.1",
        "clickhouse://me:1#horse@127.0.0.1",
        "clickhouse://me:horse@127.0.0.1:port",
        "clickhouse://me:horse@127.0.0.1/a`b",
        "clickhouse://me:horse@127.0.0.1?cluster=a'b",
        "clickhouse://me:horse@127.0.0.1?clustre=main",
        "clickhouse://me:horse@127.0.0.1?timeout=0",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(bad):
    with pytest.raises(BacktrailError, match="not valid") as raised:
        parse_address(bad)
    assert "horse" not in "".join(traceback.format_exception(raised.value))


def test_a_newer_format_is_refused(connect):
    connect().database.insert("format", ["version"], [(99,)])
    assert "has format 99" in failure(connect().check)


def test_an_old_server_is_refused_by_its_version_before_anything_is_made(connect, front, http_url):
    front.version = "26.1.4.35"
    told = failure(connect(http_url).check)
    assert "runs ClickHouse 26.1.4.35, and Backtrail needs 26.2 or later" in told and "HTTP port" not in told
    assert not any(b"CREATE" in request or b"deduplicate_insert" in request for request in front.received)
    front.version = "26.10.1.1"
    connect(http_url).check()


def test_reads_ask_for_sequential_consistency(connect, front, http_url):
    connect(http_url).spans(run_id(1))
    assert b"select_sequential_consistency=1" in front.received[-1]


@pytest.mark.parametrize("fate", ["swallow", "empty"])
def test_a_proxys_own_answer_acknowledges_no_insert_read_or_erasure(connect, front, http_url, fate):
    store = connect(http_url)
    store.write(batch_of(run_spans(1)))
    store.eraser.drop_detail([run_id(1)], "forgotten")
    for verb, work in ((b"INSERT", store.check), (b"ALTER", store.eraser.compact)):
        front.fault = lambda statement, verb=verb: statement.startswith(verb) and fate
        assert "did not come from ClickHouse" in failure(work)
    front.fault = lambda statement: fate
    assert "127.0.0.1" in failure(lambda: store.spans(run_id(1)))
