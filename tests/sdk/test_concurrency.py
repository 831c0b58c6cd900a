"""Every span is under its true parent, and traced functions stay what they were."""

import asyncio
import functools
import gc
import inspect
import pickle
import socket
import threading
import time
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest

import backtrail


@backtrail.tool(effect="read")
def look(key: str, limit: int = 3) -> list[str]:
    """Looks something up.

    Args:
        key: What to look for.
        limit: How many.
    """
    return [key]


@backtrail.tool
async def look_later(key):
    await asyncio.sleep(0.001)
    return key


def parents(view):
    names = {span.id: span.name for span in view.spans}
    return [(span.name, names[span.parent]) for span in view.spans[1:]]


def test_200_runs_at_once_keep_their_own_spans(recorded):
    @backtrail.run("agent")
    async def agent(number):
        async def branch(name):
            with backtrail.step(name):
                await look_later(f"{number}{name}")
                await asyncio.to_thread(look, f"{number}{name}")

        await asyncio.gather(branch("a"), branch("b"))
        return backtrail.run_id()

    async def all_of_them():
        return await asyncio.gather(*map(agent, range(200)))

    for number, run in enumerate(asyncio.run(all_of_them())):
        spans = {span.id: span for span in recorded(run).spans}
        calls = [span for span in spans.values() if span.kind == "tool"]
        assert [call.input.preview for call in calls] == [
            f'{{"key":"{number}{spans[call.parent].name}"}}' for call in calls
        ]
        assert len(calls) == 4


def test_a_shared_pool_carries_each_runs_context_and_keeps_none(recorded):
    with ThreadPoolExecutor(1) as pool:
        for name in ("first", "second"):
            with backtrail.run(name), backtrail.step("fan out"):
                assert list(pool.map(look, "ab")) == [["a"], ["b"]]
            assert parents(recorded()) == [("fan out", name), ("look", "fan out"), ("look", "fan out")]
        assert pool.submit(backtrail.run_id).result() is None


def test_a_generator_is_lazy_and_is_current_only_while_it_runs(recorded):
    produced = []

    @backtrail.step("pages")
    def pages():
        with backtrail.step("inner"):
            while True:
                produced.append(look("page"))
                if (yield len(produced)) == "stop":
                    return "stopped"

    with backtrail.run("reader"):
        source = pages()
        assert (len(produced), next(source), len(produced)) == (0, 1, 1)
        look("between")
        next(source)
        with pytest.raises(StopIteration, match="stopped"):
            source.send("stop")
    view = recorded()
    assert parents(view) == [
        *[("pages", "reader"), ("inner", "pages"), ("look", "inner"), ("look", "inner")],
        ("look", "reader"),
    ]
    assert (view.spans[1].output.preview, view.spans[1].status) == ("[1,2]", "ok")


def test_an_abandoned_async_generator_and_a_cancelled_task_are_cancelled(recorded):
    cleaned = []

    @backtrail.model
    async def stream(prompt):
        try:
            for word in ("Hel", "lo", " there"):
                yield word
        finally:
            cleaned.append(backtrail.run_id())

    @backtrail.tool
    async def hang():
        await asyncio.sleep(60)

    @backtrail.run("agent")
    async def agent():
        words = stream("hi")
        assert [await anext(words), await anext(words)] == ["Hel", "lo"]
        await words.aclose()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(hang(), 0.01)

    asyncio.run(agent())
    view = recorded()
    calls = [span for span in view.spans if span.kind in ("model", "tool")]
    assert ([call.status for call in calls], calls[0].output.preview) == (["cancelled"] * 2, "Hello")
    assert (view.run.stop, cleaned) == ("answered", [view.run.id])


def test_a_framework_sees_the_same_tool():
    from agents import function_tool
    from langchain_core.tools import tool as langchain_tool
    from pydantic_ai import Tool

    plain = look.__wrapped__
    assert (inspect.signature(look), look.__doc__) == (inspect.signature(plain), plain.__doc__)
    assert typing.get_type_hints(look) == typing.get_type_hints(plain)
    assert function_tool(look).params_json_schema == function_tool(plain).params_json_schema
    assert langchain_tool(look).args == langchain_tool(plain).args
    assert Tool(look).tool_def == Tool(plain).tool_def
    assert inspect.iscoroutinefunction(look_later)
    assert pickle.loads(pickle.dumps(look)) is look


def test_methods_are_tools_too(recorded):
    class Shop:
        @backtrail.tool
        def status(self, order):
            return self, order

    shop = Shop()
    assert shop.status("ZAM-1") == (shop, "ZAM-1")
    assert recorded().spans[-1].input.preview == '{"order":"ZAM-1"}'


@pytest.mark.parametrize("trace", [backtrail.tool, backtrail.model, backtrail.step, backtrail.run])
def test_static_class_and_cached_functions_stay_what_they_were(recorded, trace):
    class Shop:
        @trace
        @staticmethod
        async def status(order):
            return order

        @trace
        @classmethod
        def find(cls, order):
            return cls, order

    cached = trace(functools.cache(lambda order: order))
    assert (cached(1), cached(1), cached.cache_info().hits, cached.cache_clear()) == (1, 1, 1, None)
    assert inspect.iscoroutinefunction(Shop.status)
    assert asyncio.run(Shop().status("ZAM-1")) == "ZAM-1"
    assert Shop().find("ZAM-2") == Shop.find("ZAM-2") == (Shop, "ZAM-2")
    last = recorded().spans[-1]
    assert last.name == "find"
    assert "ZAM-2" in last.input.preview


@pytest.mark.parametrize("trace", [backtrail.tool, backtrail.model, backtrail.step, backtrail.run])
def test_a_class_is_refused_and_not_replaced_by_a_function(trace):
    with pytest.raises(TypeError, match="Search is a class"):
        trace(type("Search", (), {}))


@pytest.fixture
def chat_port():
    import uvicorn
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    app = FastAPI()

    async def async_words(count):
        for place in range(count):
            await asyncio.sleep(0.005)
            yield f"{look(str(place))[0]} "

    def plain_words(count):
        for place in range(count):
            time.sleep(0.005)
            yield f"{look(str(place))[0]} "

    @app.get("/{sort}/{count}")
    async def chat(sort: str, count: int):
        with backtrail.run("chat") as run:
            words = (async_words if sort == "async" else plain_words)(count)
            return StreamingResponse(run.stream(words), headers={"x-run": run.id})

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("sort", ["async", "plain"])
def test_a_run_lasts_as_long_as_its_streamed_response(recorded, chat_port, sort):
    import httpx

    def ended(response):
        for _ in range(200):
            if (view := recorded(response.headers["x-run"])).run.stop != "running":
                break
            gc.collect()  # the server drops a plain generator without closing it
            time.sleep(0.05)
        return view

    whole = httpx.get(f"http://127.0.0.1:{chat_port}/{sort}/3")
    view = ended(whole)
    assert (view.run.stop, view.run.tool_calls, view.spans[0].output.preview) == ("answered", 3, whole.text)

    with httpx.stream("GET", f"http://127.0.0.1:{chat_port}/{sort}/100000") as cut:
        next(cut.iter_text())
    assert ended(cut).run.stop == "cancelled"


def test_a_stream_that_nobody_reads_is_cancelled(recorded):
    with backtrail.run("chat") as run:
        stream = run.stream(iter("ab"))
    assert recorded().run.stop == "running"
    del stream
    assert recorded().run.stop == "cancelled"


def test_one_block_entered_by_several_tasks_at_once_keeps_each_in_its_run(recorded):
    agent, step = backtrail.run("agent"), backtrail.step("wait")
    look = backtrail.tool(lambda number: number, name="look")

    async def serve(number):
        with agent as run:
            with step:
                await asyncio.sleep(0.01 * number)
            look(number)
            return run.id

    async def serve_all():
        return await asyncio.gather(*map(serve, range(3)))

    for number, run in enumerate(asyncio.run(serve_all())):
        spans = recorded(run).spans
        assert [(span.status, span.depth) for span in spans] == [("ok", 0), ("ok", 1), ("ok", 1)]
        assert spans[-1].output.preview == str(number)


def test_a_returned_generator_that_nobody_reads_does_not_stay_open(recorded):
    backtrail.tool(lambda: (line for line in "ab"))()
    assert recorded().run.stop == "cancelled"


@pytest.mark.parametrize("in_a_run", [True, False])
def test_async_tools_start_in_the_order_of_their_calls(recorded, in_a_run):
    started = []

    async def start(number):
        started.append(number)

    write, read = backtrail.tool(start, effect="write"), backtrail.tool(start, effect="read")

    async def agent():
        calls = [asyncio.create_task((read if number % 3 else write)(number)) for number in range(30)]
        await asyncio.sleep(0)
        calls[6].cancel()
        await asyncio.gather(*calls, return_exceptions=True)

    asyncio.run(backtrail.run(agent)() if in_a_run else agent())
    assert started == [number for number in range(30) if number != 6]


def test_an_async_write_tool_needs_no_thread_of_the_loops_pool(recorded):
    @backtrail.tool(effect="write")
    async def save():
        return "saved"

    async def agent():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        return await asyncio.to_thread(lambda: asyncio.run_coroutine_threadsafe(save(), loop).result(30))

    assert asyncio.run(agent()) == "saved"


def test_async_generators_that_are_left_open_are_closed_once(recorded, caplog):
    cleaned, kept = [], []

    @backtrail.run("agent")
    async def words(holder):
        try:
            yield "Hello"
        finally:
            await asyncio.sleep(0)
            cleaned.append(backtrail.run_id())

    async def main():
        for _ in range(20):  # the loop closes them in any order
            kept.append(words(None))
            await anext(kept[-1])
            cycle = []
            cycle.append(words(cycle))
            await anext(cycle[0])
        del cycle
        gc.collect()
        while len(cleaned) < 20:
            await asyncio.sleep(0)

    asyncio.run(main())
    assert (len(set(cleaned) - {None}), caplog.messages) == (40, [])
    assert {recorded(run).run.stop for run in cleaned} == {"cancelled"}
