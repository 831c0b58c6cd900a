"""The nightly job that checks yesterday's ledger against the bank's statement."""

import json
from datetime import UTC, date, datetime, timedelta

import backtrail

from . import world
from .scripted import ask

VERSION = "1.5.0"


@backtrail.tool(effect="read")
def read_bank_file(day: date) -> world.Statement:
    world.take(2.2, day)
    return world.statement(day)


@backtrail.tool(effect="read")
def list_transactions(start: date, end: date) -> list[world.Entry]:
    """Both days are included."""
    days = [start + timedelta(days=ahead) for ahead in range((end - start).days + 1)]
    world.take(1.9 * len(days), end)
    return [entry for day in days for entry in world.ledger(day)]


@backtrail.step("fetch")
def fetch(day: date) -> tuple[world.Statement, list[world.Entry]]:
    return read_bank_file(day), list_transactions(start=day - timedelta(days=1), end=day)


@backtrail.run("reconcile", trigger="schedule", version=VERSION, limits=backtrail.Limits(turns=12, cost=0.50))
def reconcile() -> str:
    statement, entries = fetch(datetime.now(UTC).date() - timedelta(days=1))

    with backtrail.step("match"):
        world.take(0.4, len(entries))
        result = {
            "matched": statement["payments"],
            "unmatched": len(entries) - statement["payments"],
            "difference": round(sum(entry["amount"] for entry in entries) - statement["total"], 2),
        }

    with backtrail.step("classify"):
        payments = statement["unlabelled"]
        labels = json.loads(_ask(backtrail.prompt("classify", "v6"), payments))
        known = [world.PAYMENT_CATEGORIES[payment] for payment in payments]
        backtrail.score("correct", sum(map(str.__eq__, known, labels)), of=len(known))

    with backtrail.step("summarise"):
        return _ask(backtrail.prompt("summarise", "v2"), result)


def _ask(prompt: str, given: object) -> str:
    return ask([{"role": "system", "content": prompt}, {"role": "user", "content": json.dumps(given)}])
