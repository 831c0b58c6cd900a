"""Readers of long runs take turns, and readers of short ones never wait."""

from contextvars import Context

import pytest

from backtrail.api.long_reads import ReadBudget, make_room_for
from backtrail.errors import Overloaded
from backtrail.store.batching import MAX_SPANS
from backtrail.trace.records import Summary


def run_of(calls):
    return Summary(id="a", name="a", agent="a", tool_calls=calls)


def read(budget, calls):
    def alone():
        with budget.reader():
            make_room_for(run_of(calls))

    Context().run(alone)


def test_a_reader_is_refused_only_while_others_hold_the_memory():
    budget = ReadBudget(wait_seconds=0)
    with budget.reader():
        make_room_for(run_of(MAX_SPANS - 5000))
        make_room_for(run_of(MAX_SPANS))  # it does not wait for itself
        read(budget, 5000)
        with pytest.raises(Overloaded, match="other long runs"):
            read(budget, 5001)
    with budget.reader():
        make_room_for(run_of(2 * MAX_SPANS))
        read(budget, 1999)
