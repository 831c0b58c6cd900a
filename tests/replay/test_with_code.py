"""Recorded replies reach the agent as the real ones did."""

import asyncio
from datetime import UTC, date, datetime

import pytest
import time_machine

import backtrail
from backtrail.api.runs import show
from backtrail.errors import BacktrailError
from backtrail.replay.recording import Experiment, RecordedCall, Recording
from backtrail.replay.runner import run_agent
from backtrail.trace.values import decode
from tests.replay.conftest import differences


def test_values_come_back_as_their_annotated_types(agent):
    module = agent.write("""
        import dataclasses, datetime, decimal, enum, pathlib, typing, pydantic
        from collections.abc import Iterator

        class State(enum.Enum):
            SENT = "sent"
        @dataclasses.dataclass
        class Line:
            price: decimal.Decimal
            state: State
        class Order(pydantic.BaseModel):
            day: datetime.date
        class Refund(pydantic.BaseModel):
            amount: int
        class Row(typing.TypedDict):
            amount: float

        def giving(value, kind):
            def tool(name: "OnlyForTypeCheckers"):
                return value
            tool.__annotations__["return"] = kind
            return backtrail.tool(tool)(str(kind))

        @backtrail.tool
        def lines() -> Iterator[Line]:
            yield Line(decimal.Decimal("1.10"), State.SENT)

        @backtrail.model
        def ask(question):
            yield from ("It ", "has.")

        @backtrail.run
        def main(day: datetime.date, /, *more, flag=False):
            return repr([
                day, more, flag, list(lines()), "".join(ask("Sent?")),
                giving([Order(day=day)], list[Order]), giving(Refund(amount=1), "Order | Refund | None"),
                giving({"amount": 5, "extra": 1}, Row), giving((1, {2}), tuple[int, set[int]]),
                giving(b"text", bytes), giving(b"\\xff\\x00", bytes | None), giving({1: 2}, dict[int, int]),
                giving(pathlib.Path("a"), pathlib.Path), giving(None, None),
            ])
    """)
    module.main(date(2026, 9, 20), 1, 2, flag=True)
    found = agent.replay()
    assert (found.result, differences(found), found.notes) == ("same", [], [])


def test_errors_and_rejections_are_raised_again(agent):
    agent.write("""
        import json

        class Down(ConnectionError):
            def __init__(self, host, port):
                super().__init__(f"{host}:{port} is down for anna@example.com: /home/anna/log " + "x" * 600)

        @backtrail.tool
        def fail(how):
            if how == "json":
                json.loads("{")
            refusal = backtrail.Rejected("no", "denied")
            raise {"down": Down("db.internal", 5), "key": KeyError("k"), "no": refusal}[how]

        @backtrail.run
        def main():
            seen = []
            for arguments in ({"how": "down"}, {"how": "key"}, {"how": "no"}, {"how": "json"}, {"why": 1}):
                try:
                    fail(**arguments)
                except (Down, KeyError, backtrail.Rejected, json.JSONDecodeError, TypeError) as error:
                    seen.append([type(error).__name__, str(error), getattr(error, "kind", None)])
            return seen
    """).main()
    found = agent.replay()
    assert (found.result, differences(found)) == ("same", [])


def test_the_clock_and_the_ids_are_the_recorded_ones(agent):
    source = """
        import datetime
        AT_IMPORT = datetime.date.today()

        @backtrail.tool(effect="write")
        def book(day, key, run):
            return backtrail.idempotency_key()

        @backtrail.run
        def main():
            day = datetime.date.today()
            keys = [book(day, backtrail.idempotency_key(), backtrail.run_id()) for _ in "ab"]
            return [AT_IMPORT, keys, backtrail.current().name, backtrail.feedback_url(), backtrail.flush(9)]
    """
    with time_machine.travel(datetime(2026, 9, 21, 12, tzinfo=UTC).timestamp()):
        agent.write(source).main()
    found = agent.replay()
    assert (found.result, differences(found)) == ("same", [])
    assert "2026-09-21" not in found.name


def test_repeats_answer_in_order_and_parallel_calls_in_any(agent):
    module = agent.write("""
        import asyncio, itertools
        from concurrent.futures import ThreadPoolExecutor
        numbers = itertools.count()

        @backtrail.tool
        async def poll(job, limit=5):
            return next(numbers)

        @backtrail.tool
        async def slow():
            await asyncio.sleep(9)

        @backtrail.step
        def square(n):
            return backtrail.tool(lambda n: n * n, name="times")(n)

        @backtrail.run
        async def main():
            order = ["a", "b", "c"]
            replies = dict(zip(order, await asyncio.gather(*map(poll, order))))
            with ThreadPoolExecutor() as pool:
                squares = sorted(pool.map(square, [3, 5]))
            try:
                await asyncio.wait_for(slow(), 0.01)
            except TimeoutError:
                return [sorted(replies.items()), await poll("a"), await poll("a"), squares]
    """)
    asyncio.run(module.main())
    agent.edit('["a", "b", "c"]', '["c", "a", "b"]')
    agent.edit("[3, 5]", "[5, 3]")
    agent.edit('await poll("a"), squares', 'await poll(limit=5, job="a"), squares')
    found = agent.replay()
    assert (found.result, differences(found)) == ("same", [])


LOOKUP = """
    @backtrail.tool(effect="read")
    def look(order, depth):
        return order.lower()

    @backtrail.run
    def main():
        look("ZAM-1", 1)
        while True:
            try:
                return look("ZAM-2", 2)
            except BaseException:
                pass
"""


def test_no_except_hides_a_call_with_no_recorded_reply(agent, workspace):
    agent.write(LOOKUP).main()
    agent.edit('"ZAM-2", 2', '"ZAM-2", 3')
    found = agent.replay()
    assert (found.result, found.causes) == ("diverged", ["code"])
    assert found.divergence.call == "look(order=ZAM-2, depth=3)"
    assert found.divergence.nearest == "look(order=ZAM-2, depth=2)"
    assert show(workspace, found.run).run.tool_calls == 2


def test_a_call_left_out_is_a_difference_and_one_too_many_a_divergence(agent):
    agent.write(LOOKUP).main()
    agent.edit('look("ZAM-1", 1)', "pass")
    assert differences(agent.replay()) == ["no longer calls look(order=ZAM-1, depth=1)"]
    agent.edit("    pass\n    while", '    look("ZAM-2", 2)\n    while')
    assert "fewer times" in agent.replay().divergence.what


def test_a_replay_says_that_a_reply_has_lost_a_credential(agent):
    agent.write("""
        @backtrail.tool(effect="read")
        def sign_in():
            return {"token": "wren-Quartz-77"}

        @backtrail.run
        def main():
            return sign_in()["token"].startswith("wren")
    """).main()
    found = agent.replay()
    assert (found.result, found.causes) == ("different", [])
    assert "sign_in came without its credentials" in found.notes[0]


def test_a_reply_keeps_its_types_around_a_number_that_is_a_credential(agent):
    agent.write("""
        import dataclasses, datetime, pydantic

        class Card(pydantic.BaseModel):
            pin: int
            renews: datetime.date

        @dataclasses.dataclass
        class Account:
            pin: int
            cards: list[Card]

        @backtrail.tool(effect="read")
        def account() -> Account | None:
            return Account(482193, [Card(pin=771204, renews=datetime.date(2031, 3, 1))])

        @backtrail.run
        def main():
            return account().cards[0].renews.year
    """).main()
    assert agent.replay().result == "same"


def test_an_error_of_pydantic_is_caught_and_read_again(agent):
    agent.write("""
        import pydantic

        class Order(pydantic.BaseModel):
            sizes: list[int]
            colour: str

        @backtrail.tool(effect="read")
        def parse(size):
            return Order(sizes=[1, size])

        @backtrail.run
        def main():
            try:
                parse("many")
            except pydantic.ValidationError as error:
                return str(error), error.errors(include_url=False)
    """).main()
    assert agent.replay().result == "same"


def test_a_call_that_a_pseudonym_does_not_pass_for_is_not_blamed_on_the_code(agent):
    agent.write("""
        @backtrail.model
        def ask(question):
            return {"pin": 482193}

        @backtrail.tool(effect="read")
        def verify(pin):
            return True

        @backtrail.run
        def main():
            pin = ask("Check it")["pin"]
            return isinstance(pin, int) and verify(pin)
    """).main()
    found = agent.replay()
    assert (found.result, found.causes) == ("different", [])
    assert "verify came without their credentials" in found.notes[0]


def test_an_input_that_turned_out_to_be_confidential_is_not_blamed_on_the_code(agent):
    agent.write("""
        @backtrail.tool(effect="read", confidential=True)
        def rate(customer):
            return "poor"

        @backtrail.run
        def main(customer=None):
            return rate(customer) if customer.startswith("KL") else None
    """).main("KL-0012")
    found = agent.replay()
    assert (found.result, found.causes) == ("different", [])


def test_credentials_and_confidential_values(agent, stored_bytes):
    agent.write("""
        KEY = "sk-proj-" + "a1B2c3D4" * 6

        @backtrail.tool(effect="read")
        def fetch(note):
            backtrail.sensitive("Zorblatt")
            return "the customer is Zorblatt"

        @backtrail.tool(effect="read", confidential=True)
        def contract(number):
            return f"clause {number}"

        @backtrail.run
        def main():
            return [fetch(f"use {KEY} now"), len(contract(7))]
    """).main()
    found = agent.replay()
    assert (found.result, found.causes) == ("diverged", [])
    assert found.divergence.what == "the reply of contract is not in the vault (confidential)"
    assert b"Zorblatt" not in stored_bytes()
    assert agent.replay(live_reads=True).result == "same"
    agent.edit("clause", "Clause")
    assert agent.replay(live_reads=True).causes == ["data"]


def test_stand_ins_and_missing_annotations_are_reported(agent):
    agent.write("""
        class Handle:
            size = 3

        @backtrail.tool
        def connect():
            return Handle()

        @backtrail.run
        def main():
            return connect().size
    """).main()
    found = agent.replay()
    assert (found.result, found.causes) == ("different", [])
    assert "no JSON form" in found.notes[0] and "annotated" in found.notes[1]


def test_a_with_block_and_a_streamed_answer(agent):
    module = agent.write("""
        def main(question: str):
            with backtrail.run("chat") as run:
                run.input = question
                return run.stream(word for word in question.split())
    """)
    list(module.main("a b"))
    assert agent.replay().result == "same"


@pytest.mark.parametrize("limit", ["tokens=25", "seconds=0.05"])
def test_limits_stop_the_replay_where_they_stopped_the_run(agent, limit):
    module = agent.write(f"""
        import time

        @backtrail.model
        def ask(question):
            time.sleep(0.02)
            backtrail.usage(input=9, output=1)
            return "Again."

        @backtrail.run(limits=backtrail.Limits({limit}))
        def main():
            while ask("Done?"):
                pass
    """)
    with pytest.raises(backtrail.Braked):
        module.main()
    found = agent.replay()
    assert (found.result, found.cost) == ("same", 0)


def test_prompts_by_name_and_by_file(agent, tmp_path):
    (tmp_path / "shorter.txt").write_text("Be short.", encoding="utf-8-sig")
    agent.write("""
        @backtrail.model
        def ask(text):
            return text

        @backtrail.run
        def main():
            return [ask(backtrail.prompt(name, "v1", text="Be long.")) for name in ("plan", "reply")]
    """).main()
    found = agent.replay(prompts=("reply=shorter.txt",))
    assert (found.causes, differences(found)[0]) == (
        ["prompt"],
        'turn 2: answers "Be short." (was "Be long.")',
    )
    for experiment, cure in (
        ({"prompts": ("shorter.txt",)}, "Say which one"),
        ({"prompts": ("other=shorter.txt",)}, "replaced nothing"),
        ({"prompts": ("v9",)}, "Save it as"),
        ({"prompts": ("A whole prompt. " * 50,)}, "Save it as"),
        ({"model": "larger"}, "a `model` parameter"),
    ):
        with pytest.raises(BacktrailError, match=cure):
            agent.replay(**experiment)


def test_code_that_cannot_be_used_is_named(agent):
    agent.write("@backtrail.run\ndef main(day, shop): pass").main(1, 2)
    agent.edit("day, shop", "day, store")
    with pytest.raises(BacktrailError, match=r"input \(day, shop\) does not fit"):
        agent.replay()
    agent.edit("def main", "def other")
    with pytest.raises(BacktrailError, match="Cannot import agent:main"):
        agent.replay()


def test_recordings_run_side_by_side_each_with_fresh_state(agent, workspace):
    agent.write("""
        import os, time
        seen = []

        @backtrail.run
        def main(how):
            seen.append(how)
            if how == "die":
                os._exit(3)
            time.sleep(60 * (how == "hang"))
            return [seen, backtrail.tool(lambda **_: 0, name="look")(any="thing")]
    """)
    recordings = [
        Recording(
            run="0" * 32,
            agent="main",
            input=b'{"how":"%b"}' % how,
            calls=[RecordedCall(kind="tool", name="look", output=b"7")],
        )
        for how in (b"a", b"die", b"hang", b"b")
    ]
    outcomes = dict(run_agent("agent:main", recordings, Experiment(timeout_s=1), workspace.settings))
    assert [decode(outcomes[place].output) for place in (0, 3)] == [[["a"], 7], [["b"], 7]]
    assert [outcomes[place].divergence.why for place in (1, 2)] == ["crash", "timeout"]
