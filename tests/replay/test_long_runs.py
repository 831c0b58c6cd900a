"""Each message of a history is held once, however many turns and steps resend it."""

import backtrail
from backtrail.replay.original import load_original
from backtrail.replay.protocol import pack
from backtrail.replay.recording import Experiment
from backtrail.replay.runner import run_agent

TURNS, MESSAGE_CHARS = 40, 5000
AGENT = f"""
    ask = backtrail.model(lambda messages: "next", name="ask")
    review = backtrail.model(lambda history, goal: "fine", name="review")
    check = backtrail.step("check")(lambda messages: review(messages, "Be right."))

    @backtrail.run
    def main():
        messages = []
        for turn in range({TURNS}):
            messages.append({{"role": "user", "content": f"page{{turn}} ".ljust({MESSAGE_CHARS}, "x")}})
            messages.append({{"role": "assistant", "content": ask(messages)}})
            check(messages)
"""


def test_what_passes_between_the_processes_and_what_reveal_prints_is_linear(agent, workspace, cli):
    agent.write(AGENT).main()
    assert backtrail.flush(30)
    original = load_original(workspace, "last")
    recording = original.recording()
    [(_, outcome)] = run_agent("agent:main", [recording], Experiment(), workspace.settings)
    sizes = len(pack(recording)), len(pack(outcome)), len(cli("reveal", "last").stdout)
    assert max(sizes) < 5 * TURNS * MESSAGE_CHARS
    assert len(cli("reveal", "last", "--json")[-1]["input"]["history"]) == 2 * TURNS

    cli("eval", "add", "last")
    assert cli("eval", "run", "--app", "agent:main", "--strict", "--json")["passed"] == 1
    assert agent.replay().result == "same"
    agent.edit("Be right.", "Be quick.")
    assert cli("replay", original.run.id, "--app", "agent:main", "--json", status=1)["causes"] == ["code"]
    cli("eval", "run", "--app", "agent:main", "--strict", status=1)
