"""`bisect` on a decorated agent, whose code names its prompt and its model."""

import os
from pathlib import Path

import pytest

from backtrail.bisect.experiments import chance_of
from backtrail.bisect.grading import read_expectations
from backtrail.bisect.repository import Repository
from backtrail.errors import BacktrailError
from tests.bisect.conftest import outcomes
from tests.model_server import ModelServer

AGENT = """
    import json, os
    from pathlib import Path
    import backtrail

    @backtrail.tool(effect="read")
    def price(item: str) -> dict:
        return json.loads(Path("prices.json").read_text())[item]

    @backtrail.tool(effect="write")
    def log_quote(item: str) -> None:
        with open("quotes.json", "a") as file:
            print(item, file=file)

    @backtrail.model
    def ask(messages: list, model: str) -> str:
        prompt, total = (message["content"] for message in messages)
        if counter := os.environ.get("COUNTER"):  # every other answer is right
            with open(counter, "ab", buffering=0) as file:
                file.write(b".")
                total = "12" if file.tell() % 2 else "0"
        return f"It is {'a lot' if 'vague' in prompt or model == 'tiny' else total}."

    @backtrail.run
    def quote(item: str) -> str:
        total = price(item)["net"] + 2
        log_quote(item)
        prompt = backtrail.prompt("quote", "v1")
        return ask([{"role": "system", "content": prompt}, {"role": "user", "content": str(total)}], "large")

    if __name__ == "__main__":
        quote("tea")
"""
SUBJECTS = ["code", "prompt", "model", "data"]


@pytest.fixture
def shop(checkout):
    checkout.write("agent.py", AGENT)
    checkout.write("backtrail.toml", '[agents]\nquote = "agent:quote"')
    checkout.write("prompts/quote/v1.txt", "Give the price.")
    checkout.write("prices.json", '{"tea": {"net": 10}, "TEA": {"net": 1}}')
    checkout.commit()
    return checkout


def change_everything(shop, guilty):
    shop.edit("agent.py", '["net"] + 2', '["net"] - 2' if "code" in guilty else '["net"] + 1 + 1')
    shop.edit("agent.py", '"v1"', '"v2"')
    shop.write("prompts/quote/v2.txt", "Be vague." if "prompt" in guilty else "Give the price, please.")
    shop.edit("agent.py", '"large"', '"tiny"' if "model" in guilty else '"huge"')
    shop.edit("prices.json", '"net": 10', '"net": 99' if "data" in guilty else '"net": 10, "stock": 3')
    shop.commit()


@pytest.mark.parametrize("guilty", SUBJECTS)
def test_it_names_the_one_change_that_did_harm(shop, guilty):
    shop.record("agent.py")
    change_everything(shop, [guilty])
    shop.record("agent.py")

    found = shop.bisect("It is 12.")
    assert found.cause == guilty
    assert outcomes(found) == [(subject, subject == guilty) for subject in SUBJECTS]
    assert Path("quotes.json").read_text() == "tea\ntea\n"


def test_it_names_none_when_no_single_change_makes_the_run_right(shop, cli):
    shop.record("agent.py")
    change_everything(shop, ["code", "model"])
    shop.record("agent.py")

    found = cli("bisect", "last", "--check", "number: 12", "--times", 2, "--json", status=1)
    assert found["cause"] is None
    assert [(each["change"], each["passed"]) for each in found["experiments"]] == [
        (s, False) for s in SUBJECTS
    ]
    assert "already passes" in cli("bisect", "last", "--expect", "a lot", status=2).stderr


def test_chance_is_not_taken_for_a_cause(shop, monkeypatch, tmp_path_factory):
    shop.record("agent.py")
    shop.write("prompts/quote/v1.txt", "Be vague.")
    shop.commit()
    shop.record("agent.py")
    shop.write("prompts/quote/v1.txt", "Give the price, please.")
    shop.commit()
    assert outcomes(shop.bisect("It is 12.")) == [("code", False), ("prompt", True)]

    shop.record("agent.py")
    shop.edit("agent.py", '"large"', '"huge"')
    shop.commit()
    counter = tmp_path_factory.mktemp("model") / "calls"
    counter.write_text(".")
    monkeypatch.setenv("COUNTER", str(counter))
    shop.record("agent.py")
    found = shop.bisect("It is 12.", times=2)
    assert (found.cause, outcomes(found)) == (None, [("code", False), ("model", False)])
    assert "more often than asking the model again" in found.verdict


def test_a_prompt_and_a_model_that_the_environment_chose(shop):
    shop.edit("agent.py", '"v1"', 'os.getenv("PROMPT", "v1")')
    shop.edit("agent.py", '"large"', 'os.getenv("CHOSEN_MODEL", "large")')
    shop.write("prompts/quote/v2.txt", "Be vague.")
    shop.commit()
    shop.record("agent.py")
    shop.record("agent.py", PROMPT="v2", CHOSEN_MODEL="huge")
    assert outcomes(shop.bisect("It is 12.")) == [("prompt", True), ("model", False)]


def test_uncommitted_code_and_a_run_that_nobody_reported(shop, cli):
    shop.record("agent.py")
    shop.edit("agent.py", "price(item)[", "price(item.upper())[")
    shop.record("agent.py")
    shop.record("agent.py")

    lines = cli("bisect", "last", "--expect", "12").stdout.splitlines()
    version = shop.git("rev-parse", "--short=7", "HEAD")
    assert lines[0] == f"code    {version} (the run had uncommitted changes)  right (5 of 5 tries right)"


def test_a_read_with_no_recorded_reply_is_not_tried_unless_it_may_run(shop):
    shop.write("prices.json", '{"tea": {"net": 10}, "TEA": {"net": 1}, "mint": {"net": 1}}')
    shop.record("-c", "import agent; agent.quote('mint')")
    shop.edit("agent.py", "price(item)[", "price(item.upper())[")
    shop.commit()
    shop.record("agent.py")

    found = shop.bisect("12")
    assert (outcomes(found), found.verdict) == ([("code", None)], "none: no experiment could be made.")
    assert shop.bisect("12", live_reads=True).cause == "code"


def test_old_code_is_imported_from_the_commit_under_an_editable_install(shop, monkeypatch):
    Path("src").mkdir()
    Path("agent.py").rename("src/agent.py")
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(Path("src").resolve()), os.getenv("PYTHONPATH", "")])
    )
    shop.commit()
    shop.git("tag", "-a", "v1.0", "-m", "Release")
    shop.record("src/agent.py", BACKTRAIL_VERSION="1.0")
    shop.edit("src/agent.py", "+ 2", "- 2")
    shop.commit()
    shop.record("src/agent.py")
    assert shop.bisect("12").cause == "code"


def test_a_case_with_a_judge_that_stops_answering(shop, cli):
    shop.record("agent.py")
    shop.edit("prices.json", '"net": 10', '"net": 99')
    shop.record("agent.py")
    shop.write("case.yaml", "backtrail_case: 1\nagent: quote\nexpect: {result: [judge: The price is right]}")

    def judge(request):
        return "FAIL" if "It is 101." in str(request) else "PASS"

    with ModelServer(judge) as model:
        options = ["--case", "case.yaml", "--judge-model", "judge", "--judge-url", model.url, "--json"]
        assert cli("bisect", "last", *options)["cause"] == "data"
        model.script = [lambda request: judge(request).replace("PASS", "Who knows?")]
        [experiment] = cli("bisect", "last", *options, status=1)["experiments"]
    assert experiment["passed"] is None and "no clear verdict" in experiment["note"]


def test_a_version_that_is_no_ancestor_is_not_tried(shop):
    shop.git("switch", "-qc", "side")
    side = shop.commit()
    shop.git("tag", "aside")
    shop.record("agent.py")
    shop.git("switch", "-q", "-")
    shop.edit("agent.py", "+ 2", "- 2")
    shop.commit()
    shop.record("agent.py")

    found = shop.bisect("12")
    assert (found.cause, outcomes(found)) == (None, [("code", None)])
    assert "ancestors of HEAD" in found.experiments[0].note
    before = shop.files()
    for version in (side, "aside", "side", "HEAD~1", "--output=written", "../agent.py", ":/Change", ""):
        with pytest.raises(BacktrailError):
            Repository(Path.cwd()).commit(version)
    assert shop.files() == before


@pytest.mark.parametrize(
    ("checks", "message"),
    [([], "Say what right looks like"), (["contians: x"], "not a known field"), (["{}"], "Say what right")],
)
def test_checks_must_say_something(checks, message):
    with pytest.raises(BacktrailError, match=message):
        read_expectations([], checks, None)


def test_the_chance_of_a_result_is_that_of_fishers_test():
    assert chance_of(5, 5, 0, 5) == 1 / 252
    assert chance_of(3, 4, 1, 4) == 17 / 70
