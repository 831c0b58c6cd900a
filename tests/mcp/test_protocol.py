"""The MCP server over plain JSON-RPC, so that the test runs with either major version of the library."""

import json
import subprocess
import sys

import backtrail


def test_the_server_lists_its_tools_and_answers_a_call():
    with backtrail.run("support"):
        pass
    assert backtrail.flush()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "backtrail", "mcp"], **pipes) as server:

        def send(method, **fields):
            print(json.dumps({"jsonrpc": "2.0", "method": method, **fields}), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())["result"] if "id" in fields else None

        hello = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "t", "version": "1"},
        }
        send("initialize", id=1, params=hello)
        send("notifications/initialized")
        tools = {tool["name"]: tool for tool in send("tools/list", id=2)["tools"]}
        listed = send("tools/call", id=3, params={"name": "list_runs", "arguments": {}})
        refused = send("tools/call", id=4, params={"name": "list_runs", "arguments": {"agnet": "x"}})
    assert tools["list_runs"]["annotations"]["readOnlyHint"] is True
    assert '"support"' in listed["content"][0]["text"]
    assert refused["isError"] and "agnet" in refused["content"][0]["text"]
