"""`backtrail mcp`, as the official client sees it over standard input and output."""

import asyncio
import json
import os
import sys

from hypothesis import given
from hypothesis import strategies as st
from mcp import Client, StdioServerParameters

import backtrail
from backtrail.mcp.fitting import MAX_BYTES, fitted, size

EMAIL = "jan.kowalski@example.com"


@backtrail.tool(effect="read")
def order_status(order, email):
    if order == "ZAM-9999":
        raise backtrail.Rejected("no such order", kind="not_found")
    return {"order": order, "history": "shipped " * 100}


def record(orders, agent="support"):
    with backtrail.run(agent) as run:
        try:
            for order in orders:
                order_status(order, EMAIL)
        except backtrail.Rejected:
            backtrail.stop("loop")
    return run.id


def test_an_assistant_gets_from_the_failed_run_to_its_cause_and_pages_through_a_large_one():
    large, good, bad = record(map(str, range(300)), "bulk"), record(["ZAM-0001"]), record(["ZAM-9999"])
    assert backtrail.flush(60)

    async def converse(client):
        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            (text,) = [block.text for block in result.content]
            assert len(text.encode()) <= MAX_BYTES and EMAIL not in text
            return text if result.is_error else json.loads(text)

        tools = (await client.list_tools()).tools
        assert len(tools) == 9 and all(tool.annotations.read_only_hint and tool.description for tool in tools)

        first = await call("list_runs", limit=2)
        assert "Unknown parameter 'user'" in await call("list_runs", user="x")
        groups = await call("list_runs", where="-stop:answered", group_by="failed")
        assert [group["key"] for group in groups["groups"]] == ["true"]
        rest = await call("list_runs", before=first["next_before"])
        assert [run["id"] for run in first["runs"] + rest["runs"]] == [bad, good, large]
        assert rest["next_before"] is None

        view = await call("show_run", run="last-failed")
        assert (await call("find_suspects", run=bad))["suspects"] == view["suspects"]
        span = await call("show_span", run=bad, span=view["suspects"][0]["span"])
        assert "ZAM-9999" in span["input"]["preview"] and "<email:" in span["input"]["preview"]
        assert (await call("compare_runs", run=bad))["left"]["id"] == good
        assert (await call("get_signals"))["rejections"] == {"not_found": 1}
        assert len((await call("list_problems"))["problems"]) == 1

        (line,) = (await call("show_conversation", run=good))["lines"]
        assert line["cut"] and line["tool"] == "order_status"
        whole = await call("read_value", run=good, span=line["span"], part=line["part"])
        assert json.loads(whole["text"]) == {"order": "ZAM-0001", "history": "shipped " * 100}
        assert "<email:" in (await call("read_value", run=good, span=line["span"], part="input"))["text"]

        calls, offset = [], 0
        while offset is not None:
            page = await call("show_run", run=large, offset=offset)
            calls += [span["id"] for span in page["spans"] if span["kind"] == "tool"]
            offset = page["next_offset"]
        assert len(calls) == len(set(calls)) == 300
        assert (await call("compare_runs", run=large, other=good))["differences"][-1].endswith("more")
        assert "backtrail runs" in await call("show_run", run="nothing-like-it")

    async def connect():
        arguments = ["-m", "backtrail", "mcp"]
        command = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        async with Client(command) as client:
            await converse(client)

    asyncio.run(connect())


@given(
    st.recursive(
        st.text() | st.integers(), lambda parts: st.lists(parts) | st.dictionaries(st.text(), parts)
    ),
    st.integers(40, 2000),
)
def test_anything_fits_the_room_given(answer, room):
    assert size(fitted(answer, room)) <= room
