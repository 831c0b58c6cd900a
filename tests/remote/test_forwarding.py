"""Audit entries on their way to a shared store."""

from contextlib import closing

from backtrail.remote.forwarding import Forwarding
from backtrail.store.sqlite.audit import Journal
from tests.store.test_audit_log import entry


def test_entries_stay_in_the_journal_until_the_store_returns_them(workspace, tmp_path, monkeypatch):
    with closing(Journal(tmp_path / "outbox")) as journal:
        journal.append([entry(1), entry(2)])
        forwarding = Forwarding(journal, lambda: workspace.store, lambda: workspace.store)
        with monkeypatch.context() as behind_a_proxy:
            behind_a_proxy.setattr(workspace.store.audit, "receive", lambda entries: None)
            assert (forwarding.deliver(), journal.pending()) == (False, 2)
        assert (forwarding.deliver(), journal.pending()) == (True, 0)
