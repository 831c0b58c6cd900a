"""Stands in for a bank, a ledger, a shop and a mail server. The same question always gets the same data."""

from collections.abc import Callable
from datetime import date
from random import Random
from typing import TypedDict

PAYMENT_CATEGORIES = {
    "Account fee": "fees",
    "Card terminal fee": "fees",
    "Monthly salaries": "payroll",
    "Overtime pay": "payroll",
    "Social insurance": "tax",
    "VAT advance": "tax",
    "Warehouse rent": "rent",
    "Office rent": "rent",
    "Returned goods": "refund",
    "Chargeback": "refund",
    "Cardboard boxes": "supplier",
    "Courier invoice": "supplier",
    "Printer paper": "supplier",
}

# Recording the demo replaces this with something that moves its clock.
pass_time: Callable[[float], None] = lambda seconds: None  # noqa: E731


class Entry(TypedDict):
    id: str
    day: str
    amount: float


class Statement(TypedDict):
    day: str
    payments: int
    total: float
    unlabelled: list[str]


def take(seconds: float, seed: object) -> None:
    pass_time(seconds * Random(str(seed)).uniform(0.85, 1.15))


def ledger(day: date) -> list[Entry]:
    chance = Random(day.toordinal())
    return [
        Entry(id=f"TX-{day:%m%d}-{place:04}", day=day.isoformat(), amount=chance.randrange(500, 9000) / 100)
        for place in range(chance.randrange(1120, 1180))
    ]


def statement(day: date) -> Statement:
    entries = ledger(day)
    total = round(sum(entry["amount"] for entry in entries), 2)
    return Statement(
        day=day.isoformat(), payments=len(entries), total=total, unlabelled=list(PAYMENT_CATEGORIES)
    )


def order(number: str) -> dict[str, str] | None:
    """Numbers from ZAM-9000 up do not exist."""
    if not (number.startswith("ZAM-") and number[4:].isdecimal()) or int(number[4:]) >= 9000:
        return None
    return {"order": number, "status": Random(number).choice(["shipped", "delivered", "being packed"])}


def orders_of(customer: str) -> list[str]:
    chance = Random(customer)
    return [f"ZAM-{chance.randrange(1000, 9000)}" for _ in range(chance.randint(1, 3))]
