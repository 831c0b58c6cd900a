"""Real agents and commands with BACKTRAIL_URL set."""

import json
import os
import socket
import typing

import msgspec
import pytest

from backtrail.api import runs, tokens
from backtrail.api.catalogue import all_operations, parameters_of
from backtrail.api.remote import OTHER_TIMEOUTS
from backtrail.errors import BacktrailError, Denied, NotFound, StoreUnavailable
from backtrail.settings import load_settings
from backtrail.workspace import Workspace
from drills import fleet
from tests.remote.relay import Relay

PLANTED = ("jan.kowalski@example.com", "DE89370400440532013000", "44051401359")
AGENT = f"""
    import sys
    import backtrail

    @backtrail.tool(effect="irreversible")
    def send_mail(address, iban, order):
        return {{"to": address, "pesel": "{PLANTED[2]}"}}

    @backtrail.run("support", user="{PLANTED[0]}")
    def support(question):
        send_mail("{PLANTED[0]}", "{PLANTED[1]}", "ZAM-9999")
        return backtrail.run_id()

    if __name__ == "__main__":
        run = support("I am {PLANTED[0]}")
        backtrail.feedback(run, "wrong", "never reached {PLANTED[0]}")
        print(run)
"""


def test_nothing_raw_crosses_the_network_and_the_host_keeps_no_key(
    shared_server, script, tmp_path, stored_bytes
):
    environment = shared_server.remote("writer", tmp_path / "host")
    with Relay(shared_server) as relay:
        done = script(AGENT, env=environment | {"BACKTRAIL_URL": relay.url})
    assert done.stderr == ""
    assert b"ZAM-9999" in relay.traffic
    seen = relay.traffic + stored_bytes(tmp_path / "host") + stored_bytes(shared_server.folder)
    assert [value for value in PLANTED if value.encode() in seen] == []
    assert environment["BACKTRAIL_TOKEN"].partition(".")[2].encode() not in relay.traffic
    assert not list((tmp_path / "host").rglob("*.key"))

    found = shared_server.client("reader").post("/v1/questions/runs", json={"search": PLANTED[1]}).json()
    assert (done.stdout.strip(), True) in [(run["summary"]["id"], run["summary"]["wrong"]) for run in found]


def test_commands_read_from_the_server_and_the_key_holder_reveals_and_replays(
    shared_server, script, cli, tmp_path
):
    run = script(AGENT, env=shared_server.remote("writer", tmp_path / "host")).stdout.strip()
    reader, local = shared_server.remote("reader", tmp_path / "laptop"), shared_server.environment
    for command in (("runs", "--search", PLANTED[0]), ("show", run), ("feedback", "list")):
        assert cli(*command, "--json", env=reader) == cli(*command, "--json", env=local)
    assert "key" in cli("reveal", run, env=reader, status=2).stderr
    assert not (tmp_path / "laptop" / "keys").exists()

    holder = reader | {"BACKTRAIL_KEYS": str(shared_server.folder / "keys")}
    assert PLANTED[0] in json.dumps(cli("reveal", run, "--json", env=holder))
    replayed = cli("replay", run, "--app", "agent_script:support", "--json", env=holder)
    assert replayed["result"] == "same"
    assert cli("show", replayed["run"], "--json", env=local)["run"]["replay_of"] == run


def test_forked_workers_each_deliver_their_runs(shared_server, script, tmp_path):
    source = """
        import multiprocessing
        import backtrail

        @backtrail.run("forked")
        def work(number):
            return number

        work(0)
        assert backtrail.flush(30)
        workers = [multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in range(4)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
    """
    script(source, env=shared_server.remote("writer", tmp_path / "host"))
    assert len(shared_server.client("reader").get("/api/runs?agent=forked").json()) == 5


def test_half_a_token_still_records_and_both_sides_say_that_the_keys_differ(server, script, cli, tmp_path):
    environment = server.remote("writer", tmp_path / "host")
    environment["BACKTRAIL_TOKEN"] = environment["BACKTRAIL_TOKEN"].partition(".")[0]
    done = script(AGENT, env=environment)
    assert "complete writer token" in done.stderr
    assert "keys that are missing" in cli("show", done.stdout.strip()).stderr


def test_errors_come_back_as_themselves(shared_server):
    def asking(url=shared_server.url):
        return Workspace(load_settings({"url": url, "token": shared_server.token("reader")}))

    with pytest.raises(NotFound):
        runs.find_run(asking(), "no-such-run")
    with pytest.raises(Denied, match="admin"):
        tokens.tokens(asking())
    with pytest.raises(BacktrailError, match="time") as raised:
        runs.runs(asking(), since="some day")
    assert raised.type is BacktrailError
    with (
        Relay(answer=lambda *_: (404, b"<html>")) as other,
        pytest.raises(StoreUnavailable, match="BACKTRAIL_URL"),
    ):
        runs.runs(asking(other.url))


def test_doctor_answers_though_the_server_hangs(cli):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        host = os.environ | {"BACKTRAIL_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        assert "timed out" in cli("doctor", env=host, status=1).stdout


def test_every_question_can_cross_the_wire():
    assert OTHER_TIMEOUTS.keys() <= all_operations().keys()
    for question in all_operations().values():
        for kind in (parameters_of(question.function), typing.get_type_hints(question.function)["return"]):
            assert msgspec.json.schema(kind)  # which fails on a type that msgspec cannot decode


def test_agents_outlive_kills_of_the_server(tmp_path):
    assert "72 runs" in fleet.drill(tmp_path, agents=3, runs=24, kills=3)


def test_an_agent_that_writes_straight_to_clickhouse_forwards_its_journal(script, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("BACKTRAIL_STORE", f"chdb://{tmp_path / 'engine'}")
    run = script(AGENT).stdout.strip()
    assert [(call["run"], call["outcome"]) for call in cli("audit", "list", "--json")] == [(run, "ok")]


def test_an_agent_that_ends_before_the_embedded_store_is_open_loses_no_run(
    script, cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("BACKTRAIL_STORE", f"chdb://{tmp_path / 'engine'}")
    done = script("""
        from backtrail import run
        import chdb  # whose exit handler now comes before ours

        with run("support"):
            pass
    """)
    assert (done.stderr, len(cli("runs", "--json"))) == ("", 1)


def test_a_store_of_an_unknown_kind_is_explained(cli, monkeypatch):
    monkeypatch.setenv("BACKTRAIL_STORE", "postgres://user:secret@db")
    message = cli("runs", status=2).stderr
    assert "clickhouse://" in message and "secret" not in message
