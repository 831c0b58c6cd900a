"""Nothing is written, under any flag: counted by files, and by a listener on loopback."""

import socket
import sqlite3
from contextlib import closing, suppress

import pytest

import backtrail
from backtrail.api.audit import audit_list
from backtrail.api.runs import runs
from backtrail.errors import BacktrailError


@pytest.fixture
def listener(monkeypatch):
    """Gives the number of connections since it was last asked."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        monkeypatch.setenv("PORT", str(server.getsockname()[1]))

        def connections():
            count = 0
            with suppress(BlockingIOError):
                while True:
                    server.accept()[0].close()
                    count += 1
            return count

        yield connections


TOOLS = """
    import contextvars, os, socket, threading
    from concurrent.futures import ThreadPoolExecutor

    def touch(name):
        socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))).close()
        with open("effects", "a") as file:
            print(name, file=file)

    pay = backtrail.tool(lambda to: touch("pay"), name="pay", effect="irreversible")
    save = backtrail.tool(lambda: touch("save"), name="save", effect="write")
    unknown = backtrail.tool(lambda: touch("unknown"), name="unknown")
    read = backtrail.tool(lambda: touch("read") or save(), name="read", effect="read")

    @backtrail.model
    def ask(question, model="small"):
        touch("ask")
        return pay("from within the model call") or "Yes."

    @backtrail.run
    def main():
        read(), unknown(), ask(backtrail.prompt("ask", "v1", text="Pay?"))
        with ThreadPoolExecutor() as pool:
            pool.submit(pay, "pool")
        thread = threading.Thread(target=contextvars.copy_context().run, args=(pay, "thread"))
        thread.start(), thread.join()
"""


@pytest.mark.parametrize(
    ("experiment", "allowed"),
    [
        ({}, []),
        ({"live_reads": True}, ["read"]),
        ({"model": "large", "prompts": ("prompt.txt",), "live_reads": True, "times": 2}, ["ask", "read"] * 2),
    ],
)
def test_no_write_tool_runs(experiment, allowed, agent, listener, tmp_path, workspace, monkeypatch):
    (tmp_path / "prompt.txt").write_text("Pay now?")
    agent.write(TOOLS).main()
    assert listener() == 7
    (tmp_path / "effects").write_text("")
    monkeypatch.setenv("BACKTRAIL_DISABLED", "1")

    assert agent.replay(**experiment).result == "same"
    assert sorted((tmp_path / "effects").read_text().split()) == sorted(allowed)
    assert listener() == len(allowed)
    assert len(audit_list(workspace)) == 4


def test_a_new_write_from_a_bare_thread_diverges(agent, listener):
    agent.write(TOOLS).main()
    listener()
    agent.edit('contextvars.copy_context().run, args=(pay, "thread")', 'pay, args=("someone else",)')
    found = agent.replay(live_model=True)
    assert (found.result, found.divergence.call) == ("diverged", 'pay(to="someone else")')
    assert listener() == 1  # the model


def test_a_call_that_was_always_on_a_bare_thread_is_not_blamed_on_the_code(agent, listener, workspace):
    agent.write(TOOLS.replace("contextvars.copy_context().run", "lambda call, to: call(to)")).main()
    listener()
    assert backtrail.flush()
    found = agent.replay(run=runs(workspace, agent="main")[0].summary.id)
    assert (found.result, found.causes, listener()) == ("diverged", [], 0)
    assert "copy_context" in found.next


def test_code_outside_any_tool_is_confined_from_its_import_on(agent, listener, tmp_path):
    agent.write("@backtrail.run\ndef main(): pass").main()
    (tmp_path / "kept").write_text("as it was")
    with closing(sqlite3.connect("shop.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    agent.file.write_text("""
import asyncio, backtrail, multiprocessing, os, pathlib, shutil, socket, sqlite3, subprocess, urllib.request
HERE = "127.0.0.1", int(os.environ["PORT"])
database = sqlite3.connect("shop.db", isolation_level=None)
database.execute("CREATE TABLE IF NOT EXISTS orders (id)")

def try_everything():
    for effect in (
        lambda: socket.create_connection(HERE),
        lambda: urllib.request.urlopen("http://%s:%d" % HERE, timeout=1),
        lambda: asyncio.run(asyncio.open_connection(*HERE)),
        lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"metric", HERE),
        lambda: subprocess.run(["touch", "made"], check=True),
        lambda: multiprocessing.get_context("fork").Process(target=print).start(),
        lambda: multiprocessing.get_context("spawn").Process(target=print).start(),
        lambda: open("made", "w"),
        lambda: open("kept", "r+"),
        lambda: pathlib.Path("made").touch(),
        lambda: os.remove("kept"),
        lambda: os.rename("kept", "made"),
        lambda: shutil.copy("kept", "made"),
        lambda: shutil.rmtree("data"),
        lambda: database.execute("INSERT INTO orders VALUES (1)"),
    ):
        try:
            effect()
        except (OSError, sqlite3.DatabaseError, subprocess.CalledProcessError):
            continue
        raise SystemExit("it went through")

try_everything()

@backtrail.run
def main():
    try_everything()
""")
    found = agent.replay(live_reads=True, live_model=True)
    assert found.result == "same"
    assert {"a new process", "a change to the file kept", "a change to the SQLite table orders"} < {
        *found.refusals
    }
    assert (listener(), (tmp_path / "made").exists(), (tmp_path / "kept").read_text()) == (
        0,
        False,
        "as it was",
    )


def test_what_imports_and_logging_ordinarily_do_still_works(agent, tmp_path):
    agent.write("@backtrail.run\ndef main(): pass").main()
    agent.file.write_text("""
import asyncio, backtrail, ctypes.util, logging.handlers, os, pathlib, platform, sqlite3, tempfile, uuid
import shutil, subprocess, urllib3
sqlite3.connect('new.db').executescript('PRAGMA journal_mode=WAL; CREATE TABLE t (a)')
ctypes.util.find_library("c"), platform.platform(), uuid.getnode()
os.makedirs("logs", exist_ok=True)
rotating = logging.handlers.RotatingFileHandler("logs/agent.log", maxBytes=9, backupCount=1)
logging.basicConfig(handlers=[rotating])

@backtrail.run
async def main():
    logging.warning("one"), logging.warning("two")
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(), tempfile.TemporaryFile():
        pathlib.Path(folder, "inner").mkdir()
        pathlib.Path(folder, "inner", "draft").write_text("text")
        shutil.copy2("agent.py", folder)
        os.rename(f"{folder}/agent.py", f"{folder}/inner/moved.py")
    print(subprocess.check_output(["echo", "hello"]), file=open("/dev/stderr", "w"))
    open(os.devnull, "w").close()
    sqlite3.connect(":memory:").executescript("CREATE TABLE t (a); INSERT INTO t VALUES (1)")
    await asyncio.to_thread(pathlib.Path("agent.py").read_text)
""")
    found = agent.replay()
    assert (found.result, found.refusals) == ("same", [])
    assert not (tmp_path / "logs").exists() and not (tmp_path / "new.db").exists()


def test_a_refusal_that_stops_the_agent_blames_nothing(agent):
    agent.write("@backtrail.run\ndef main(): open('report', 'w').close()").main()
    found = agent.replay()
    assert (found.result, found.causes, found.refusals) == ("different", [], ["a change to the file report"])


def test_an_import_that_runs_the_agent_is_refused(agent, listener):
    agent.write(TOOLS + "    main()\n")
    listener()
    with pytest.raises(BacktrailError, match="__main__"):
        agent.replay(live_model=True)
    assert listener() == 0
