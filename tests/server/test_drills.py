"""Short versions of the server's drills. Each holds its own assertions."""

from drills import overload, server_kills, soak


def test_kill_9_under_load_loses_nothing_acknowledged(data_dir):
    assert "3 kills" in server_kills.drill(data_dir, kills=3)


def test_overload_is_answered_with_503_and_recovered_from(data_dir):
    assert "recovered" in overload.drill(
        data_dir, connections=12, runs_a_request=5, seconds=0, padding=8 * 2**20
    )


def test_pages_and_ageing_work_under_full_load(data_dir):
    assert "MB" in soak.drill(data_dir, minutes=0.06)
