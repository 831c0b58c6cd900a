"""A replay is masked as its original is, and leaves the original as it was."""

import pytest

import backtrail
from backtrail.api.runs import runs
from tests.disk import readable_bytes


@pytest.mark.parametrize("session", [None, "chat"])
def test_a_replay_masks_no_more_in_the_original(agent, workspace, session):
    agent.write(f"""
        @backtrail.tool(effect="read")
        def customer(): return {{"first_name": "Mark", "last_name": "Page"}}

        @backtrail.run(session={session!r})
        def main():
            return "I will mark the page for " + customer()["first_name"]
    """).main()
    assert backtrail.flush()
    [original] = runs(workspace)
    before = workspace.store.spans(original.summary.id)
    found = agent.replay()
    assert workspace.store.spans(original.summary.id) == before
    assert workspace.store.spans(found.run)[0].output.preview.startswith("I will mark the page for <name:")


def test_a_replay_masks_what_no_preview_of_the_original_showed(agent, data_dir):
    module = agent.write("""
        @backtrail.tool(effect="read")
        def note(text): pass

        @backtrail.run
        def main(text):
            note(len(text))
    """)
    with backtrail.run("earlier", session="chat"):
        backtrail.tool("chart", mask=["diagnosis"])(lambda: {"diagnosis": "sarcoidosis"})()
    with backtrail.run("main", session="chat") as run:
        run.input = {"text": (filler := "It left the depot. " * 2000) + "sarcoidosis " + filler}
        module.note(1)
    agent.edit("len(text)", 'text.replace("It left the depot. ", "")')
    assert agent.replay().result == "diverged"
    assert b"sarcoidosis" not in readable_bytes(data_dir)
