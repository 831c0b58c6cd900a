"""Files that vanish under a running agent, and disks on which SQLite is not safe."""

import shutil
from types import SimpleNamespace

import psutil
import pytest

from backtrail.errors import StoreUnavailable
from backtrail.store.sqlite.database import SQLiteDatabase
from tests.serving import Server
from tests.waiting import until

AGENT = """
import shutil, sys
import backtrail

@backtrail.tool(effect="irreversible")
def send_mail(address):
    return "sent"

@backtrail.model
def chat(messages):
    return "Done."

def serve(history):
    with backtrail.run("support", session="s") as run:
        chat([{"role": "user", "content": text} for text in history])
        send_mail("anna@example.com")
    assert backtrail.flush(30)
    return run.id

serve(["quokka"])
for folder in sys.argv[1:]:
    shutil.rmtree(shutil.move(folder, "gone"))  # at one stroke, since the worker makes new files at once
print(serve(["quokka", "wombat"]))
"""


@pytest.mark.parametrize("removed", [["data"], ["keys"], ["data", "keys"]])
def test_an_agent_starts_anew_when_its_folders_are_removed(script, cli, tmp_path, monkeypatch, removed):
    monkeypatch.setenv("BACKTRAIL_KEYS", str(tmp_path / "keys"))
    done = script(AGENT, *removed)
    run = done.stdout.strip()
    assert "removed" in done.stderr
    assert cli("audit", "show", run, "--json")[0]["arguments"] == {"address": "anna@example.com"}
    assert run in [cause["run"] for cause in cli("why", "anna@example.com", "--json")]
    assert all(word in cli("reveal", run).stdout for word in ("quokka", "wombat"))


def test_a_server_that_seals_nothing_notices_that_its_keys_are_removed(tmp_path):
    with Server(tmp_path / "server") as server:
        until(lambda: list((server.folder / "keys").glob("1/vault-*.key")))
        server.client("reader").get("/api/runs", params={"search": "anna@example.com"}).raise_for_status()
        (server.folder / "keys").rename(tmp_path / "gone")
        until(lambda: "new writer tokens" in server.log)
        assert list((server.folder / "keys").glob("1/vault-*.key"))


def test_a_write_during_which_the_file_goes_is_not_acknowledged(tmp_path):
    database = SQLiteDatabase(tmp_path / "folder" / "a.db", ["CREATE TABLE t (n)"])
    with pytest.raises(StoreUnavailable, match="removed"), database.write() as connection:
        connection.execute("INSERT INTO t VALUES (1)")
        shutil.rmtree(tmp_path / "folder")
    with database.write() as connection:
        connection.execute("INSERT INTO t VALUES (2)")
        assert connection.pragma("fullfsync") == 1
    with database.read() as connection:
        assert connection.execute("SELECT n FROM t").get == 2


@pytest.mark.parametrize(("kind", "refused"), [("nfs4", True), ("fuse.sshfs", True), ("xfs", False)])
def test_a_network_file_system_is_refused(tmp_path, monkeypatch, kind, refused):
    table = [("/", "nfs"), (tmp_path, "autofs"), (tmp_path, kind), (f"{tmp_path}-other", "cifs")]
    mounts = [SimpleNamespace(mountpoint=str(path), fstype=name, opts="rw") for path, name in table]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    database = SQLiteDatabase(tmp_path / "a.db", ["CREATE TABLE t (n)"])
    if refused:
        with pytest.raises(StoreUnavailable, match="network file system"), database.write():
            pass
    else:
        with database.write():
            pass
    assert database.path.exists() != refused
