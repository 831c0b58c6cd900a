"""The command, and the three verdicts for three faults planted in the demo."""

from datetime import UTC, date, datetime, timedelta


def edit(file, old, new):
    source = file.read_text()
    assert old in source
    file.write_text(source.replace(old, new))


def record(script):
    script("import sys; sys.path.insert(0, '.'); from agents.reconcile import reconcile; reconcile()")


def test_a_new_model_and_prompt_are_scored_against_the_run(demo, cli):
    signals = cli("signals", "--json")
    lines = cli(
        "replay", "last-failed", "--model", "qwen3:8b", "--prompt", "v7", status=1
    ).stdout.splitlines()

    assert "3 classify  correct 13 of 13 (was 11)" in lines
    assert "result: different" in lines
    assert any(line.startswith("verdict: model or prompt") for line in lines)
    comparison = cli(*lines[-1].split()[2:], "--json", status=None)
    assert comparison["right"]["replay_of"] == comparison["left"]["id"]
    assert comparison["right"]["tags"] == {
        "result": "different",
        "verdict": "model or prompt: they changed together, and correct rose from 11 to 13.",
        "scored": "better",
        "scores": "correct 13 of 13 (was 11)",
        "model": "qwen3:8b",
        "prompt": "v7",
    }
    after = cli("signals", "--json")
    assert (after["runs"], after["cost"]) == (signals["runs"], signals["cost"])


def test_the_right_argument_proves_the_wrong_reconciliation(demo, cli):
    day = date.fromisoformat(cli("show", "last-failed", "--json")["run"]["started_at"][:10]) - timedelta(
        days=1
    )
    change = ["--from", "list_transactions", "--set", f"start={day}", "--live-reads"]
    found = cli("replay", "last-failed", *change, "--json", status=1)

    assert (found["causes"], found["changed_data"]) == (["argument"], [])
    assert found["steps"][0]["differences"][0].startswith(f"calls list_transactions(start={day}, end={day})")
    assert cli("show", found["run"], "--json")["spans"][0]["output"]["preview"].startswith(
        "The ledger agrees"
    )


def test_a_fault_of_the_model(demo, cli):
    found = cli("replay", "last-failed", "--model", "qwen3:8b", "--times", 3, "--json", status=1)
    assert found["causes"] == ["model"]
    assert found["verdict"].endswith("correct rose from 11 to 12 (3 of 3 tries differ).")
    assert len({attempt["run"] for attempt in found["tries"]}) == 3


def test_a_fault_of_the_code(demo, cli, script):
    code, right = demo / "agents" / "reconcile.py", '- statement["total"], 2)'
    edit(code, right, '+ statement["total"], 2)  # planted')
    record(script)
    edit(code, '+ statement["total"], 2)  # planted', right)

    found = cli("replay", "last", "--json", status=1)
    assert (found["result"], found["causes"]) == ("different", ["code"])
    assert "no longer the recorded one (message 2" in found["steps"][3]["differences"][0]
    # Trying a model on mended code must not credit the model alone.
    assert cli("replay", "last", "--model", "qwen3:8b", "--json", status=1)["causes"] == ["model", "code"]


def test_a_fault_of_the_data(demo, cli, script):
    world = demo / "agents" / "world.py"
    edit(world, "total=total,", "total=total - 500,")
    record(script)
    edit(world, "total=total - 500,", "total=total,")

    assert cli("replay", "last", "--json")["result"] == "same"
    found = cli("replay", "last", "--live-reads", "--json", status=1)
    assert found["causes"] == ["data"]
    assert [call.partition("(")[0] for call in found["changed_data"]] == ["read_bank_file"]


def test_a_divergence_shows_the_nearest_recorded_call(demo, cli):
    edit(demo / "agents" / "reconcile.py", "start=day - timedelta(days=1)", "start=print('noise') or day")
    done = cli("replay", "last-failed", status=1)

    called, recorded = (line for line in done.stdout.splitlines() if "list_transactions(start=" in line)
    assert called.split()[0] == "called" and recorded.split()[0] == "recorded"
    assert called.split()[1] != recorded.split()[1]
    assert done.stdout.startswith("1 fetch  diverged\n2 match  not reached\n")
    assert ("noise" in done.stdout, "noise" in done.stderr) == (False, True)


def test_an_expired_run_is_not_replayed_on_previews(script, cli):
    script("import backtrail; backtrail.run(lambda: 1)()")
    cli("prune", "--now", (datetime.now(UTC) + timedelta(days=5)).isoformat())
    assert "expired" in cli("replay", "last", "--app", "agent:main", status=1).stderr
