import msgspec
import pytest

from backtrail.privacy.hashed_values import Hashes
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.normalized_text import NormalizedText, quoted
from backtrail.trace.values import encode
from tests.privacy.masks import MASKER

RECORD = {
    "customer_name": "Zorvath Li Kowalska",
    "password": "tulipgarden",
    "token": "sunshine",
    "phone": "5100709",
    "dob": "1984-03-07",
    "diagnosis": "asthma",
    "salary": 85000,
    "history": "a long and winding account of one illness",
}


@pytest.fixture(scope="module")
def learnt():
    known = KnownValues()
    known.learn(MASKER.scan(encode(RECORD), ("diagnosis", "salary", "history")))
    known.add_sensitive(["Bluebird", 'say "ah"\nnow'])
    known.withhold(encode("The merger closes on Friday at noon"))
    return known


@pytest.fixture(scope="module")
def stored(learnt):
    return msgspec.msgpack.encode(learnt.take_unsaved())


@pytest.fixture
def loaded(stored):
    known = KnownValues()
    known.load(msgspec.msgpack.decode(stored, type=Hashes))
    return known


@pytest.mark.parametrize(
    "text",
    [
        "zorvath here",
        "ask Li about it",
        "dla Kowalskiej",
        "xxtulipgardenxx",
        "it is sunshine",
        "ring 5100709",
        "on 7 March 1984",
        "You have asthma.",
        "project BLUEBIRD",
        'I say "ah"\nnow',
        "They say the merger closes on Friday",
    ],
)
def test_hashes_mask_what_the_values_themselves_do(learnt, loaded, text):
    masked = MASKER.text(text, loaded)[0]
    assert masked == MASKER.text(text, learnt)[0] != text


def test_an_amount_is_masked_with_its_separators_too(loaded):
    assert "85" not in MASKER.text("You earn $85,000", loaded)[0].partition(":")[0]


def test_other_text_stays(loaded):
    text = "A list of tulips in a garden, and the merger of 5100708 lines"
    assert MASKER.text(text, loaded)[0] == text


def test_no_value_is_in_the_hashes(stored):
    assert not [
        word for word in ("zorv", "tulip", "asthma", "blue", "merger") if word.encode() in stored.lower()
    ]


def test_only_new_values_are_saved(loaded):
    loaded.learn(MASKER.scan(encode({"password": "tulipgarden"})))
    assert loaded.take_unsaved() is None
    loaded.learn(MASKER.scan(encode({"password": "rosegarden"})))
    assert loaded.take_unsaved().withholds
    assert loaded.take_unsaved() is None


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("use tulipgar", 4),
        ("it is a long and winding acc", 6),
        ("it is a long way to go from here.", None),
        ("so the merger clo", 3),
    ],
)
def test_a_value_is_recognised_where_the_text_is_cut(loaded, text, start):
    assert loaded.unfinished(NormalizedText(quoted(text))) == (start and start + 1)
