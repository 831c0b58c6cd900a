"""Runs statements that wait for every replica of a cluster, and gives up as soon as one is down."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from clickhouse_connect.driver import Client
from clickhouse_connect.driver.exceptions import DatabaseError

from backtrail.store.clickhouse.schema import Layout

_PROBE_EVERY_S = 1.0
_CONNECTION_ERRORS = (209, 210, 279, 519)  # timed out, broken, and two codes for "no attempt got through"


class ReplicaDown(DatabaseError):
    """Says which replica cannot take part in a change."""


def while_replicas_are_up(layout: Layout, probe: Client, work: Callable[[], None]) -> None:
    """Run `work` on a thread, and raise if a replica is down before it or goes down during it.

    ON CLUSTER cannot tell a dead host from one that is rewriting a large table, and waits as long for
    either. A statement that is given up on stays queued, and each replica applies it when it is back.
    """
    _check_replicas(layout, probe)
    result: Future[None] = Future()

    def run() -> None:
        try:
            work()
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)

    # An executor's thread would keep the process from exiting for as long as the statement waits.
    threading.Thread(target=run, name="backtrail-clickhouse", daemon=True).start()
    while not wait([result], _PROBE_EVERY_S).done:
        _check_replicas(layout, probe)
    result.result()


def _check_replicas(layout: Layout, probe: Client) -> None:
    cut_off = layout.on_each_replica(
        "SELECT hostName() AS host FROM system.replicas "
        f"WHERE database = '{layout.database}' AND (is_readonly OR is_session_expired)"
    )
    try:
        hosts = probe.query(f"SELECT DISTINCT host FROM {cut_off}").result_rows
    except DatabaseError as error:
        if error.code not in _CONNECTION_ERRORS:
            raise
        raise ReplicaDown(f"a replica is down. {error}") from None
    if hosts:
        raise ReplicaDown(f"the replica {hosts[0][0]} has lost its connection to Keeper")
