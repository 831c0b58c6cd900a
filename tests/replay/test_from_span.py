"""`replay --from`: recorded up to a span, changed there, and live after it."""

from pathlib import Path

import pytest

from backtrail.errors import BacktrailError
from backtrail.replay.results import ReplayStep, StepScore
from backtrail.replay.starting_point import StartingPoint
from backtrail.replay.verdict import compare_scores
from backtrail.trace.records import Score
from tests.replay.conftest import differences

SHOP = """
    from datetime import date
    from pathlib import Path

    def ran(what):
        with open("ran.txt", "a") as file:
            print(what, file=file)

    @backtrail.tool(effect="read")
    def customer() -> str:
        ran("customer")
        return "regular"

    @backtrail.tool(effect="read")
    def rate(day, currency: str = "EUR") -> dict:
        ran("rate")
        return {"rate": day.day if currency == "EUR" else 0}

    @backtrail.tool(effect="read")
    def quote() -> int:
        return rate(date(2026, 9, 19))["rate"]

    @backtrail.tool(effect="write")
    def book(amount: int) -> str:
        ran("book")
        return "booked"

    @backtrail.model
    def ask(prompt: str) -> str:
        ran(prompt)
        return prompt.upper()

    @backtrail.run
    def main(books: bool = False, nested: bool = False) -> str:
        ask(customer())
        with backtrail.step("price"):
            amount = quote() if nested else rate(date(2026, 9, 19))["rate"]
            backtrail.score("right", amount == 20)
        return ask(book(amount) if books else f"pay {amount}")
"""


@pytest.fixture
def shop(agent):
    """Returns a function that records a run, and then forgets what really ran."""

    def record(**options):
        agent.write(SHOP).main(**options)
        Path("ran.txt").write_text("")

    return record


def ran():
    return Path("ran.txt").read_text().splitlines()


def test_only_the_changed_call_and_what_follows_it_are_live(agent, shop):
    shop()
    found = agent.replay(start=StartingPoint("rate", ["day=2026-09-20"]), live_reads=True)

    assert ran() == ["rate", "pay 20"]
    assert (found.causes, found.scored, found.changed_data) == (["argument"], "better", [])
    assert found.verdict == "argument: with another argument for rate, right rose from 0 to 1."
    assert "calls rate(day=2026-09-20) (was rate(day=2026-09-19))" in differences(found)


def test_a_given_reply_runs_no_tool(agent, shop):
    shop()
    found = agent.replay(start=StartingPoint("rate", reply='{"rate": 20}'), live_reads=True)
    assert (ran(), found.causes, found.scored) == (["pay 20"], ["data"], "better")


def test_a_change_that_leaves_the_end_alone_is_no_cause(agent, shop):
    shop()
    found = agent.replay(start=StartingPoint("customer", reply="new"))
    assert (ran(), found.causes, found.scored) == (["new", "pay 19"], [], "same")
    assert found.verdict == "none: with another reply from customer, the run ends as it did."


def test_a_step_starts_at_its_first_call(agent, shop):
    shop()
    assert (agent.replay(start=StartingPoint("price")).result, ran()) == ("same", ["pay 19"])


def test_a_call_inside_a_read(agent, shop):
    shop(nested=True)
    start = StartingPoint("rate", reply='{"rate": 20}')
    with pytest.raises(BacktrailError, match="quote has to run"):
        agent.replay(start=start)
    assert (agent.replay(start=start, live_reads=True).scored, ran()) == ("better", ["pay 20"])


def test_a_write_never_runs(agent, shop):
    shop(books=True)
    with pytest.raises(BacktrailError, match="only the tools that are declared as reads"):
        agent.replay(start=StartingPoint("book", ["amount=20"]), live_reads=True)
    found = agent.replay(start=StartingPoint("rate", ["day=2026-09-20"]), live_reads=True)
    assert (found.result, found.divergence.call) == ("diverged", "book(amount=20)")
    assert agent.replay(start=StartingPoint("book", reply="full"), live_reads=True).causes == ["data"]
    assert ran() == ["rate", "full"]


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (StartingPoint("rate", ["days=2026-09-20"]), "no argument days. Its arguments are: day, currency"),
        (StartingPoint("rate", ["day=soon"]), "does not convert to date"),
        (StartingPoint("rate", ["day"]), "NAME=VALUE"),
        (StartingPoint("rate", reply="twenty"), "give --reply as JSON"),
        (StartingPoint("price", reply="20"), "price is not one"),
    ],
)
def test_a_change_that_cannot_be_made_is_an_error(agent, shop, start, message):
    shop()
    with pytest.raises(BacktrailError, match=message):
        agent.replay(start=start, live_reads=True)
    assert ran() == []


def test_a_span_that_is_not_reached_is_an_error(agent, shop):
    shop()
    agent.edit('else rate(date(2026, 9, 19))["rate"]', "else 20")
    with pytest.raises(BacktrailError, match="never got to that call of rate"):
        agent.replay(start=StartingPoint("rate", reply="{}"))


@pytest.mark.parametrize(
    ("pairs", "scored"),
    [
        ([(Score(12, 20), Score(11, 13))], "worse"),
        ([(Score(1), Score(0)), (Score(0), Score(1))], "mixed"),
        ([(Score(1), None)], None),
    ],
)
def test_which_way_the_scores_moved(pairs, scored):
    step = ReplayStep(number=1, name="step", scores=[StepScore("right", *pair) for pair in pairs])
    assert compare_scores([step]) == scored
