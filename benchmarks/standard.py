"""The content of benchmark runs, from the standard library alone, so that every peer can use it."""

import random
from typing import NamedTuple

SPANS_PER_RUN = 10
MODEL = "gpt-4o-mini"
_SENTENCES = (
    "Please check the status of the {thing} before the courier leaves the {place}.",
    "The {thing} was {state} at the {place}, so the customer may ask for a refund.",
    "If the {thing} is {state}, say when it should arrive and what the policy allows.",
    "We have no record that the {thing} left the {place} as planned.",
    "A {state} {thing} goes back to the {place} and the balance is corrected.",
    "Do not promise a date for the {thing} unless the {place} has confirmed it.",
)
_WORDS = {
    "thing": [
        "order",
        "parcel",
        "invoice",
        "refund",
        "payment",
        "item",
        "label",
        "pallet",
        "shipment",
        "voucher",
    ],
    "place": ["warehouse", "depot", "shop", "terminal", "office", "locker"],
    "state": ["delayed", "shipped", "returned", "damaged", "packed", "missing", "scanned"],
}


class Step(NamedTuple):
    messages: list[dict]  # 2 KB
    answer: str
    order: str
    reply: dict  # 1 KB


def prose(characters):
    text = ""
    while len(text) < characters:
        text += random.choice(_SENTENCES).format(
            **{key: random.choice(words) for key, words in _WORDS.items()}
        )
        text += " "
    return text[:characters].rpartition(" ")[0]


def standard_run():
    """Three steps, different every time, with an email address in each model input and tool reply."""
    email = f"customer{random.randrange(10**9)}@example.com"
    return [_step(email, f"ZAM-{random.randrange(10**4):04}") for _ in range(3)]


def _step(email, order):
    question = f"I am {email} and ask about {order}. {prose(940)}"
    reply = {"order": order, "email": email, "total": random.randrange(10**5) / 100, "history": prose(920)}
    return Step(
        [{"role": "system", "content": prose(950)}, {"role": "user", "content": question}],
        prose(150),
        order,
        reply,
    )
