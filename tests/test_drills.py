"""Short versions of the drills that need no more than a store. The server's are in tests/server."""

import pytest

from drills import __main__ as runner
from drills import full_disk, kills, memory

both_workers = pytest.mark.parametrize("worker", ["process", "thread"])


@both_workers
def test_killed_agents_lose_nothing_that_was_flushed_or_sent(tmp_path, worker):
    assert " 0 mails" not in kills.agent_drill(tmp_path / "data", 6, worker)


def test_a_killed_prune_changes_no_figure(tmp_path):
    assert kills.prune_drill(tmp_path, 3, runs=300)


def test_a_killed_migration_is_resumed(tmp_path):
    assert kills.migration_drill(tmp_path, 2, runs=200)


def test_a_failed_drill_fails_the_whole_run(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["drills", "soak"])
    monkeypatch.setattr(runner.soak, "drill", lambda folder, minutes: 1 / 0)
    assert runner.main() == 1
    assert "| soak | FAILED | 0 | ZeroDivisionError" in capsys.readouterr().out


@both_workers
def test_a_disk_that_fills_and_is_freed(tmp_path, worker):
    assert full_disk.drill(tmp_path, worker=worker)


def test_large_input_of_each_shape_is_stored(tmp_path):
    assert memory.drill(tmp_path, size=0.01)
