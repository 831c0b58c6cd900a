import pytest

AGENT = """
import asyncio, contextvars, threading
import backtrail

saved = []
save = backtrail.tool(lambda text: saved.append(text), name="save", effect="write")

async def later(text):
    await asyncio.sleep(0.8)
    save(text)

@backtrail.run
async def main(text):
    {leave}
    return "ok"

async def serve():
    await main("hello")
    while not saved: await asyncio.sleep(0.01)

if __name__ == "__main__":
    asyncio.run(serve())
"""


@pytest.mark.parametrize(
    "leave",
    [
        "asyncio.create_task(later(text))",
        "asyncio.get_running_loop().call_later(0.8, save, text)",
        "threading.Timer(0.8, contextvars.copy_context().run, [save, text]).start()",
    ],
)
def test_a_call_that_a_run_leaves_behind_is_waited_for(script, cli, tmp_path, leave):
    script(AGENT.format(leave=leave))
    app = ("--app", "agent_script:main")
    assert cli("replay", "last", *app, "--json")["result"] == "same"
    cli("eval", "add", "last")
    assert cli("eval", "run", *app, "--json")["passed"] == 1
    (tmp_path / "agent_script.py").write_text(AGENT.format(leave="pass"))
    assert cli("eval", "run", *app, "--json", status=1)["failed"] == 1
