import html
import json
import random
import re
import shlex
import string
from urllib.parse import quote, quote_plus

import pytest

from backtrail.privacy import confidential, known_values
from backtrail.privacy.known_values import KnownValues
from backtrail.trace.values import encode
from tests.privacy.masks import MASKER, is_found_by, kinds, masked, outline, scanned, sealed

ESCAPINGS = [
    str,
    json.dumps,
    repr,
    ascii,
    quote,
    quote_plus,
    html.escape,
    lambda v: json.dumps(json.dumps(v)),
]
MEMO = 'The merger with "Żubr" closes on Friday.\nNobody outside the board may know.'


def knowing(value):
    known = KnownValues()
    scanned(value, known)
    return known


def withholding(value):
    known = KnownValues()
    known.withhold(encode(value))
    return known


@pytest.mark.parametrize(
    ("known", "text", "expected"),
    [
        ({"nazwisko": "Qzxska"}, "qzxska, dla Qzxskiej, z Qzxską", "<name>, dla <name>, z <name>"),
        ({"nazwisko": "Qzxek"}, "o Qzxku i Qzxkowi", "o <name> i <name>"),
        ({"soyad": "Qzışık"}, "QZIŞIK, Qzışık'ın, Qzisika", "<name>, <name>'ın, <name>"),
        ({"first_name": "Mia", "last_name": "Li"}, "mia li: Li, Lie, MIA", "<name>: <name>, Lie, MIA"),
        ({"first_name": "Mia", "last_name": "Li"}, "mia_li_3668 mia-li-3668", "mia_li_3668 <name>-3668"),
        (
            {"full_name": "Qzxa Wvuska"},
            "Qzxa_Wvuska_cv.pdf wvuska_qzxa.pdf",
            "<name>_cv.pdf <name>.pdf",
        ),
        ({"full_name": "Qzxa Wvuska"}, "QzxaWvuska.pdf @qzxawvuska", "<name>.pdf @<name>"),
        (
            {"full_name": "Mark Baker"},
            "mark-baker.pdf mark_baker_cv mark_read",
            "<name>.pdf <name>_cv mark_read",
        ),
        ({"password": "plum-otter-qzx-91-wvu"}, "got plum-otter-qzx-9...", "got <secret>..."),
        ({"password": "international2024"}, "an international fare", "an international fare"),
        ({"password": "admin"}, "try admin in admin_login", "try <secret> in admin_login"),
        ({"password": "tiger"}, "I typed tiger", "I typed <secret>"),
        ({"password": "vT7qzx-Lm2Rb9wKd4Hs8Nc3Yf"}, "got vT7qzx-Lm2Rb9wKd4Hs8Nc...", "got <secret>..."),
        ({"first_name": "May"}, "May may fly on May 20", "<name> may fly on May 20"),
        ({"full_name": "王伟"}, "我是王伟的", "我是<name>的"),
        ({"dob": "1990-04-05"}, "April 5th, 1990 or 05.04.1990", "<birth_date> or <birth_date>"),
        ({"phone": "+48 510 070 905"}, "510070905, 15100709051", "<phone>, 15100709051"),
        ({"address": {"line": "9 Qzx", "city": "Austin"}}, "9 Qzx in Austin", "<address> in Austin"),
        ({"password": "hunter2"}, "it was hunter2!", "it was <secret>!"),
    ],
)
def test_a_value_found_once_goes_wherever_it_returns(known, text, expected):
    assert kinds(text, knowing(known)) == expected


def test_a_scan_is_masked_anew_for_each_memory_and_after_it_learns():
    mine, other = knowing({"surname": "Vwk"}), KnownValues()
    scan = scanned("ask qzxv", mine)
    assert MASKER.mask(scan, mine).json is scan.snapshot
    scanned({"surname": "Qzxv"}, mine)
    assert b"qzxv" not in MASKER.mask(scan, mine).json
    assert MASKER.mask(scan, other).json is scan.snapshot


@pytest.mark.parametrize("escape", ESCAPINGS)
def test_a_sensitive_value_goes_in_any_escaping(escape):
    known = KnownValues()
    known.add_sensitive(['Żu"br 7\nvwkq', ""])
    result = masked(f"before {escape('Żu' + chr(34) + 'br 7' + chr(10) + 'vwkq')} after", known)
    assert result.startswith("before ") and result.endswith(" after")
    assert "br" not in outline(result) and "vwkq" not in result


def test_a_sensitive_number_goes_and_the_vault_keeps_it():
    known = KnownValues()
    known.add_sensitive(["42"])
    assert kinds([42, "42 of 420"], known) == ["<private>", "<private> of 420"]
    assert sealed([42], known) == [42]
    assert MASKER.handles.of_typed("42")[0] in MASKER.text("is 42", known)[1]


@pytest.mark.parametrize("escape", ESCAPINGS)
@pytest.mark.parametrize("result_of", [masked, sealed])
def test_confidential_text_is_withheld_in_any_escaping(escape, result_of):
    result = outline(result_of({"role": "tool", "content": escape(MEMO)}, withholding(MEMO)))
    assert result["role"] == "tool"
    assert not any(word in result["content"] for word in ("merger", "ubr", "Friday", "board", "know"))


def test_confidential_text_is_withheld_when_quoted_in_part():
    known = withholding({"memo": MEMO, "code": "see BLUE7731 there or here", "illness": "asthma", "age": 42})
    assert (
        kinds("It CLOSES ON FRIDAY, nobody said. On Friday?", known) == "It <confidential> said. On Friday?"
    )
    assert kinds("blue7731 has asthma, 42 times", known) == "<confidential> has <confidential>, 42 times"
    assert kinds([{"age": 42}, "{'age': 42}"], known) == [
        {"age": "<confidential>"},
        "{'age': <confidential>}",
    ]


@pytest.mark.parametrize(
    ("secret", "said"),
    [
        ("We agreed on $2,750,000 with them", "2,750,000"),
        ("We agreed on 2 750 000 PLN with them", "2750000"),
        ("We agreed on 48.312.977,15 with them", "48,312,977"),
        ("| CFO | $412,500 |\n| CTO | $398,000 |", "412,500"),
        ({"salary": 187345}, "187,345"),
        ({"bonus": 1249.5}, "1,249.50"),
        ({"bonus": 9250}, "9,250"),
        ({"leaves": "2027-03-15"}, "March 15, 2027"),
        ("The deal is PX-4471 as of now", "PX-4471"),
        ("Wire it to 4471-9920-1183 at once", "4471-9920-1183"),
    ],
)
def test_a_confidential_figure_is_withheld_with_any_separators(secret, said):
    assert kinds(f"It is {said}, yes.", withholding(secret)) == "It is <confidential>, yes."


def test_a_confidential_text_takes_no_dates_or_small_numbers_from_other_texts():
    known = withholding({"year": 2027, "memo": "Sign on 2027-01-04 or 4/1/2027 for 1,200 on a 24-hour basis"})
    other = "Due 2027-01-04 (4/1/2027): 1,200 units, 24-hour delivery"
    assert kinds([other, {"year": 2027}], known) == [other, {"year": "<confidential>"}]


@pytest.mark.parametrize("found", [{"ssn": "536-90-4399"}, "Mine is 536-90-4399", {"ssn": "536904399"}])
@pytest.mark.parametrize("again", ["536904399", "536 90 4399", "536.904.399"])
def test_an_identity_number_is_found_again_in_any_grouping(found, again):
    assert kinds(f"check {again} and 536904398", knowing(found)) == "check <ssn> and 536904398"


@pytest.mark.parametrize(
    ("found", "again"),
    [
        ({"own": "type_2_diabetes"}, "Type 2 Diabetes"),
        ({"own": "major depressive disorder"}, "Major depressive** disorder"),
        ({"own": "post-traumatic stress"}, "post traumatic stress"),
        ({"own": "MRN-00482913"}, "MRN 00482913"),
        *(({"own": 84500}, amount) for amount in ("84 500", "84.500", "84.500,00")),
        ({"own": "$85,250.00"}, "85,250"),
        ({"own": "85,250.00 EUR"}, "85250"),
        ({"own": 249.9}, "249.90"),
        ({"zip": "62704"}, "62704"),
        ({"address": "12 Elm Street, Austin, TX 78701-1234"}, "78701"),
        ({"address": "10 Downing Street London SW1A 2AA"}, "SW1A 2AA"),
        ({"own": "7712.50"}, "7712.5"),
        ({"own": "2025-11-04"}, "November 4, 2025"),
        *(
            ({"dob": "1984-03-07"}, day)
            for day in ("Mar. 7, 1984", "07-Mar-1984", "7th of March, 1984", "3/7/84", "7. März 1984")
        ),
        *(({"dob": "1984-03-07"}, day) for day in ("7/3/1984", "7.3.1984", "3-7-1984", "7/3/84")),
        ({"Cookie": "theme=dark; sessionid=k3j4h5g6f7d8s9a0qq"}, "k3j4h5g6f7d8s9a0qq"),
        ({"last_name": "Großquillon"}, "GROSSQUILLON"),
        ({"license_plate": "WX4821K"}, "WX 4821K"),
        ({"otp": "482913"}, "482 913"),
    ],
)
def test_a_value_is_found_as_a_model_rewrites_it(found, again):
    scanned(found, known := KnownValues(), keys=("own",))
    assert re.fullmatch(r"So: <\w+>, yes", kinds(f"So: {again}, yes", known))


@pytest.mark.parametrize(
    ("found", "again", "expected"),
    [
        ({"phone": "+14155552671"}, "whatsapp_14155552671", "whatsapp_<phone>"),
        ({"phone": "+14155552671"}, "call_4155552671_in.wav", "call_<phone>_in.wav"),
        ({"dob": "1985-03-04"}, "1985-03-04T00:00:00Z", "<birth_date>T00:00:00Z"),
        ({"password": "mangoTundra-Harborxx"}, "it ends ...ngoTundra-Harborxx", "it ends ...<secret>"),
    ],
)
def test_a_value_is_found_inside_an_id_or_without_its_start(found, again, expected):
    scanned(found, known := KnownValues())
    assert kinds(again, known) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('<r><own code="x">asthma</own></r>', '<r><own code="<private>"><private></own></r>'),
        ("own:\n- psoriasis\n- asthma\nward: 4", "own:\n- <private>\n- <private>\nward: 4"),
        ({"own": True, "paid": True}, {"own": "<private>", "paid": True}),
        ({"own": {"smokes": False}, "paid": False}, {"own": {"smokes": "<private>"}, "paid": False}),
    ],
)
def test_a_key_that_the_author_names_hides_any_shape_of_value(value, expected):
    assert kinds(value, keys=("own",)) == expected


def test_a_pseudonym_that_is_called_sensitive_replaces_no_other():
    (known := KnownValues()).add_sensitive(["<secret:0da14d9577>", "(<name:0da14d9577>)"])
    assert masked(text := "<secret:1111111111> and <private:2222222222>", known) == text


def test_a_short_code_is_not_made_of_parts_of_other_numbers():
    assert masked("14 829 131 and 482 9130", knowing({"otp": "482913"})) == "14 829 131 and 482 9130"


def test_a_house_and_its_postcode_are_found_without_their_address_but_a_town_is_not():
    known = knowing([{"address": "Hollowbrook Farm, Tadley, RG26 3XX"}, {"address": "New York, NY, 10001"}])
    shown = kinds("From Hollowbrook Farm in Tadley (RG26 3XX) to New York", known)
    assert shown == "From <address> in Tadley (<address>) to New York"


def test_a_common_status_is_confidential_only_in_its_own_record():
    record = {"status": "approved", "currency": "EUR", "memo": "Project Falcon"}
    other = {"status": "approved", "currency": "EUR", "note": "It was approved"}
    known = withholding(record)
    assert kinds(record, known) == dict.fromkeys(record, "<confidential>")
    assert sealed(other, known) == other
    assert kinds({"status": "approved"}, withholding({"status": "approved"})) == {"status": "<confidential>"}


def test_a_short_confidential_reply_is_withheld_only_as_a_whole():
    assert kinds(["yes", "yes please"], withholding("yes")) == ["<confidential>", "yes please"]


def test_a_confidential_tool_s_tiny_arguments_stay_in_the_vault():
    known, arguments = KnownValues(), {"number": 3, "signed": True, "about": "Project Falcon"}
    known.withhold(encode(arguments), arguments=True)
    assert outline(sealed(arguments, known)) == arguments | {"about": "<confidential>"}


def test_too_much_confidential_text_withholds_all_prose(monkeypatch):
    monkeypatch.setattr(confidential, "MOST_PHRASES", 5)
    value = {"role": "tool", "content": "nobody outside the board"}
    assert kinds(value, withholding(MEMO)) == {"role": "tool", "content": "<confidential>"}


def test_a_full_memory_keeps_what_is_newest_and_what_was_declared(monkeypatch):
    monkeypatch.setattr(known_values, "MOST_PATTERNS", 50)
    known = KnownValues()
    known.add_sensitive(["bluebird"])
    for number in range(1000, 1200):
        assert kinds([{"street": f"{number} qzx"}, f"{number} qzx"], known)[1] == "<address>"
    assert kinds("bluebird, 1000 qzx, 1190 qzx", known) == "<private>, 1000 qzx, <address>"


def test_a_session_takes_in_what_a_run_knew():
    run, session = withholding(MEMO), KnownValues()
    scanned({"surname": "Qzxv"}, run)
    session.absorb(run)
    assert kinds("qzxv: nobody outside the board", session) == "<name>: <confidential>"


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("anna kowalska", "Dla Anny Kowalskiej"),
        ("Jan Nowak", "z Janem Nowakiem"),
        ("Ewa Mazur", "dla Ewy Mazur"),
        ("Kowalska", "Anna Kowalska"),
        ("Anna Kowalska", "Anna Maria Kowalska"),
        ("Mia Li", {"last_name": "Li", "dob": None, "first_name": "Mia"}),
        ("Mia Li", "first_name,last_name\nAnn,Wu\nMia,Li"),
        ("48510070905", {"tel": "510070905"}),
        ("212 555 0187", "+1 (212) 555-0187"),
        ("a@b.pl", {"address": "Qzx 5, a@b.pl"}),
        ("975 sunset drive", {"street": "975 Sunset Drive"}),
        (masked("a@b.pl"), "to a@b.pl"),
    ],
)
def test_a_search_finds_what_a_person_would_type(typed, stored):
    assert is_found_by(typed, stored)


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("Anna Kowalska", "Anna Nowak i Ewa Kowalska"),
        (
            "Anna Kowalska",
            [{"first_name": "Anna", "last_name": "Wu"}, {"first_name": "E", "last_name": "Kowalska"}],
        ),
        ("Anna Wu", "first_name,last_name\nEwa,Wu\nAnna,Li"),
        ("Anna Smith", "Anne Smith"),
        ("Daniel Nowak", "Daniela Nowak"),
        ("Jan Kowalski", "Jana Kowalska"),
        ("a.b@c.pl", "a@b.c.pl"),
        (" ", "Anna Nowak"),
    ],
)
def test_a_search_does_not_find_someone_else(typed, stored):
    assert not is_found_by(typed, stored)


def test_a_user_is_always_a_pseudonym_that_a_search_finds():
    for user, kind in (("u-17", "user"), ("a@b.pl", "email"), ("Anna Nowak", "name"), ("x a@b.pl", "user")):
        pseudonym, handles = MASKER.identity(user, KnownValues())
        assert outline(pseudonym) == f"<{kind}>"
        assert set(MASKER.handles.of_typed(user)) & set(handles)
        assert MASKER.identity(pseudonym, KnownValues())[0] == pseudonym


@pytest.mark.parametrize("file", ["Qzxa_Wvuska_cv.pdf", "wvuska_qzxa.pdf", "QzxaWvuska.pdf"])
def test_a_name_in_a_file_name_is_found_by_the_full_name(file):
    known = knowing({"full_name": "Qzxa Wvuska"})
    assert MASKER.mask(scanned(file, known), known).handles & {*MASKER.handles.of_typed("Qzxa Wvuska")}


@pytest.mark.parametrize(
    "name", ["刘桂英", "琴 刘", "김민준", "박 혜진", "森 花子", "中村 治", "देवी जोशी", "अमित कुमार", "علي حسن"]
)
def test_a_name_in_a_script_without_capitals_is_found_whole(name):
    known = knowing({"customer_name": name})
    assert outline(masked(f"please call {name} today", known)) == "please call <name> today"


@pytest.mark.parametrize("escape", ESCAPINGS)
@pytest.mark.parametrize("password", ["zorvax\\équillon", "'zorva7\"quill8n\\", "zorvax\\ quillon"])
def test_a_password_with_a_backslash_is_found_in_any_escaping(password, escape):
    shown = masked(f"try {escape(password)} now", knowing({"password": password}))
    assert "zorva" not in shown and "quill" not in shown


@pytest.mark.parametrize("loaded", [False, True], ids=["learnt", "loaded"])
def test_generated_passwords_are_found_in_any_escaping_and_beside_any_neighbour(loaded):
    chance = random.Random(1)
    signs = [*string.punctuation, *"\\\\\\ \n'n1"]
    for _ in range(1500):
        before, inside, after = ("".join(chance.choices(signs, k=chance.randint(n, 3))) for n in (0, 1, 0))
        password = f"{before}zorvax{inside}quillon{after}"
        known = knowing({"password": password})
        if loaded:
            hashes, known = known.take_unsaved(), KnownValues()
            known.load(hashes)
        written = chance.choice([*ESCAPINGS, shlex.quote])(password)
        text = chance.choice(["try ", "a\nb ", "5% ", "é ("]) + written + chance.choice([" now", "\nok", "'"])
        assert not re.search("orvax|uillon", masked(text, known)), (password, text)


def test_a_search_by_letters_alone_takes_nothing_around_the_value_and_no_other_value():
    known = knowing({"password": "zorvax\\ quillon\\", "api_key": "k7k7k7k7k7"})
    assert kinds("so, zorvax\\ quillon\\\nand k7k7 k7k7k7.", known) == "so, <secret>\\\nand k7k7 k7k7k7."


def test_the_ids_in_a_header_are_not_taken_for_parts_of_a_password():
    known = knowing({"Authorization": "AWS4-HMAC-SHA256 Credential=zorvax7/20260921/us-east-1/s3"})
    assert masked("the bucket is in us-east-1", known) == "the bucket is in us-east-1"


@pytest.mark.parametrize("before", ["", "." * 127, "so " * 200, "a" + "." * 500])
def test_letters_are_found_at_their_place_however_much_punctuation_comes_first(before):
    (known := KnownValues()).add_sensitive(["zorvax quillon"])
    assert kinds(f"{before} zorvax{'-' * 300}quillon.", known) == f"{before} <private>."
