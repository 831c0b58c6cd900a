"""What a confidential tool lets out in other ways than a returned text is masked too."""

import traceback

import pytest

import backtrail
from tests.disk import readable_bytes

MEMO = "Zarząd kupił spółkę snorvik w środę, mówi André"


@backtrail.tool(effect="read", confidential=True)
def failing(grouped):
    if grouped:
        raise ExceptionGroup("unread", [ValueError(MEMO)])
    raise RuntimeError("unread") from ValueError(MEMO)


def stored(data_dir):
    assert backtrail.flush()
    return readable_bytes(data_dir)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1250"])
@pytest.mark.parametrize("size", [5, 100])
def test_bytes_in_any_chunks(data_dir, encoding, size):
    @backtrail.tool(effect="read", confidential=True)
    def read():
        data = MEMO.encode(encoding)
        yield from (data[at : at + size] for at in range(0, len(data), size))

    with backtrail.run("agent") as run:
        run.output = b"".join(read()).decode(encoding)
    assert b"snorvik" not in stored(data_dir)


@pytest.mark.parametrize("grouped", [False, True])
def test_the_errors_behind_its_own(data_dir, grouped):
    with backtrail.run("agent") as run:
        try:
            failing(grouped)
        except Exception:
            run.output = text = traceback.format_exc(limit=0)
    assert MEMO in text and b"snorvik" not in stored(data_dir)


def test_a_generator_that_is_still_open(data_dir):
    @backtrail.tool(effect="read", confidential=True)
    def pages():
        yield from ("Minutes", MEMO, "The end")

    with backtrail.run("agent") as run:
        unfinished = pages()
        next(unfinished)
        assert backtrail.flush()
        run.output = next(unfinished)
    assert b"snorvik" not in stored(data_dir)
    assert list(unfinished) == ["The end"]


def test_a_generator_that_is_left_open_at_exit_prints_nothing(script):
    source = """
import backtrail

@backtrail.tool(effect="read")
def rows():
    yield from "ab"

with backtrail.run("agent"):
    next(unfinished := rows())
"""
    assert script(source).stderr == ""


@pytest.mark.parametrize(
    "turns", [[3], [1, 3], [2, 3]], ids=["at once", "after the question", "after the call"]
)
def test_a_call_that_only_a_history_holds(data_dir, cli, turns):
    backtrail.tool("minutes", confidential=True)(lambda topic: MEMO)
    call = {"id": "c1", "function": {"name": "minutes", "arguments": '{"topic": "Project Zorvax"}'}}
    history = [
        {"role": "user", "content": "What is new?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": MEMO},
    ]
    with backtrail.run("agent"):
        for count in turns:
            backtrail.model(lambda messages: MEMO if len(messages) == 3 else "Wait.")(history[:count])
    content = stored(data_dir) + cli("reveal", "last").stdout.encode()
    assert b"What is new?" in content and b"snorvik" not in content and b"Zorvax" not in content


def test_the_calls_that_it_makes_keep_only_their_figures(data_dir, cli, recorded):
    call = {"id": "c1", "function": {"name": "look_up", "arguments": '{"query": "snorvik7"}'}}

    @backtrail.model
    def ask(messages, model="gpt-4o-mini"):
        backtrail.usage(input=12, output=3)
        backtrail.note(read=MEMO)
        return {"role": "assistant", "content": MEMO, "tool_calls": [call], "model": model}

    @backtrail.tool(effect="read", confidential=True)
    def summarise():
        with backtrail.step("read"):
            ask(
                [
                    {
                        "role": "user",
                        "content": backtrail.tool("search", effect="write")(lambda text: text)(MEMO),
                    }
                ]
            )
        return "A firm was bought this week"

    with backtrail.run("agent") as run:
        summarise()
        run.output = "The assistant ran gpt-4o-mini"
    shown = recorded()
    assert (shown.run.tokens_in, shown.run.models) == (12, ["gpt-4o-mini"])
    assert shown.spans[0].output.preview == run.output
    assert b"snorvik" not in stored(data_dir) + cli("reveal", "last").stdout.encode()
