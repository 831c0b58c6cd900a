import json

import pytest

from backtrail.privacy.masker import Masker
from backtrail.settings import Privacy
from tests.privacy.masks import kinds, masked, sealed

KEYS = {
    "email": "email E-Mail user_email emailAddress customeremail eposta e_posta adres_email",
    "phone": "phone phoneNumber PHONE_NO tel telefon numer_telefonu cep_telefonu telefonNumarası",
    "address": "address address1 billingAddress street zip adres ADRES adres_dostawy ulica teslimat_adresi",
    "pesel": "pesel PESEL nr_pesel numerPesel",
    "tckn": "tcKimlikNo TC_KİMLİK_NO tckn kimlik_no",
    "card": "karta card_number cardNumber creditCard kart_no",
    "iban": "iban IBAN numer_konta bank_account",
    "secret": "token access_token apiKey X-Api-Key password hasło şifre Authorization Set-Cookie "
    "client_secret server_password service_api_key",
    "birth_date": "dob date_of_birth birthDate data_urodzenia doğumTarihi",
    "ssn": "ssn social_security_number",
    "passport": "passport passport_number nr_paszportu",
    "name": "agent_first_name first_name lastName FULL_NAME surname customer_name "
    "imię nazwisko NAZWISKO_KLIENTA soyad soyadı "
    "adSoyad passenger_names account_holder_name",
}


@pytest.mark.parametrize(
    ("kind", "key"), [(kind, key) for kind, keys in KEYS.items() for key in keys.split()]
)
def test_any_value_under_a_personal_key_goes(kind, key):
    assert kinds({key: "qzx vw", "n": 1}) == {key: f"<{kind}>", "n": 1}


@pytest.mark.parametrize(
    "record",
    [
        {
            "max_tokens": 512,
            "token_count": 17,
            "total_tokens": 40,
            "token_type": "opaque",
            "tokenizer": "bpe",
        },
        {
            "author": "system",
            "session_id": "s-8f3a2b",
            "next_page_token": "CiAKGjBp",
            "user_id": "mia_li_3668",
        },
        {"name": "get_weather", "arguments": {"city": "Paris"}},
        {"function": {"name": "Search"}, "tool_name": "Calculator", "model_name": "gpt-4o-2024-08-06"},
        {"name": "Espresso Machine"},
        {"product": {"name": "Sony Bravia", "sku": "KD-55"}, "user_id": 7},
        {"name": "Laptop Dell XPS 13"},
        {"text": "w ciągu 14 dni od 2026-09-21, dowód wpłaty z 2026", "city_name": "Austin"},
        {"name": "Kubek ceramiczny"},
        {"order": "ZAM-9999", "client": "KL-0012", "invoice": "FV/2026/61301", "serial": "SER-90071523179"},
        {"id": "123e4567-e89b-12d3-a456-426614174000", "key": "a0c1befb25f4a735d03b1637-4922371582880532"},
        {"day": "2026-09-21", "at": "2026-09-21 02:00:00", "amount": 1234567.89, "sum": "123 456 789 zł"},
        {"s": 1790000000, "ms": 1790000000123, "ns": 1790000000123456789, "p": 0.4111111111111111},
        {"number": "12345678901", "as_number": 90071523170, "card": "visa"},
        {"email_subject": "Hello", "email_verified": True, "ip_address": "10.0.0.1", "address_id": 12},
        {"payment_methods": {"credit_card_4421486": {"id": "credit_card_4421486", "last_four": "7447"}}},
        {"email": None, "phone": "", "password": "***"},
        {"properties": {"email": {"type": "string"}, "address": {"type": "object", "required": ["street"]}}},
        {"content": "What is your name:", "role": "assistant"},
        {"content": "Passengers: Each has a seat. Give the first name, last name, and birth date.\nOK"},
        {"code": "token = get_token()\npassword = os.environ['DB']\nclient = OpenAI()"},
    ],
)
def test_look_alikes_stay_readable(record):
    assert masked(record) == record


@pytest.mark.parametrize(
    "record",
    [
        {"name": "Anna"},
        {"name": "jan kowalski"},
        {"name": "KOWALSKI, JAN"},
        {"name": "Grace Brown"},
        {"name": "Tafadzwa Zhaksybekov"},
        {"name": "Tafadzwa Rock"},
        {"name": "Dr. Ludwig van der Qzx"},
        {"name": "Олена Коваленко"},
        {"name": "王伟"},
        {"name": "Qzxv", "email": None},
        {"name": "Tafadzwa Zhaksybekov", "items": []},
    ],
)
def test_a_bare_name_key_goes_when_it_holds_a_person(record):
    assert kinds(record)["name"] == "<name>"
    assert kinds({"customer": record})["customer"]["name"] == "<name>"


def test_all_under_a_personal_key_goes_and_stays_json():
    value = {
        "pesel": 12345,
        "phones": ["1234567", 7654321],
        "name": {"first": "Qzx", "last": "Vwk"},
        "address": {"lines": ["Qzx 5"], "city": "Łódź", "geo": {"lat": -52.2}, "country": "PL"},
        "email": {"subject": "Hello"},
    }
    assert kinds(value) == {
        "pesel": "<pesel>",
        "phones": ["<phone>", "<phone>"],
        "name": {"first": "<name>", "last": "<name>"},
        "address": {
            "lines": ["<address>"],
            "city": "<address>",
            "geo": {"lat": "<address>"},
            "country": "PL",
        },
        "email": {"subject": "Hello"},
    }


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_json_in_json_is_masked_and_still_opens(depth):
    value = {"imię": 'Q"z\\', "pesel": 12345, "adres": ["a\nb"], "order": "ZAM-1"}
    for _ in range(depth):
        value = json.dumps(value)
    result = kinds(value)
    for _ in range(depth):
        result = json.loads(result)
    assert result == {"imię": "<name>", "pesel": "<pesel>", "adres": ["<address>"], "order": "ZAM-1"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Customer(email='a', name='Qzx Vwk', id=5)", "Customer(email='<email>', name='<name>', id=5)"),
        ("{'surname': \"O'Qzx\", 'n': 1}", "{'surname': \"<name>\", 'n': 1}"),
        ("first_name=Qzx phone=5550187 order=77", "first_name=<name> phone=<phone> order=77"),
        ("/find?last_name=Qzx&token=ab12&page=2", "/find?last_name=<name>&token=<secret>&page=2"),
        ("Nazwisko i imię: Qzx Vwk\nAdres: Qzx 5, Łódź\nOK", "Nazwisko i imię: <name>\nAdres: <address>\nOK"),
        ("- **Date of Birth:** April 5, 1990", "- **Date of Birth:** <birth_date>"),
        ("<surname>Qzx</surname>", "<surname><name></surname>"),
        ('{"surname": "Qzx", "phone": "55501', '{"surname": "<name>", "phone": "<phone>'),
        (
            'id,surname,tel\n1,Qzx,55501\n2,"V, W",55602\n\nok',
            'id,surname,tel\n1,<name>,<phone>\n2,"<name>",<phone>\n\nok',
        ),
        ('"id";"surname"\r\n"1";"Qzx"', '"id";"surname"\r\n"1";"<name>"'),
        ("| Name | Tel |\n|--|--|\n| Qzx | 55501 |", "| Name | Tel |\n|--|--|\n| <name> | <phone> |"),
        ("Surname | Qzx\nPhone | 5550187", "Surname | <name>\nPhone | <phone>"),
    ],
)
def test_keys_in_text(text, expected):
    assert kinds(text) == expected


def test_keys_that_stand_apart_from_their_values():
    value = [
        {"name": "DB_PASSWORD", "value": "qz"},
        [["id", "surname"], [1, "Qzx"], [2, None], [3, "Vwk"]],
        json.dumps({"columns": ["tel", "n"], "rows": [[55501, "a, b"], ["55602", "c"]]}),
        {"token": "Hello", "logprob": -0.1},
    ]
    assert kinds(value) == [
        {"name": "DB_PASSWORD", "value": "<secret>"},
        [["id", "surname"], [1, "<name>"], [2, None], [3, "<name>"]],
        '{"columns": ["tel", "n"], "rows": [["<phone>", "a, b"], ["<phone>", "c"]]}',
        value[-1],
    ]


def test_a_tool_names_further_keys():
    value = {"badgeNo": 17, "note": {"id": "x", "more": ["y"]}, "other": "z"}
    expected = {"badgeNo": "<private>", "note": {"id": "<private>", "more": ["<private>"]}, "other": "z"}
    assert kinds(value, keys=("badge_no", "note")) == expected
    assert masked(value) == value


def test_settings_add_keys_and_patterns():
    masker = Masker(b"test", Privacy(keys=("q",), patterns={"Policy No": r"^POL-\d+$|żółw.*", "n": "777"}))
    value = {"q": "a", "faq": "b", "p": "POL-1", "t": "a POL-1 i żółw b", "n": [17771, 2]}
    assert kinds(value, masker=masker) == {
        "q": "<private>",
        "faq": "b",
        "p": "<policy_no>",
        "t": "a POL-1 i <policy_no>",
        "n": ["<n>", 2],
    }


def test_settings_except_keys_and_values_but_no_credential():
    masker = Masker(b"test", Privacy(allow_keys=("address",), allow_values=("*@Firma.pl", "Anna Nowak")))
    value = {"address": "a@b.pl", "email": "help@firma.pl", "t": "Anna Nowak, c@d.pl", "home_address": "x"}
    assert kinds(value, masker=masker) == value | {"t": "Anna Nowak, <email>", "home_address": "<address>"}
    for key in ("sk-abc123def456ghi", "postgres://app:hunter2@db/x"):
        assert "<secret:" in sealed({"address": key}, masker=masker)["address"]


@pytest.mark.parametrize("value", ["acromegaly", "Type 2 diabetes"])
def test_a_named_key_masks_the_second_of_a_pair_and_the_column_below_it(value):
    assert kinds([("diagnosis", value)], keys=("diagnosis",)) == [["diagnosis", "<private>"]]
    assert kinds([["diagnosis", "ward"], [value, "B"]], keys=("diagnosis",))[1] == ["<private>", "B"]


@pytest.mark.parametrize(
    "reply",
    [
        {"email": ["This field is required."], "password": ["Too short", "Must contain at least 1 digit."]},
        {"errors": {"first_name": "can't be blank", "phone": "is not a valid number"}},
        "ValidationError({'password': ['This password is too common.']})",
    ],
)
def test_a_forms_complaints_about_personal_fields_stay_readable(reply):
    assert masked(reply) == reply


@pytest.mark.parametrize(
    "reply",
    [
        {"password": "too long to remember"},
        {"errors": {"password": "zorvax9 is too short"}},
        {"password": ["correct horse battery staple"]},
    ],
)
def test_a_password_that_reads_like_a_complaint_is_masked(reply):
    assert "<secret>" in json.dumps(kinds(reply))


@pytest.mark.parametrize(
    "record",
    [
        {"prior_authorization": "approved", "credentials": "include", "token": "USDC"},
        {"authorization": {"status": "declined", "code": "insufficient_funds", "amount": 12999}},
        {"password": {"type": "string", "minLength": 8}, "email": "not provided"},
    ],
)
def test_a_status_under_a_word_for_a_credential_stays_readable(record):
    assert masked(record) == sealed(record) == record


@pytest.mark.parametrize(
    "record",
    [
        {"password": "approved"},
        {"password": "{AR6FpWn66sCmy}"},
        {"authorization": {"code": "x7Kq92mZpT"}},
        {"token": {"value": "wren"}},
    ],
)
def test_a_credential_that_stands_where_a_status_or_a_variable_might_is_masked(record):
    assert "<secret>" in json.dumps(kinds(record))


@pytest.mark.parametrize("as_text", [dict, json.dumps])
def test_a_schema_of_private_fields_stays_readable_but_their_records_do_not(as_text):
    fields = {
        "pay": {"title": "Pay", "type": "number"},
        "illness": {"description": "What was found", "anyOf": [{"type": "string"}, {"type": "null"}]},
    }
    schema = as_text({"properties": fields, "required": ["pay", "illness"]})
    assert masked(schema, keys=("pay", "illness")) == schema
    record = {"illness": {"type": "chronic", "title": "Gout"}}
    assert kinds(record, keys=("illness",)) == {"illness": {"type": "<private>", "title": "<private>"}}
