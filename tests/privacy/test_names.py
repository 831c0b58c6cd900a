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
    ],
)
def test_names_in_english_prose(template):
    parts = template.replace("}", "{").split("{")
    expected = "".join("<name>" if at % 2 else part for at, part in enumerate(parts))
    assert kinds("".join(parts)) == expected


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
    ],
)
def test_words_that_are_not_names_stay_readable(text):
    assert kinds(text) == text
