"""`demo`, `runs`, `show` and `doctor`."""

import os
import pty
import subprocess
import sys
from importlib import metadata

import apsw
import pytest

import backtrail

HOSTILE = "\x1b]0;title\x07\x1b[31m[bold]'\"; DROP TABLE runs; \x9b2J"


def test_the_demo_shows_the_wrong_argument_and_touches_no_other_store(cli, data_dir, tmp_path):
    lines = cli("demo", "--no-serve").stdout.splitlines()
    assert any(line.startswith("Suspect 1 list_transactions: start is 2 days") for line in lines)
    assert any(line.startswith("├─ 2 match") and line.endswith("code only") for line in lines)
    assert max(map(len, lines)) <= 80
    assert not data_dir.exists()
    assert (tmp_path / "backtrail-demo/data/keys").is_dir()
    assert cli("demo", "--no-serve").stdout.startswith("Using backtrail-demo")


def test_the_demo_leaves_a_folder_that_is_not_its_own(cli, tmp_path):
    (tmp_path / "backtrail-demo").mkdir()
    (tmp_path / "backtrail-demo/notes.txt").write_text("mine")
    assert "--dir" in cli("demo", "--no-serve", status=2).stderr
    assert [file.name for file in (tmp_path / "backtrail-demo").iterdir()] == ["notes.txt"]


def test_runs_filters_and_names(demo, cli):
    everything = cli("runs", "--limit", 0, "--json")
    assert (len(everything), len(cli("runs", "--json"))) == (599, 50)
    assert cli("runs", "--failed", "--limit", 0, "--json") == [run for run in everything if run["failed"]]
    assert {run["stop"] for run in cli("runs", "--stop", "LOOP", "--json")} == {"loop"}
    assert len(cli("runs", "--agent", "reconcile", "--since", "3d", "--json")) in (2, 3)
    newest = everything[0]
    for name in (newest["name"], newest["id"][:10].upper(), "last-failed"):
        assert cli("show", name, "--json")["run"] == newest
    assert max(map(len, cli("runs").stdout.splitlines())) <= 80


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (["show", "last"], "No run is stored yet"),
        (["show", "nonsense"], "backtrail runs"),
        (["runs", "--since", "yesterdayish"], "48h"),
        (["runs", "--stop", "crashed"], "abandoned"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cure(cli, arguments, cure):
    done = cli(*arguments, status=2)
    assert (done.stdout, cure in done.stderr) == ("", True)


def test_search_takes_words_or_a_raw_personal_value(cli):
    for text in ("ZAM-1 for anna@example.com", "ZAM-2 for piotr@example.com"):
        backtrail.tool(lambda text: None, name="mail")("padding " * 100 + text if "anna" in text else text)
    assert backtrail.flush()
    piotr, anna = cli("runs", "--json")
    assert cli("runs", "--search", "Anna@Example.com", "--json") == [anna]
    assert cli("runs", "--search", "zam-2", "--json") == [piotr]


def test_version(cli):
    assert cli("--version").stdout.strip() == metadata.version("backtrail")


def test_one_span_whole(demo, cli):
    span = cli("show", "last-failed", "list_transactions", "--json")
    assert span["id"] in cli("show", "last-failed", "--ids").stdout
    assert f"#{span['output']['hash']}" in cli("show", "last-failed", span["id"][:8]).stdout
    assert "Several spans" in cli("show", "last-failed", "ask", status=2).stderr


def test_text_stays_text_in_a_terminal(cli):
    with backtrail.run(HOSTILE, tags={HOSTILE: HOSTILE}) as run:
        run.input = run.output = HOSTILE
        backtrail.reject(HOSTILE, {HOSTILE: HOSTILE}, HOSTILE, HOSTILE)
    assert backtrail.flush()
    [span] = [span["id"] for span in cli("show", "last", "--json")["spans"] if span["kind"] == "tool"]
    for arguments in (["runs"], ["show", "last"], ["show", "last", span]):
        assert not {"\x1b", "\x07", "\x9b"} & set(cli(*arguments).stdout)
    assert len(cli("runs", "--search", HOSTILE, "--agent", HOSTILE, "--json")) == 1

    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    subprocess.run([sys.executable, "-m", "backtrail", "show", "last"], stdout=terminal, env=environment)
    shown = os.read(screen, 100_000).decode()
    assert ("\x1b[1m" in shown, "[bold]" in shown, "\x1b]0" in shown) == (True, True, False)


def test_doctor_names_a_missing_key_and_recording_goes_on(demo, cli, monkeypatch, tmp_path):
    assert cli("doctor", "--json")["runs"] == 599
    monkeypatch.setenv("BACKTRAIL_KEYS", str(tmp_path / "other keys"))
    assert len(cli("doctor", "--json", status=1)["missing_keys"]) == 3
    assert "vault-" in cli("runs").stderr


def test_a_store_of_a_later_format_is_refused_untouched(demo, cli):
    apsw.Connection("data/traces.db").pragma("user_version", 99)
    assert "Upgrade Backtrail" in cli("runs", status=2).stderr
    assert apsw.Connection("data/traces.db").pragma("user_version") == 99
