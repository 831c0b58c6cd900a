import json
import re
from datetime import date

import phonenumbers
import pytest
from faker import Faker
from stdnum import iban, luhn
from stdnum.pl import nip, pesel
from stdnum.tr import tckimlik
from stdnum.us import ssn

from backtrail.evals.anonymize.anonymizer import Anonymizer
from backtrail.privacy.detect.inflection import declensions
from backtrail.privacy.masker import Masker
from backtrail.settings import Privacy


def disguised(value, secret=b"one", run="a", privacy=None):
    anonymizer, snapshot = (
        Anonymizer(Masker(secret, privacy or Privacy()), secret, run),
        json.dumps(value).encode(),
    )
    anonymizer.learn(snapshot)
    anonymizer.finish_learning((), (), ())
    return anonymizer.given(snapshot)


@pytest.mark.parametrize(
    ("locale", "maker", "key", "is_valid"),
    [
        *(
            (locale, "iban", "iban", iban.is_valid)
            for locale in ("pl_PL", "de_DE", "tr_TR", "en_GB", "es_ES")
        ),
        ("en_US", "credit_card_number", "card_number", luhn.is_valid),
        ("pl_PL", "pesel", "pesel", pesel.is_valid),
        ("pl_PL", "nip", "nip", nip.is_valid),
        ("tr_TR", "ssn", "tcKimlikNo", tckimlik.is_valid),
        ("en_US", "ssn", "ssn", ssn.is_valid),
    ],
)
def test_a_number_keeps_its_shape_and_its_checksum(locale, maker, key, is_valid):
    fake = Faker(locale)
    fake.seed_instance(1)
    for real in (getattr(fake, maker)() for _ in range(20)):
        made = disguised({key: real})[key]
        assert made != real
        assert (len(made), is_valid(made)) == (len(real), is_valid(real))


def test_an_invalid_number_stays_invalid():
    made = disguised({"iban": "PL61109010140000071219812875"})["iban"]
    assert made != "PL61109010140000071219812875"
    assert not iban.is_valid(made)


@pytest.mark.parametrize(
    "real", ["+48 601 234 987", "+1 (415) 867-5309", "+90 532 123 45 67", "+44 7400 123456"]
)
def test_a_phone_number_stays_valid(real):
    made = disguised({"phone": real})["phone"]
    assert made != real
    assert re.sub(r"\d", "0", made) == re.sub(r"\d", "0", real)
    assert phonenumbers.is_valid_number(phonenumbers.parse(made))


def test_other_spellings_get_the_same_stand_in():
    spaced = "PL61 1090 1014 0000 0712 1981 2874"
    made = disguised(
        {
            "iban": spaced,
            "email": "ola@firma.pl",
            "phone": "+48 601 234 987",
            "inner": json.dumps(
                {"a": spaced.replace(" ", ""), "b": spaced[2:], "c": "OLA@FIRMA.PL", "d": "601-234-987"}
            ),
            "link": "/find?mail=ola%40firma.pl&x=1",
        }
    )
    assert json.loads(made["inner"]) == {
        "a": made["iban"].replace(" ", ""),
        "b": made["iban"][2:],
        "c": made["email"].upper(),
        "d": made["phone"][4:].replace(" ", "-"),
    }
    assert made["link"] == f"/find?mail={made['email'].replace('@', '%40')}&x=1"


def test_a_birth_date_agrees_with_its_spellings_and_its_pesel():
    made = disguised({"dob": "1944-05-14", "pesel": "44051401359", "text": "14.05.1944 or May 14th, 1944"})
    day = date.fromisoformat(made["dob"])
    assert day != date(1944, 5, 14)
    assert pesel.get_birth_date(made["pesel"]) == day
    assert made["text"] == f"{day:%d.%m.%Y} or {day:%B} {day.day}th, 1944"


def test_a_name_is_the_same_in_part_inflected_and_inside_an_id():
    text = "Anna Kowalska pisze. List od Anny Kowalskiej. KOWALSKA, anna_kowalska_12"
    made = disguised({"first_name": "Anna", "last_name": "Kowalska", "text": text})
    first, last = made["first_name"], made["last_name"]
    of_her = " ".join(declensions(word.lower())[0].capitalize() for word in (first, last))
    assert last.endswith("ska")
    assert (
        made["text"]
        == f"{first} {last} pisze. List od {of_her}. {last.upper()}, {first.lower()}_{last.lower()}_12"
    )


def test_many_people_stay_apart():
    fake = Faker(["en_US", "pl_PL", "tr_TR", "ru_RU", "ja_JP"])
    fake.seed_instance(2)
    real = [{"last_name": fake.last_name(), "email": fake.email()} for _ in range(400)]
    made = disguised(real)
    for field in ("last_name", "email"):
        before, after = ({row[field] for row in rows} for rows in (real, made))
        assert len(after) >= 0.99 * len(before)  # but for two spellings of one name
        assert not before & after


def test_stand_ins_depend_on_the_key_and_on_the_run():
    real = {"email": "ola@firma.pl", "pesel": "44051401359"}
    assert disguised(real) == disguised(real)
    for other in (disguised(real, secret=b"two"), disguised(real, run="b")):
        assert not set(other.values()) & set(disguised(real).values())


def test_the_users_own_kinds_keep_their_shape_and_type():
    privacy = Privacy(keys=("salary",), patterns={"staff": r"EMP-\d{6}"})
    made = disguised({"who": "see EMP-204817", "salary": 8120.5, "password": 12345678}, privacy=privacy)
    assert re.fullmatch(r"see EMP-(?!204817)\d{6}", made["who"])
    assert type(made["salary"]) is float
    assert made["salary"] != 8120.5


def test_escapes_inside_a_value_survive():
    made = disguised({"inner": json.dumps({"address": 'ul. Żółta 12\n"Dom Łucji"', "pesel": 44051401359})})
    inner = json.loads(made["inner"])
    assert re.fullmatch(r'ul\. [A-Z]\w+ \d\d\n"[A-Z]\w+ [A-Z]\w+"', inner["address"], re.ASCII)
    assert type(inner["pesel"]) is int


def test_what_the_code_has_of_its_own_is_blank_even_after_a_tool_echoes_it():
    anonymizer = Anonymizer(Masker(b"one", Privacy()), b"one", "a")
    person, own = b'{"first_name":"Mia","last_name":"Li"}', b'"boss@firma.pl"'
    anonymizer.learn(person)
    anonymizer.learn(own)
    anonymizer.finish_learning((), (), ())
    anonymizer.given(person)

    assert anonymizer.made(own) == "<email:any>"
    assert anonymizer.given(own).endswith("@example.com")
    assert anonymizer.made(b'"Sent for LI to boss@firma.pl"') == "Sent for <private:any> to <email:any>"


def test_a_private_amount_or_date_has_one_stand_in_however_it_is_written():
    record = {"pay": 84500, "start": "2021-11-04", "said": "It is $84,500.00 from November 4, 2021."}
    made = disguised(record, privacy=Privacy(keys=("pay", "start")))
    start = date.fromisoformat(made["start"])
    assert made["pay"] != 84500 and start != date(2021, 11, 4)
    assert made["said"] == f"It is ${made['pay']:,}.00 from {start:%B %d, %Y}."


def test_a_private_value_that_runs_over_two_strings_leaves_valid_json():
    made = disguised(
        {"note": "zorvax, quillon", "parts": ["zorvax", "quillon"]}, privacy=Privacy(keys=("note",))
    )
    assert made["parts"] == ["<private:any>"] * 2


def test_a_private_flag_becomes_null_and_an_amount_keeps_one_stand_in():
    real = {"own": {"flags": [True, False], "pay": "$85,250.00"}, "said": "You earn $85,250."}
    made = disguised(real, privacy=Privacy(keys=("own",)))
    assert made["own"]["flags"] == [None, None]
    assert made["said"] == f"You earn {made['own']['pay'].removesuffix('.00')}." != real["said"]


def test_an_ambiguous_birth_date_is_read_as_its_other_spelling_says():
    made = disguised({"said": "It is 04/11/1990", "dob": "1990-04-11"})
    assert made["said"] == f"It is {date.fromisoformat(made['dob']):%m/%d/%Y}"
