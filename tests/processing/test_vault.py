import json
import os
import shutil
import subprocess
import sys
from datetime import timedelta

import pytest
import time_machine

import backtrail
from backtrail.api import retention
from backtrail.api.audit import audit_list, audit_show, open_arguments
from backtrail.api.vault import reveal, whole_values
from backtrail.errors import Expired, NotFound
from backtrail.settings import load_settings
from backtrail.trace.times import now
from tests.agents import look_up, send_mail, serve

ANNA = "anna@example.com"


@backtrail.model
def ask(messages):
    return "Noted."


def turn(history):
    history.append({"role": "user", "content": os.urandom(200).hex()})
    history.append({"role": "assistant", "content": ask(history)})


def test_reveal_gives_whole_values_and_is_itself_audited(workspace, cli):
    query = "x " * 600 + ANNA
    run = serve(query)
    assert backtrail.flush(30)
    (call,) = cli("reveal", run, "look_up", "--json")
    assert (call["input"], call["output"]) == ({"query": query}, {"found": query})
    assert ANNA in cli("reveal", run, call["span"][:6]).stdout
    rows = [(row.tool, row.run, row.span) for row in audit_list(workspace)]
    assert rows == [("backtrail reveal", run, call["span"])] * 2
    with pytest.raises(NotFound):
        reveal(workspace, run, "no such span")


def test_a_replays_read_is_audited_apart_and_ends_with_the_vault(workspace, prune):
    run = serve(ANNA)
    assert backtrail.flush(30)
    assert any(ANNA.encode() in value for value in whole_values(workspace, run, "replay").values())
    assert audit_list(workspace) == []
    assert [row.tool for row in audit_list(workspace, everything=True)] == ["backtrail read"]
    prune(days=5)
    with pytest.raises(Expired, match="48 hours"):
        whole_values(workspace, run, "replay")


def test_a_store_without_its_keys_reveals_nothing_and_names_them(cli, data_dir, tmp_path):
    run = serve(mail_to=ANNA)
    assert backtrail.flush(30)
    key = cli("audit", "list", "--json")[0]["key"]
    names = sorted(f"{key['kind']}-{key['id']}" for key in cli("keys", "--json")["keys"])
    shutil.move(data_dir / "keys", tmp_path / "elsewhere")
    assert names[-1] in cli("reveal", run, status=2).stderr
    shown = cli("audit", "show", run)
    assert names[0] in shown.stderr and ANNA not in shown.stdout
    assert cli("keys", "--json")["missing"] == names
    assert cli("audit", "verify", "--json")["ok"]
    assert cli("why", key, "--json")[0]["run"] == run


def test_after_keys_move_only_the_other_folder_reveals(cli, tmp_path):
    cli("keys", "move", tmp_path / "safe")
    run = serve(ANNA)
    assert backtrail.flush(30)
    assert ANNA not in cli("reveal", run, status=2).stdout
    assert ANNA in cli("reveal", run, env=os.environ | {"BACKTRAIL_KEYS": str(tmp_path / "safe")}).stdout


def test_credentials_are_in_no_store_even_sealed(workspace, stored_bytes):
    secrets = [
        "Zm9vOmJhcmJhemJhenF1eA",
        "sk-proj-" + "a1B2c3D4" * 5,
        "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0NTY3ODkwIn0.dBjftJeZ4CVPmB92K27uhbUJU1p1r_wW1gFWFOEjXk",
        "s3cr3tPassw0rd",
        "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7",
    ]
    header, api_key, jwt, password, pem = secrets
    text = (
        f"Use {api_key} or {jwt} on postgres://app:{password}@db/shop for {ANNA}\n"
        f"-----BEGIN PRIVATE KEY-----\n{pem}\n-----END PRIVATE KEY-----"
    )
    with backtrail.run("ops") as run:
        look_up({"headers": {"Authorization": f"Basic {header}"}, "text": text})
        ask([{"role": "user", "content": text}])
        send_mail({"Authorization": f"Basic {header}"}, text)
    assert backtrail.flush(30)
    vault = b"".join(whole_values(workspace, run.id, "eval").values()).decode()
    audit = json.dumps([open_arguments(workspace, call) for call in audit_show(workspace, run.id)])
    assert ANNA in vault and ANNA in audit
    everything = vault + audit + stored_bytes().decode("latin-1")
    assert [secret for secret in secrets if secret in everything] == []


def test_a_long_chat_grows_with_its_new_text(workspace):
    sizes = {}
    for turns in (100, 300):
        history = []
        with backtrail.run("chat") as run:
            for _ in range(turns):
                turn(history)
        assert backtrail.flush(60)
        sizes[turns] = sum(len(entry.blob) for entry in workspace.store.sealed(run.id))
    assert sizes[300] < 3.3 * sizes[100] and sizes[300] < 2 * len(json.dumps(history))
    assert reveal(workspace, run.id)[-1].input == history[:-1]


def test_a_shared_history_lives_as_long_as_its_newest_or_pinned_user(workspace, prune, stored_bytes):
    workspace.settings = load_settings({"retention": {"vault_hours": 48, "sample_after_hours": 48}})
    history, runs = [], []
    for hours_ago in (30, 20, 0):
        with time_machine.travel(now() - timedelta(hours=hours_ago)):
            with backtrail.run("chat", session="s") as run:
                turn(history)
            assert backtrail.flush(30)
        runs.append(run.id)
    first, second, third = runs
    (start,) = [entry for entry in workspace.store.sealed(third) if entry.run == first]

    def sees_the_start(run):
        return history[0]["content"] in str(reveal(workspace, run))

    prune(hours=20)
    assert sees_the_start(second) and sees_the_start(third)
    with pytest.raises(Expired):
        sees_the_start(first)
    retention.pin(workspace, third)
    prune(days=500)
    assert sees_the_start(third)
    retention.pin(workspace, third, False)
    prune(days=5)
    assert start.blob[-24:] not in stored_bytes()


def test_a_backup_taken_under_load_is_whole_and_has_no_keys(cli, data_dir, tmp_path):
    source = """if True:
        import itertools, time, backtrail
        send = backtrail.tool(lambda address: "sent", name="send", effect="write")
        for n in itertools.count():
            with backtrail.run("busy"):
                send("anna@example.com")
            if n == 20:
                print(backtrail.flush(30), flush=True)
            time.sleep(0.005)
    """
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline() == b"True\n"
            cli("backup", tmp_path / "copy")
        finally:
            writer.kill()
    assert sorted(path.name for path in (tmp_path / "copy").iterdir()) == ["audit.db", "traces.db"]
    assert "not empty" in cli("backup", tmp_path / "copy", status=2).stderr

    env = os.environ | {"BACKTRAIL_DIR": str(tmp_path / "copy"), "BACKTRAIL_KEYS": str(data_dir / "keys")}
    runs = [run["id"] for run in cli("runs", "--limit", 0, "--json", env=env) if run["tool_calls"]]
    audited = {call["run"] for call in cli("audit", "list", "--limit", 0, "--json", env=env)}
    assert len(runs) > 20 and set(runs) <= audited
    assert cli("audit", "verify", "--json", env=env)["ok"]
    assert ANNA in cli("reveal", runs[-1], env=env).stdout
