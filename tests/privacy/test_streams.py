import json
import re
from itertools import accumulate

import pytest

from backtrail.privacy.known_values import KnownValues
from backtrail.trace.values import decode, encode
from tests.privacy.masks import MASKER

KEY = "sk-proj-Zx81kQpL0v7TnW3aYb5cD9eF2gH4"
TEXT = f"Mail jkowal@firma.pl, card 4111111111111111, or call me with {KEY} if you like it so."
CUTS = {
    "tokens": re.findall(r" ?[a-zA-Z]{1,4}| ?\d{1,3}| ?[^ ]", TEXT),
    "characters": list(TEXT),
    "slices": [TEXT[at : at + 7] for at in range(0, len(TEXT), 7)],
    "three parts": [TEXT[:9], TEXT[9:70], TEXT[70:]],
}
SHAPES = {
    "ollama": lambda pieces: [{"response": piece, "done": False} for piece in pieces],
    "openai": lambda pieces: [
        {"id": "c", "choices": [{"index": 0, "delta": {"content": piece}}]} for piece in pieces
    ],
    "anthropic": lambda pieces: [{"delta": {"type": "text_delta", "text": piece}} for piece in pieces],
    "events": lambda pieces: "".join(f"data: {piece}\n\n" for piece in pieces) + "data: [DONE]\n\n",
    "named events": lambda pieces: "".join(f"event: part\r\ndata: {piece}\r\n\r\n" for piece in pieces),
    "events of JSON": lambda pieces: "".join(f"data: {json.dumps({'text': p})}\n\n" for p in pieces),
    "a list of events": lambda pieces: [f"data: {piece}\n\n" for piece in pieces],
    "JSON lines": lambda pieces: "".join(json.dumps({"delta": piece}) + "\n" for piece in pieces),
    "pairs": lambda pieces: [["delta", piece] for piece in pieces],
    "events of HTML": lambda pieces: "".join(f"data: <span>{piece}</span>\n\n" for piece in pieces),
    "events of reprs": lambda pieces: "".join(f"data: { {'content': piece} }\n\n" for piece in pieces),
    "inside an object": lambda pieces: {"chunks": [{"content": piece} for piece in pieces]},
}


def masked_and_sealable(value):
    scan, known = MASKER.scan(encode(value)), KnownValues()
    known.learn(scan)
    return MASKER.mask(scan, known).json, MASKER.sealable(scan, known)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_value_that_is_split_over_chunks_is_masked(shape, cut):
    masked, sealable = masked_and_sealable(SHAPES[shape](CUTS[cut]))
    assert re.search(rb"Mail <email:\w+>, card <card:\w+>, or call me with <secret:\w+> if you", masked)
    assert re.search(rb"Mail jkowal@firma.pl, card 4111111111111111, or call me with <secret:\w+>", sealable)
    assert type(decode(masked)) is type(decode(sealable)) is type(SHAPES[shape](CUTS[cut]))


@pytest.mark.parametrize("shape", [lambda pieces: pieces, lambda pieces: [{"t": p} for p in pieces]])
def test_tokens_are_recognised_under_any_key(shape):
    assert b"Mail <email:" in masked_and_sealable(shape(CUTS["tokens"]))[0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "pieces",
    [
        ["Your", " Ben", "efits", " and", " Tim", "eta", "ble"],
        ["Ask the Mark", "eting team ", "first"],
    ],
)
def test_half_a_word_is_not_taken_for_a_name(shape, pieces):
    assert b"<name:" not in masked_and_sealable(SHAPES[shape](pieces))[0]


@pytest.mark.parametrize("shape", [list, SHAPES["ollama"], SHAPES["a list of events"], SHAPES["events"]])
def test_a_list_of_tokens_may_split_a_word_that_no_dictionary_has(shape):
    tokens = ["Kube", "rnet", "es", " runs", " at", " Chris", "tmas", " in", " Os", "aka"]
    assert b"<name:" not in masked_and_sealable(shape(tokens))[0]


@pytest.mark.parametrize("shape", [list, SHAPES["ollama"], SHAPES["a list of events"]])
def test_a_slice_of_a_word_in_prose_is_no_name_but_a_column_of_names_is(shape):
    text = "about dudevobuku bokidavuze kuvezikedo kozegudida gagozedigi then"
    assert b"<name:" not in masked_and_sealable(shape(re.findall(".{1,3}", text)))[0]
    assert b"igi" not in masked_and_sealable([{"first_name": name} for name in ("igi", "ola", "jan")])[0]


def test_an_event_that_holds_the_end_of_a_word_is_no_speakers_line():
    assert (
        b"<name:" not in masked_and_sealable(SHAPES["events"](["vib", "ika", "kak", "aka", " th", "en"]))[0]
    )


@pytest.mark.parametrize("pieces", [["Ask Anna", "said the boss"], ["Ask Mark", "eting", " and Mark", "Jr"]])
def test_a_name_at_the_end_of_a_piece_is_masked_unless_it_starts_a_word(pieces):
    assert not re.search(rb"Anna|Mark(?!eting)", masked_and_sealable(SHAPES["ollama"](pieces))[0])


@pytest.mark.parametrize("size", [12, 32, 256])
@pytest.mark.parametrize("shape", [lambda pieces: pieces, lambda pieces: [{"utf8_bytes": p} for p in pieces]])
def test_slices_of_a_file_are_joined(shape, size):
    text = "-\n" * (size // 2 - 4) + TEXT + " And so on." * 60
    masked, sealable = masked_and_sealable(shape([text[at : at + size] for at in range(0, len(text), size)]))
    assert b"Mail <email:" in masked and b"with <secret:" in sealable


def test_the_vault_keeps_the_chunks_of_a_stream_with_no_credential():
    chunks = SHAPES["ollama"](["Mail", " j", "kowal", "@", "firma", ".pl", " now", " please"])
    masked, sealable = masked_and_sealable(chunks)
    assert decode(sealable) == chunks
    assert len(decode(masked)) == len(chunks)


@pytest.mark.parametrize(
    "records",
    [
        ["a@example.com", "b@example.com", "c@example.com"],
        [{"email": "a@example.com"}, {"email": "b@example.com"}],
        [{"role": "user", "content": "I am at a@example.com"}, {"role": "assistant", "content": "Thank you"}],
        [
            {"id": 1, "text": "Write to a@example.com"},
            {"id": 2, "text": "Refunds"},
            {"id": 3, "text": "Ships"},
        ],
    ],
)
def test_records_are_not_taken_for_a_stream(records):
    masked = masked_and_sealable(records)[0].decode()
    assert re.sub(r"<email:\w+>", "@", masked) == re.sub(r"\w@example.com", "@", encode(records).decode())


def test_a_stream_under_the_key_token_is_not_taken_for_a_credential():
    events = "".join(f"data: {json.dumps({'token': piece})}\n\n" for piece in CUTS["tokens"])
    masked, sealable = masked_and_sealable(events)
    assert b'token\\": \\"Mail <email:' in masked
    assert b"Mail jkowal@firma.pl" in sealable and KEY.encode() not in sealable


@pytest.mark.parametrize("shape", [list, SHAPES["ollama"], SHAPES["JSON lines"]])
def test_pieces_that_hold_all_the_text_so_far_keep_no_start_of_a_value(shape):
    masked, sealed = masked_and_sealable(shape(list(accumulate(CUTS["tokens"]))))
    assert masked.count(b"Mail") == 1
    assert not re.search(rb"jkow|4111|Zx", masked) and b"Zx" not in sealed


def test_a_typing_cursor_does_not_hide_that_a_text_grows():
    texts = list(accumulate(CUTS["tokens"]))
    masked, sealed = masked_and_sealable(
        [{"content": text} for text in [*(f"{t}▌" for t in texts), texts[-1]]]
    )
    assert masked.count(b"Mail") == 1 and b"Zx" not in masked + sealed


def test_a_list_of_ever_longer_paths_stays_whole():
    paths = ["/docs", "/docs/sdk", "/docs/sdk/runs"]
    assert list(map(decode, masked_and_sealable(paths))) == [paths, paths]


@pytest.mark.parametrize(
    "shape", [list, lambda chunks: "".join(f"data: {json.dumps(c)}\n\n" for c in chunks)]
)
def test_two_sources_that_take_turns_are_joined_apart(shape):
    pairs = [({"content": t, "node": "a"}, {"content": " so", "node": "b"}) for t in CUTS["tokens"]]
    masked, sealed = masked_and_sealable(shape([chunk for pair in pairs for chunk in pair]))
    assert not re.search(rb"jkow|411|Zx", masked) and b"Zx" not in sealed


def test_pairs_that_are_labelled_token_are_not_taken_for_credentials():
    masked, _ = masked_and_sealable([["token", piece] for piece in CUTS["tokens"]])
    assert decode(masked)[0][1].startswith("Mail <email:")


@pytest.mark.parametrize("joint", ["\n", ""])
def test_versions_of_a_structured_output_keep_no_start_of_a_value(joint):
    versions = [{"city": "Lisbon", "steps": ["Checked", text]} for text in accumulate(CUTS["slices"])]
    masked, sealed = masked_and_sealable(joint.join(map(json.dumps, versions)))
    assert not re.search(rb"jkow|4111|Zx|sk-p", masked) and b"sk-p" not in sealed


def test_a_records_breadcrumbs_stay_beside_a_personal_value():
    record = {"crumbs": [{"text": path} for path in ("/a", "/a/b", "/a/b/c")], "owner": "jkowal@firma.pl"}
    assert decode(masked_and_sealable(record)[0])["crumbs"] == record["crumbs"]


def test_log_probabilities_do_not_spell_a_credential_in_the_vault():
    tokens = [{"token": token, "logprob": -0.1, "bytes": list(token.encode())} for token in CUTS["tokens"]]
    sealed = decode(masked_and_sealable({"content": TEXT, "logprobs": {"content": tokens}})[1])
    assert {token["bytes"] for token in sealed["logprobs"]["content"]} == {None}
