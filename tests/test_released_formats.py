"""What a release stored opens, whole, in today's code.

Each release is taken from git. It writes a store and reads it back; today's code must then read the same.
Both sides use only commands and names from the manual, so these tests do not follow internal changes.
"""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile

import pytest

import backtrail
from tests.conftest import ROOT, missing
from tests.serving import Server

RELEASES = {"format 1": "eb20df8"}
SIGNALS = (
    "runs",
    "failed",
    "wrong",
    "steps",
    "turns",
    "stops",
    "cost",
    "tokens",
    "rejections",
    "root_causes",
)

RECORD = """
import sys, backtrail

@backtrail.tool(effect="irreversible")
def send_mail(address, body):
    return {"message_id": f"msg-{sys.argv[1]}"}

with backtrail.run("mailer", user="u-17", session="s-1", tags={"plan": "gold"}) as run:
    run.input = "Write to Anna Kowalska about ZAM-4711. 注文を取り消したい"
    send_mail("anna@example.com", "Your order has shipped.")
    backtrail.score("tone", 4, of=5)
    run.output = "Sent."
backtrail.feedback(run.id, "wrong", "It went to anna@example.com twice.")
print(run.id)
"""

# One process runs all the commands, since the embedded ClickHouse is slow to start.
RUN_COMMANDS = """
import io, json, sys
from backtrail.cli.main import main

answers, output = [], sys.stdout
for command in json.load(sys.stdin):
    sys.argv[1:], sys.stdout = [*command, "--json"], io.TextIOWrapper(io.BytesIO(), write_through=True)
    try:
        main()
    except SystemExit as ended:
        assert not ended.code, (command, sys.stdout.buffer.getvalue())
    answers.append(json.loads(sys.stdout.buffer.getvalue()))
json.dump(answers, output)
"""


class Version:
    """Runs Python, and commands, on one version's source."""

    def __init__(self, source):
        self.source = source

    def python(self, folder, *arguments, given=None, **settings):
        variables = {name: text for name, text in os.environ.items() if not name.startswith("BACKTRAIL_")}
        variables |= {f"BACKTRAIL_{name.upper()}": str(text) for name, text in settings.items()}
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=variables | {"PYTHONPATH": str(self.source)},
            input=given,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def commands(self, folder, *commands, **settings):
        given = json.dumps([command.split() for command in commands])
        return json.loads(self.python(folder, "-c", RUN_COMMANDS, given=given, **settings))

    def record(self, folder, number, **settings):
        return self.python(folder, "-c", RECORD, str(number), **settings).strip()


TODAY = Version(ROOT / "src")


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    commit, folder = RELEASES[request.param], tmp_path_factory.mktemp("release")
    archive = shutil.which("git") and subprocess.run(
        ["git", "archive", "--format=zip", commit, "src"], cwd=ROOT, capture_output=True
    )
    if not archive or archive.returncode:
        missing(f"commit {commit} in the git history")
    with zipfile.ZipFile(io.BytesIO(archive.stdout)) as files:
        files.extractall(folder)
    return Version(folder / "src")


@pytest.fixture(scope="module")
def released_demo(release, tmp_path_factory):
    """The release's demo, with runs from before and after a rotation of every key."""
    folder = tmp_path_factory.mktemp("released") / "demo"
    release.python(folder.parent, "-m", "backtrail", "demo", "--no-serve", "--dir", str(folder))
    first = release.record(folder, 1)
    release.commands(folder, "keys rotate vault", "keys rotate audit", "keys rotate hash", f"pin {first}")
    second = release.record(folder, 2)
    release.commands(folder, f"feedback triage {first} --cause model --action prompt")
    return folder, [first, second]


@pytest.fixture
def project(released_demo, tmp_path):
    return shutil.copytree(released_demo[0], tmp_path / "project")


def differences(before, after, path=""):
    """List what `after` lacks or changes. It may have more fields."""
    if isinstance(before, dict) and isinstance(after, dict):
        pairs = [(f"{path}.{key}", value, after.get(key, "absent")) for key, value in before.items()]
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        pairs = [(f"{path}[{at}]", *pair) for at, pair in enumerate(zip(before, after, strict=True))]
    else:
        same = before == (pytest.approx(after) if isinstance(after, float) else after)
        return [] if same else [f"{path}: {before!r:.200} became {after!r:.200}"]
    return [found for where, old, new in pairs for found in differences(old, new, where)]


def assert_reads_the_same(release, project, mailers, **settings):
    [summaries] = release.commands(project, "runs --since 36h --limit 0", **settings)
    one_of_each = {(run["agent"], run["stop"], run["failed"]): run["id"] for run in summaries}
    runs = {*mailers, *one_of_each.values()}
    commands = [
        # Revealing adds to the audit log, so these list calls alone.
        *(f"audit show {run}" for run in mailers),
        "audit list --tool send_mail --limit 0",
        *(f"{command} {run}" for run in runs for command in ("show", "reveal")),
        *(f"runs --limit 0 --search {text}" for text in ("anna@example.com", "ZAM-4711")),
        "runs --limit 0",
        "feedback list --limit 0",
        "why anna@example.com",
        "why msg-1",
        "keys list",
        "token list",
        "signals",
    ]
    *answers, verified = release.commands(project, *commands, "audit verify", **settings)
    *today, _ = TODAY.commands(project, *commands, f"audit verify --head {verified['head']}", **settings)

    before, after = dict(zip(commands, answers, strict=True)), dict(zip(commands, today, strict=True))
    for run in runs:
        del before[f"show {run}"]["suspects"]  # judged on reading, by rules that may improve
    before["signals"] = {name: before["signals"][name] for name in SIGNALS}
    assert len(before["runs --limit 0"]) > 100 and len(before["why anna@example.com"]) >= 2
    assert differences(before, after) == []

    terms = ("score.tone:4", "user:u-17", "tag.plan:gold", "取り消")
    for found in TODAY.commands(project, *(f"runs --where {term}" for term in terms), **settings):
        assert {run["id"]: run["tools"] for run in found} == {run: ["send_mail"] for run in mailers}


def test_sqlite_with_its_vault_audit_log_and_keys(release, released_demo, project):
    assert_reads_the_same(release, project, released_demo[1])

    added = TODAY.record(project, 3)
    [causes, _] = TODAY.commands(project, "why msg-3", "audit verify")
    assert [cause["run"] for cause in causes] == [added]


def test_a_masked_whole_value_learns_from_the_other_runs_of_its_session(release, tmp_path):
    record = """
import backtrail
with backtrail.run("chat", session="s-1"):
    backtrail.tool(lambda: {"last_name": "Quillfeather"}, name="look_up")()
with backtrail.run("chat", session="s-1") as run:
    run.input = "word " * 200 + "quillfeather is here"
"""
    read = """
import backtrail
with backtrail.connect() as traces:
    line = traces.conversation("last")[-1]
    print(traces.whole_value(line.run, line.span, line.part).value)
"""
    release.python(tmp_path, "-c", record, dir=tmp_path / "data")
    whole = TODAY.python(tmp_path, "-c", read, dir=tmp_path / "data")
    assert whole.endswith("> is here\n") and "quillfeather" not in whole


def test_clickhouse(release, released_demo, project):
    store = f"chdb://{project}/clickhouse"
    release.commands(project, "migrate", store=store)
    written_there = release.record(project, 3, store=store)

    assert_reads_the_same(release, project, [*released_demo[1], written_there], store=store)

    added = TODAY.record(project, 4, store=store)
    [causes, _] = TODAY.commands(project, "why msg-4", "audit verify", store=store)
    assert [cause["run"] for cause in causes] == [added]


def test_an_outbox_is_delivered_with_the_token_that_the_release_made(release, project, tmp_path):
    [made] = release.commands(project, "token create elsewhere --role writer")
    host = {"dir": tmp_path / "host", "token": made["token"]}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = release.record(tmp_path, 3, url=f"http://127.0.0.1:{closed.getsockname()[1]}", **host)

    with Server(project / "data") as server:
        TODAY.commands(tmp_path, "outbox --send", url=server.url, **host)

    shown, revealed, causes, _ = TODAY.commands(
        project, f"show {run}", f"reveal {run}", "why msg-3", "audit verify"
    )
    assert (shown["run"]["irreversible"], shown["run"]["failed"]) == (1, True)
    assert revealed[1]["input"] == {"address": "anna@example.com", "body": "Your order has shipped."}
    assert [cause["run"] for cause in causes] == [run]


def test_runs_from_before_a_rotation_of_the_hash_key_replay_as_same(project):
    [runs] = TODAY.commands(project, "runs --agent support --limit 3")

    replays = TODAY.commands(project, *(f"replay {run['id']}" for run in runs))

    assert [each["result"] for each in replays] == ["same"] * 3


def test_eval_cases_pass(release, project):
    release.commands(project, "eval add --agent support --good --limit 3 --to kept")

    [result] = TODAY.commands(project, "eval run kept")

    assert result["passed"] == 3


def test_the_shorter_previews_of_a_release_are_marked_as_cut(release, tmp_path):
    question, answer = "Tell me. " * 80 + "I am Zofia Brzęczek.", "Here it is. " * 80 + "Approved."
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "One moment. I will look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "found"},
        {"role": "user", "content": "Wait!"},
        {"role": "assistant", "content": answer},
    ]
    (tmp_path / "chat.json").write_text(json.dumps({"messages": messages}))
    release.commands(tmp_path, "import chat.json", dir=tmp_path / "data")
    [lines] = TODAY.commands(tmp_path, "conversation last", dir=tmp_path / "data")
    assert [(line["text"], line["cut"]) for line in lines] == [
        (question[:500] + "…", True),
        ("One moment. …", True),
        ("found", False),
        ("Wait!", False),
        (answer[:500] + "…", True),
    ]
    with backtrail.connect(dir=tmp_path / "data") as connection:
        asked, answered = (
            connection.whole_value("last", line["span"], line["part"]).value for line in lines[::4]
        )
    assert answered == answer and "Tell me. I am <name:" in str(asked)
