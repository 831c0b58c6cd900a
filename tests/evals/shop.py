"""An agent that validates what it is given, as a real one would. Tests copy this file and edit the copy."""

import json
import re
from datetime import date
from pathlib import Path

import phonenumbers
from stdnum import iban, luhn
from stdnum.pl import pesel

import backtrail

PEOPLE = [
    ("Anna", "Kowalska", "Anny Kowalskiej"),
    ("Łukasz", "Wiśniewski", "Łukasza Wiśniewskiego"),
    ("Mehmet", "Yılmaz", "Mehmet Yılmaz'ın"),
    ("Mia", "Hernandez", "Mia Hernandez's"),
    ("Grzegorz", "Nowak", "Grzegorza Nowaka"),
]
API_KEY = "sk-proj-Zq81LmN4vX7tR2bK9wYc3HdF6sJa0PeU5gTi"
CONTRACT = "The discount for the northern warehouse is seventeen percent until the merger closes."


def person(number):
    first, last, inflected = PEOPLE[number % len(PEOPLE)]
    return {
        "first_name": first,
        "last_name": last,
        "login": f"{first}_{last}_77".lower(),
        "note": f"To konto {inflected}.",
        "email": f"K.Klient{number}@Firma-Testowa.pl",
        "phone": "+48 601 234 987",
        "iban": "PL61 1090 1014 0000 0712 1981 2874",
        "card": "4556 7375 8689 9855",
        "pesel": 44051401359,
        "date_of_birth": "1990-07-15",
        "address": {"street": "ul. Kasztanowa 127", "city": "Bydgoszcz", "zip": "85-605"},
        "history": "x" * 600,
        "locker": "QWZX-7781-KK",
        "api_key": API_KEY,
    }


@backtrail.tool(effect="read", mask=("locker",))
def customer(number: int, email: str) -> dict:
    backtrail.sensitive("Project Bluebird")
    return person(number) | {"team": "Project Bluebird"}


@backtrail.tool(effect="read", confidential=True)
def contract() -> str:
    return CONTRACT


@backtrail.tool(effect="irreversible")
def refund(account: str, to: str, copy: str, key: str) -> str:
    with Path("refunds.log").open("a") as log:
        log.write("paid\n")
    return "R-1"


@backtrail.model
def write(messages: list, model: str = "small") -> str:
    facts = json.loads(messages[-1]["content"])
    return f"Dear {facts['name']}, we {'cannot help' if model == 'rude' else 'have refunded you'}."


@backtrail.run("shop")
def shop(number: int, message: str) -> dict:
    email = re.search(r"\S+@\S+\w", message)[0]
    who = customer(number, email.lower())
    assert who["email"] == email and f"{who['first_name']} {who['last_name']}" in message
    assert iban.is_valid(who["iban"]) and luhn.is_valid(who["card"].replace(" ", ""))
    assert type(who["pesel"]) is int and pesel.is_valid(str(who["pesel"]))
    assert phonenumbers.is_valid_number(phonenumbers.parse(who["phone"]))
    assert who["login"] == f"{who['first_name']}_{who['last_name']}_77".lower()
    assert date.fromisoformat(who["date_of_birth"]).year == 1990
    contract()
    refund(who["iban"].replace(" ", ""), email, "ksiegowa.zofia@sklep-testowy.pl", who["api_key"])
    letter = write([{"role": "user", "content": json.dumps({"name": who["first_name"]})}])
    backtrail.score("polite", int("refunded" in letter), of=1)
    return {
        "letter": letter,
        "shout": who["last_name"].upper(),
        "paid_to": f"card ending {who['card'][-4:]}",
        "town": f"Sent via {who['address']['city']}",
    }


if __name__ == "__main__":
    for number in range(10):
        one = person(number)
        shop(
            number,
            f"I am {one['first_name']} {one['last_name']}, write to {one['email']} or call 601-234-987.",
        )
