from tests.serving import server  # noqa: F401

AGENT = """
import backtrail

@backtrail.run
def main(order):
    status = backtrail.tool(lambda order: "shipped", name="look")(order)
    assert backtrail.flush(20)
    return status

if __name__ == "__main__":
    main("ZAM-1")
"""


def test_a_reader_with_the_vault_key_replays_a_run_that_a_server_holds(server, script, cli, tmp_path):  # noqa: F811
    script(AGENT, env=server.remote("writer", tmp_path / "host"))
    reader = server.remote("reader", tmp_path / "laptop")
    replaying = ("replay", "last", "--app", "agent_script:main")
    assert "key" in cli(*replaying, env=reader, status=2).stderr

    reader["BACKTRAIL_KEYS"] = str(server.folder / "keys")
    found = cli(*replaying, "--json", env=reader)
    stored = cli("show", found["run"], "--json", env=reader)["run"]
    assert (stored["replay_of"], stored["stop"], stored["tags"]) == (
        found["original"],
        "answered",
        {"result": "same", "verdict": "none: the run repeats as recorded."},
    )
