"""A run's streamed answer is stored as one text, in which private values can be found."""

import contextlib
import json
import re
from itertools import accumulate

import pytest

import backtrail
from backtrail.streamed_text import InterleavedTexts
from tests.privacy.masks import outline

TOKENS = ["Quenne", "ville", " has", " the", " password", " mango", "7", "Tundra", "."]
ANSWER = "<name> has the password <secret>."


@backtrail.tool(effect="read")
def customer():
    return {"last_name": "Quenneville", "password": "mango7Tundra", "email": "z.larkspur@example.com"}


@backtrail.run
def chat(pieces):
    customer()
    yield from pieces


def answer_of(run):
    return outline(run.spans[0].output.preview)


def test_pieces_may_hold_all_the_text_so_far(recorded):
    list(chat(accumulate(TOKENS)))
    assert answer_of(recorded()) == ANSWER


def test_a_long_text_that_is_repeated_in_each_piece_is_kept_to_its_end(recorded):
    list(chat(accumulate(["Some more words. "] * 2000)))
    assert recorded().spans[0].output.size == 2000 * len("Some more words. ") + 2


@pytest.mark.parametrize(
    ("pieces", "whole"),
    [
        (["I", "I a", "I am", "I am"], "I am"),
        (["Use▌", "Use it ▌", "Use it now▌", "Use it now."], "Use it now."),
        (["█", "█", "█"], "███"),
        (["Wait. ", "No", "No, it", "No, it is"], "Wait. No, it is"),
        *(
            (pieces, "".join(pieces))
            for pieces in (["It is", " in", " inside"], ["-", "--", "---"], ["ha"] * 3)
        ),
        (["Checking the order again. "] * 2, "Checking the order again. " * 2),
    ],
)
def test_tokens_that_start_alike_are_told_from_a_growing_text(pieces, whole):
    text = InterleavedTexts()
    for piece in pieces:
        text.add(piece)
    assert text.whole() == whole


def test_sources_that_take_turns_are_kept_apart(script, recorded):
    turns = [({"node": "a", "content": token}, {"node": "b", "content": " so"}) for token in TOKENS]
    script(f"""
import backtrail
backtrail.instrument()

@backtrail.run
def chat():
    backtrail.note(last_name="Quenneville", password="mango7Tundra")
    yield from {[f"data: {json.dumps(chunk)}{chr(10) * 2}" for turn in turns for chunk in turn]}

list(chat())
""")
    assert answer_of(recorded()) == ANSWER + " so" * len(TOKENS)


@pytest.mark.parametrize(
    ("last", "shown"),
    [
        *((half, "It is …") for half in ("mango", "z.larkspur@exam", "4111 1111 1111")),
        ("sunny", "It is sunny"),
    ],
)
def test_a_stream_that_is_closed_in_the_middle_of_a_value_shows_none_of_it(recorded, last, shown):
    stream = chat(iter(["It is ", last, "never read"]))
    next(stream), next(stream), stream.close()
    assert answer_of(recorded()) == shown


def test_half_a_credential_goes_although_the_answer_goes_on_after_the_models_error(recorded, cli):
    @backtrail.model
    def ask(question):
        yield from ("Log in with ", "mango7", "Tun")
        raise ConnectionError

    def with_apology():
        try:
            yield from ask("How?")
        except ConnectionError:
            yield "\nSomething went wrong"

    list(chat(with_apology()))
    assert answer_of(recorded()) == "Log in with <secret>\nSomething went wrong"
    assert "mango7" not in cli("reveal", "last").stdout


@pytest.mark.parametrize("breaks", [True, False], ids=["broken stream", "token limit"])
@pytest.mark.parametrize("half", ["4539 1488 0343 64", "DE8937040044053201", "z.larkspur@exam", "Quennev"])
def test_half_a_value_goes_wherever_the_cut_reply_is_passed(recorded, stored_bytes, half, breaks):
    @backtrail.model
    def stream(question):
        yield f"It is {half}"
        raise ConnectionError

    @backtrail.model
    def ask(question):
        return {
            "choices": [
                {"message": {"role": "assistant", "content": f"It is {half}"}, "finish_reason": "length"}
            ]
        }

    save = backtrail.tool(effect="write", name="save")(lambda text: "saved")
    with backtrail.run("support") as run:
        backtrail.note(last_name="Quenneville")
        with contextlib.suppress(ConnectionError):
            list(stream("Which?")) if breaks else ask("Which?")
        save(f"It is {half} (cut)")
        run.output = f"It is {half} (cut)"
    assert re.fullmatch(r"It is <\w+> \(cut\)", answer_of(recorded()))
    assert half.encode() not in stored_bytes()


def test_a_number_at_the_end_of_a_tools_refusal_stays_readable(recorded):
    @backtrail.tool(effect="read")
    def find(order):
        yield f"There is no order {order}"
        raise LookupError

    with backtrail.run("support") as run, contextlib.suppress(LookupError):
        run.output = "Check 20481234 again."
        list(find("20481234"))
    assert answer_of(recorded()) == "Check 20481234 again."
