"""How a framework's replies and results are stored."""

from collections import Counter, OrderedDict, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from dateutil.tz import tzutc
from langchain_core.messages import AIMessage
from pydantic import BaseModel, Field

from backtrail.integrations.answers import returned_answer
from backtrail.trace.typed_values import flatten, restore
from backtrail.trace.values import decode, encode

Point = namedtuple("Point", "x y")


class Status(StrEnum):
    SENT = "sent"


@dataclass(frozen=True, slots=True)
class Line:
    price: Decimal


class Order(BaseModel):
    number: int = Field(alias="orderNumber")
    lines: list[Line]
    extra: object = None


@pytest.mark.parametrize(
    "value",
    [
        {"a/b": [Decimal("1.50"), (1, 2), {3}], "~": {7: date(2026, 9, 21)}},
        [datetime(2026, 9, 21, tzinfo=UTC), timedelta(hours=1), UUID(int=5), Path("a"), b"text", b"\xff"],
        [datetime(2026, 9, 21, tzinfo=zone) for zone in (ZoneInfo("Europe/Warsaw"), tzutc(), None)],
        [OrderedDict(total=Decimal(2)), Counter("aab")],
        Order(orderNumber=7, lines=[Line(Decimal(2))], extra=(Status.SENT, Point(1, 2))),
    ],
)
def test_a_reply_comes_back_with_its_classes(value):
    assert repr(restore(*decode(encode(flatten(value))))) == repr(value)


def test_a_named_tuple_whose_class_was_made_for_one_query_comes_back():
    row = namedtuple("Row", "id total")(1, Decimal("2.50"))
    assert repr(restore(*decode(encode(flatten([row]))))) == "[Row(id=1, total=Decimal('2.50'))]"


def test_stored_class_names_import_and_run_nothing(tmp_path):
    command = ["touch", str(tmp_path / "ran")]
    for name in ("subprocess:Popen", "os:system", "this:s", "decimal:Decimal"):
        assert restore(command, [(name, [""])]) == command
    assert not (tmp_path / "ran").exists()


def test_a_cycle_and_a_value_that_repeats_its_parts_are_left_to_the_snapshot():
    cycle, repeated = [], [1]
    cycle.append(cycle)
    for _ in range(60):
        repeated = [repeated, repeated]
    for value in (cycle, repeated):
        plain, types = flatten(value)
        assert plain is value and types == []


def test_a_returned_message_and_its_text_are_both_the_answer():
    message = AIMessage("Hi")
    assert returned_answer([message.text, {"last": message}]) == ["Hi", {"last": "Hi"}]
