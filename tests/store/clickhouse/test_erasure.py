"""What is dropped leaves the parts on disk, not only the results of queries."""

from datetime import timedelta

from msgspec import structs

from backtrail.audit.entries import Entry
from backtrail.privacy.keys import ReadingKeys
from backtrail.retention.forget import erase_mentions, find_mentions
from backtrail.retention.person import Person
from backtrail.retention.policy import prune
from backtrail.settings import Retention
from backtrail.store.interface import Batch, RunPart, Sealed
from backtrail.trace.records import Feedback
from backtrail.trace.times import now, to_us
from tests.store.clickhouse.probes import on_disk
from tests.store.samples import batch_of, run_id, run_spans

HANDLE = "0123456789abcdef" * 2


def with_values(number, text, blob, mentions=(), **facts):
    spans = run_spans(number, text=text, **facts)
    return RunPart(run_id(number), spans, [Sealed(run_id(number), "e", blob.encode())], list(mentions))


def test_forget_leaves_no_byte(store, tmp_path):
    user, at = f"<user:{HANDLE[:10]}>", to_us(now())
    report = Feedback(id="f", run=run_id(1), verdict="wrong", comment="wombat", at=now())
    entry = Entry(id="1" * 32, kind="call", run=run_id(1), at_us=at, entered_us=at, facts="{}")
    store.write(
        Batch([with_values(1, "quokka", "numbat", [HANDLE], user=user), with_values(2, "bilby", "dingo")])
    )
    store.write(Batch(feedback=[report]))
    store.audit.append([structs.replace(entry, line='"echidna"', sealed=b"platypus")])
    store.kv_put("evals", "1", b"wallaby")
    words = ["quokka", "numbat", "wombat", "echidna", "platypus", "wallaby", HANDLE[:10], "bilby", "dingo"]
    assert on_disk(store, words) == words
    person = Person("someone", [HANDLE], ["0" * 16], [HANDLE[:12]], is_for_erasing=True)
    found = find_mentions(store, person, ReadingKeys(tmp_path), lambda run: str, hiding=())
    found.audit = store.audit.read(store.audit.heads()[0].chain, 0, 1)
    store.kv_put("evals", "1", b"{}")
    erase_mentions(store, found, audit=True, by="test", known_to=(), lasting=lambda runs: [])
    assert on_disk(store, words) == ["bilby", "dingo"]


def test_pruning_takes_each_kind_off_the_disk_in_its_time_and_an_id_may_then_come_again(store):
    store.write(Batch([with_values(1, "quokka", "numbat", session="wombat")]))
    words = ["numbat", "quokka", "wombat"]
    for days, left in ((1, words), (5, words[1:]), (15, words[2:]), (400, [])):
        prune(store, Retention(), now() + timedelta(days=days))
        assert on_disk(store, words) == left
    store.write(batch_of(run_spans(1)))
    store.eraser.compact()
    assert (store.usage().runs, len(store.spans(run_id(1)))) == (1, 3)


def test_more_runs_than_one_statement_takes_are_swept(store, monkeypatch):
    monkeypatch.setattr("backtrail.store.clickhouse.database.slices.__defaults__", (2,))
    store.write(Batch([with_values(number, "quokka", "numbat") for number in range(5)]))
    assert prune(store, Retention(), now() + timedelta(days=15)).expired == 5
    assert (on_disk(store, ["quokka", "numbat"]), store.usage().runs) == ([], 5)


def test_compacting_with_nothing_dropped_rewrites_nothing(store):
    store.write(Batch([with_values(1, "quokka", "numbat")]))
    store.eraser.compact()
    sql = "SELECT count() FROM system.mutations WHERE database = :name"
    assert store.database.rows(sql, name=store.database.layout.database) == [(0,)]
