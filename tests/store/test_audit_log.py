"""What every store's audit log does, and the checks built on it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import structs

from backtrail.audit.chain import AdminEvent, expire, record_admin_event, verify
from backtrail.audit.entries import AuditQuery, Entry, Head, chained, walk
from backtrail.errors import BacktrailError

CHAIN = "0123456789ab"


def entered_before(cutoff):
    return lambda chained: chained.entry.entered_us < cutoff


def entry(n, **fields):
    usual = {"kind": "call", "run": f"{n % 2:032x}", "at_us": n, "entered_us": n, "facts": '{"ż":1}'}
    content = {"line": f'"line {n}"', "sealed": bytes([0, 255, n]), "terms": [f"{n:016x}", "ff" * 8]}
    return Entry(**{"id": f"{n:032x}"} | usual | content | fields)


def numbers(links):
    return [int(link.entry.id, 16) for link in links]


@pytest.fixture
def log(store):
    return store.audit


@pytest.fixture
def links():
    return chained(Head(CHAIN), map(entry, range(1, 6)))


def test_an_empty_log_is_intact(log):
    verdict = verify(log)
    assert (verdict.ok, verdict.entries, log.heads(), log.find(AuditQuery())) == (True, 0, [], [])
    assert verify(log, verdict.head).ok


def test_entries_come_back_whole_chained_and_once(log):
    log.append([entry(1), entry(2), entry(2)])
    log.append([entry(2), entry(3)])
    (head,) = log.heads()
    assert list(walk(log, head.chain)) == chained(Head(head.chain), map(entry, (1, 2, 3)))
    assert numbers(log.read(head.chain, 1, 1)) == [2]


def test_threads_share_one_unbroken_chain(log):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: log.append([entry(n)]), range(12)))
    verdict = verify(log)
    assert (verdict.ok, verdict.entries, verdict.chains) == (True, 12, 1)


def test_finding(log):
    log.append([entry(1), entry(2), entry(3, kind="intent"), entry(4)])

    def found(**conditions):
        return numbers(log.find(AuditQuery(**conditions)))

    assert found() == found(terms=["ff" * 8, f"{2:016x}"]) == [4, 3, 2, 1]
    assert found(limit=2) == [4, 3]
    assert (found(run_prefix="0" * 8), found(run_prefix="0" * 7 + "1")) == ([4, 3, 2, 1], [])
    assert found(runs=[f"{1:032x}", "'; --"]) == [3, 1]
    assert found(runs=[f"{1:032x}"], kinds=["call"]) == [1]
    assert found(terms=[f"{2:016x}"]) == found(since_us=2, until_us=3) == [2]


def test_links_from_elsewhere_are_kept_once_and_the_head_covers_all_chains(log, links):
    log.append([entry(9)])
    log.receive(links[:3])
    log.receive(links)
    verdict = verify(log)
    assert (verdict.ok, verdict.entries, verdict.chains) == (True, 6, 2)
    assert all(head.chain in verdict.head for head in log.heads())


@pytest.mark.parametrize(
    "change",
    [{"line": '"other"'}, {"sealed": b"x"}, {"terms": []}, {"facts": "{}"}, {"at_us": 0}, {"run": "f" * 32}],
)
def test_an_edit_is_found(log, links, change):
    links[2].entry = structs.replace(links[2].entry, **change)
    log.receive(links)
    assert verify(log).problems == [f"chain {CHAIN}: entry 3 was edited"]


@pytest.mark.parametrize("place", [0, 2])
def test_a_removal_is_found(log, links, place):
    del links[place]
    log.receive(links)
    assert verify(log).problems == [f"chain {CHAIN}: entry {place + 1} was removed"]


def test_an_earlier_head_finds_a_cut_tail_a_rewritten_chain_and_a_missing_one(log, links):
    def head(link):
        return f"{link.chain}-{link.seq}-{link.hash[:32]}"

    assert not verify(log, head(links[0])).ok
    log.receive(links[:3])
    assert verify(log).ok and verify(log, head(links[1])).ok
    assert "the tail was cut" in verify(log, head(links[4])).problems[0]
    log.receive(chained(links[2].head, [entry(7), entry(8)]))
    assert "rewritten" in verify(log, head(links[4])).problems[0]
    with pytest.raises(BacktrailError, match="not a valid head"):
        verify(log, head(links[4])[:-1])


def test_a_rival_link_overwrites_nothing_and_is_reported(log, links):
    log.receive(links)
    log.receive(chained(links[3].head, [entry(7)]))
    assert sorted(numbers(log.find(AuditQuery()))) == [1, 2, 3, 4, 5, 7]
    assert any("exists twice" in problem for problem in verify(log).problems)


def test_erased_content_passes_only_where_an_entry_accounts_for_it(log, links):
    log.receive(links)
    log.erase([links[1].hash])
    assert verify(log).problems == [f"chain {CHAIN}: the content of entry 2 was removed"]
    record_admin_event(log, "forget", AdminEvent("erased", erased=[links[1].hash]))
    log.receive(links)
    assert verify(log).ok
    assert not log.read(CHAIN, 1, 1)[0].entry.has_content
    assert numbers(log.find(AuditQuery(terms=["ff" * 8]))) == [5, 4, 3, 1]


def test_expiry_keeps_old_heads_good_and_chains_going(log, links):
    log.receive(links)
    log.append([entry(2, id="a" * 32)])
    head = verify(log).head
    assert [expire(log, entered_before(cutoff)) for cutoff in (1, 3, 3, 6)] == [0, 3, 0, 3]
    assert log.find(AuditQuery(kinds=["call"])) == []
    assert verify(log, head).ok
    log.receive(chained(links[-1].head, [entry(7)]))
    log.append([entry(8)])
    assert verify(log, head).ok
    assert expire(log, entered_before(2**55)) == 4  # the earlier notes of expiry too
    assert verify(log, head).ok
