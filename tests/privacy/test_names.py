import json

import pytest

from tests.privacy.masks import kinds


@pytest.mark.parametrize(
    "template",
    [
        "{Thandeka} asked for a refund.",
        "{Vinka} is waiting for the parcel.",
        "{Izabella}: Where is my order?",
        '{Qorvath}: "Where is my order?"',
        "Please write to Ms. {Zwartveld} and Miss {Okwuosa}.",
        "Her maiden name is {Brackwater}.",
        "We invited {Anna}, {Qorvath}, {Zwartveld} and {Tom}.",
        "What's your last name? {Guernavel}",
        "Agent: What is your last name?\nCaller: {okwuosa}",
        "please refund {tyler horton} today",
        "it was {sophia t. kohler} who called",
        "Signed, {Grace M. Young} and {John Q Public}",
        "My daughter {Qorvath} is travelling with me.",
        "Producer {Santoro} and Mr. {van der Vlist} agreed.",
        "It still has not come. - {Tafadzwa}",
        "Thanks for the help. Best, {Qorvath}",
        "hello, i am {chinedu okwuosa} and i paid twice",
        "Passenger {OKWUOSA/NGOZI} MRS, seat 4A",
        "It is {Min-ji Park} again, with {Amy-leigh Paterson}.",
        "Please add {Qorvath} as a named driver.",
        "my colleague {nikhil} placed it",
        "Escalated to {Qorvath} at noon.",
        "Ask for {Itzayana Krasniqi} at the desk.",
        "I gave the keys to {Oluwafunmike} yesterday.",
        "{Oluwadamilare} will take the night shift.",
        "{Grace} is out sick, and {Jordan} from billing knows.",
        "Can you loop in {Shreyas}? @{pranav} is away.",
        "{Ji-hoon} will handle the account.",
        "pls add {chiamaka} and {tunde} to the channel",
        "i spoke with {takaya m oohara} last week",
        "Lunch with {Garcia} at noon.",
    ],
)
def test_names_in_english_prose(template):
    parts = template.replace("}", "{").split("{")
    expected = "".join("<name>" if at % 2 else part for at, part in enumerate(parts))
    assert kinds("".join(parts)) == expected


@pytest.mark.parametrize(
    "street",
    ["77 Harbour Road", "77 harbour road", "77 HARBOUR ROAD", "75-77 Harbour Road", "77, Harbour Road"],
)
@pytest.mark.parametrize("before", ["", "Ship to:", "No.", "it goes to "])
def test_an_english_street_is_found_however_it_is_typed(before, street):
    assert kinds(before + street) == f"{before}<address>"


@pytest.mark.parametrize("key", ["name", "address_note", "from", "by"])
def test_an_english_key_does_not_make_its_value_english(key):
    record = {key: "Kubek ceramiczny"}
    assert kinds(record) == record
    assert kinds(json.dumps(record)) == json.dumps(record)


def test_the_answer_to_a_question_about_a_name_in_the_next_message():
    chat = [
        {"role": "assistant", "content": "What's your last name?"},
        {"role": "user", "content": "Guernavel"},
    ]
    assert kinds(chat)[1]["content"] == "<name>"
    assert "Guernavel" not in kinds(json.dumps(chat))


@pytest.mark.parametrize(
    "text",
    [
        "Will it rain? Mark the date. Grant access to the team. Bill me later.",
        "What's your last name? Sorry, I cannot say.",
        "I fly from Atlanta to Costa Rica with Fujiya Co. Ltd, and speak Danish.",
        "i am happy, this is great and its fine. Follow-up Call, Sign-in Page, Add-on Price",
        "Vitamin D Supplement, Plan B Option",
        "if done:\n    pass\nelif event is None and the max len is 3",
        "The user mia_li_3668 uploaded anna.png to the store.",
        "We use Jira, Figma and Pydantic at work. Webhook delivery failed.",
        "We moved from Kisumu to Eldoret, and the train to Zalakaros leaves from Kuala Lumpur.",
        "We have three Copies of Solaris on the shelf, and two boxes of Ferrero Rocher.",
        "My Nespresso Vertuo is compatible with Dolby Atmos. I signed in with Okta.",
        "Server is shutting down. Price is wrong. Page has moved.",
        "i didnt recieve the refnd from klarna, and stdin has no args",
        "@Override and @property are decorators",
        "we drove 2 miles down the road on a 3 day road trip",
    ],
)
def test_words_that_are_not_names_stay_readable(text):
    assert kinds(text) == text


def test_a_keyword_that_is_also_a_name():
    code = "if a:\n    pass\nelif not key:\n    if b: pass\n    elif key == 'home':  # rare\n        pass\n"
    assert kinds([code, "Done.\n" + code]) == [code, "Done.\n" + code]
    assert kinds("hello\nelif yilmaz: where is my order") == "hello\n<name>: where is my order"
    assert kinds("Summary: Async Key-Value Store") == "Summary: Async Key-Value Store"


def test_a_name_in_capitals_may_start_with_the_surname():
    assert kinds("Holder: SMITH, JOHN A booked for NOWAK, ANNA") == "Holder: <name> booked for <name>"
    assert kinds(text := "AUSTIN, TEXAS; SELECT NAME, MARK FROM T; JFK, MIA, USD, EUR") == text


def test_a_customer_that_is_a_firm_stays_readable_unless_it_bears_a_persons_name():
    assert kinds(firm := {"customer": {"name": "Acme Cloud Services"}}) == firm
    assert kinds({"customer": {"name": "Anna Nowak Consulting"}}) == {"customer": {"name": "<name>"}}
