"""`eval update` records read tools' replies again."""

from pathlib import Path

import pytest

AGENT = """
import backtrail, pathlib

@backtrail.tool(effect="read")
def search(topic, limit):
    return pathlib.Path("policy.txt").read_text()

@backtrail.tool(effect="write")
def mail():
    with open("mails", "a") as file:
        file.write("x")

@backtrail.model
def answer(text, model="small"):
    return text.split(".")[0]

@backtrail.run
def main(customer_name):
    found = search("returns", 1)
    mail()
    return answer(f"{found} Asked by {customer_name}")
"""
APP = ("--app", "agent:main")


@pytest.fixture
def case(cli, script):
    Path("agent.py").write_text(AGENT)
    Path("policy.txt").write_text("Returns take 30 days.")
    script("import agent; agent.main('Jan Kowalski')")
    file = Path(cli("eval", "add", "last", "--expect", "days", "--json")["cases"][0]["file"])
    file.write_text(file.read_text().replace("\nmodel:", "\n# checked by hand\nmodel:"))
    return file


def test_new_arguments_and_a_stale_document_are_recorded_again(case, cli):
    Path("agent.py").write_text(AGENT.replace('"returns", 1', '"returns", 10'))
    Path("policy.txt").write_text("Returns take 14 days. Write to anna.nowak@firma.pl.")
    assert "eval update" in cli("eval", "run", *APP, status=1).stdout
    before = case.read_text()

    shown = cli("eval", "update", *APP, "--dry-run").stdout
    assert "reply of search\n  - Returns take 30 days.\n  + Returns take 14 days." in shown
    assert case.read_text() == before

    [update] = cli("eval", "update", *APP, "--json")["cases"]
    assert update["passed"] and cli("eval", "run", *APP, "--json")["passed"] == 1
    assert "firma.pl" not in case.read_text() + shown and "# checked by hand" in case.read_text()
    assert cli("eval", "update", *APP, "--json")["cases"][0]["diff"] == ""

    cli("eval", "update", *APP, "--live-model")
    assert "30 days" not in case.read_text()
    assert cli("eval", "run", *APP, "--strict", "--json")["passed"] == 1
    Path("agent.py").write_text(AGENT.replace('"returns", 1', '"returns", 10').replace("Asked", "Sent"))
    assert "not the recorded one" in cli("eval", "run", *APP, "--strict", status=1).stdout
    assert Path("mails").read_text() == "x"


def test_the_diff_shows_only_the_words_that_changed(case, cli):
    filler = "Keep the receipt and the box. " * 200
    Path("policy.txt").write_text(f"Returns are free. {filler} They take 30 days. {filler}")
    cli("eval", "update", *APP, "--live-model")
    Path("policy.txt").write_text(f"Returns are free. {filler} They take a fortnight or so. {filler}")
    [update] = cli("eval", "update", *APP, "--live-model", "--json")["cases"]
    assert update["diff"].splitlines() == [
        "reply of search",
        "- …receipt and the box. They take 30 days. Keep the receipt and the box.…",
        "+ …receipt and the box. They take a fortnight or so. Keep the receipt and the box.…",
    ]


def test_a_write_with_new_arguments_is_named_as_what_stopped_the_update(case, cli):
    Path("agent.py").write_text(
        AGENT.replace("def mail()", "def mail(to)").replace(" mail()", " mail('desk')")
    )
    [warning] = cli("eval", "update", *APP, "--json")["cases"][0]["warnings"]
    assert "mail has no recorded reply" in warning and "desk" in warning and "eval update" not in warning


def test_a_tool_that_was_not_read_again_is_named(case, cli):
    Path("agent.py").write_text(AGENT.replace('(effect="read")', ""))
    [warning] = cli("eval", "update", *APP, "--json")["cases"][0]["warnings"]
    assert "effect is unknown: search" in warning
    assert cli("replay", "last", *APP, "--live-reads", "--json")["notes"] == [warning]
    changed = cli("replay", "last", *APP, "--live-reads", "--from", "search", "--set", "limit=2", status=2)
    assert "effect is unknown: search" in changed.stderr


def test_a_read_that_fails_does_not_replace_a_good_reply(case, cli):
    Path("policy.txt").unlink()
    [update] = cli("eval", "update", *APP, "--json")["cases"]
    assert update["diff"] == "" and "FileNotFoundError" in update["warnings"][0]


CHAT = """
import backtrail, pathlib

@backtrail.tool(effect="read", confidential=%s)
def notes(whose):
    return pathlib.Path("notes.txt").read_text() if whose in ("ola@firma.pl", "all") else "Nobody."

@backtrail.model
def answer(messages, model="small"):
    return f"I read: {messages[-1]['content']}"

def main(history, whose):
    with backtrail.run("chat", session="one") as run:
        run.input = {"history": history, "whose": whose}
        history = [*history, {"role": "user", "content": "And?"}, {"role": "tool", "content": notes(whose)}]
        run.output = text = answer(history)
        return [*history, {"role": "assistant", "content": text}]
"""


def chat_case(cli, script, whose, confidential=False):
    Path("agent.py").write_text(CHAT % confidential)
    Path("notes.txt").write_text("The parcel is waiting at the depot until further notice.")
    script(f"import agent; agent.main(agent.main([], {whose!r}), {whose!r})")
    return Path(cli("eval", "add", "last", "--expect", "read", "--json")["cases"][0]["file"])


def test_a_confidential_reply_does_not_reach_the_history_or_the_models_replies(cli, script):
    case = chat_case(cli, script, "all", confidential=True)
    Path("notes.txt").write_text("The patient has chronic migraines and takes triptans every week.")
    shown = cli("eval", "update", *APP, "--live-model").stdout
    assert "earlier:" in case.read_text() and "migraines" not in case.read_text() + shown


FAILING_NOTES = """
import backtrail, pathlib

@backtrail.tool(effect="read", confidential=True)
def notes():
    text = pathlib.Path("notes.txt").read_text()
    if "migraines" in text:
        raise OSError(text)
    return text

@backtrail.model
def answer(text):
    return f"I read this: {text}"

@backtrail.run
def main():
    try:
        return answer(notes())
    except OSError as error:
        return answer(str(error))
"""


def test_a_confidential_error_does_not_reach_the_models_replies(cli, script):
    Path("agent.py").write_text(FAILING_NOTES)
    Path("notes.txt").write_text("The parcel is waiting at the depot until further notice.")
    script("import agent; agent.main()")
    case = Path(cli("eval", "add", "last", "--expect", "read", "--json")["cases"][0]["file"])
    Path("notes.txt").write_text("The patient has chronic migraines and takes triptans every week.")
    shown = cli("eval", "update", *APP, "--live-model").stdout
    assert "I read this" in case.read_text() and "migraines" not in case.read_text() + shown


@pytest.mark.parametrize(
    "notes", ["The parcel is waiting at the depot.", "The patient has chronic migraines."]
)
def test_a_new_case_passes_if_its_result_quotes_a_confidential_reply_or_error(cli, script, notes):
    Path("agent.py").write_text(FAILING_NOTES.replace("@backtrail.model", ""))
    Path("notes.txt").write_text(notes)
    script("import agent; agent.main()")
    cli("eval", "add", "last")
    assert cli("eval", "run", *APP, "--json")["passed"] == 1


def test_a_lookup_of_a_stand_in_keeps_its_reply(cli, script):
    chat_case(cli, script, "ola@firma.pl")
    [update] = cli("eval", "update", *APP, "--json")["cases"]
    assert (update["diff"], update["why"]) == ("", [])
    assert update["warnings"] == ["notes keeps its reply, because it looks up a made-up person."]
