import json

from hypothesis import given
from hypothesis import strategies as st

from backtrail.privacy.known_values import KnownValues
from backtrail.processing.stored_text import StoredText
from backtrail.processing.values import UNMASKABLE
from tests.privacy.masks import MASKER

AWKWARD = st.text('ab "\\\n{:é', max_size=12)


def editor_for(*values):
    learnt, loaded = KnownValues(), KnownValues()
    learnt.add_sensitive(values)
    loaded.load(learnt.take_unsaved())
    return StoredText(MASKER, loaded)


def starting_like_each_part_of(text):
    """A stored value is first sought by four bits of each character, so any place may look like its start."""
    snapshot = json.dumps(text, ensure_ascii=False)
    look_alike = "".join(chr(0x60 + ord(char) % 16) for char in snapshot.replace("é", "e"))
    return [f"{look_alike[at : at + 4]}-long-enough-to-be-cut" for at in range(len(snapshot))]


@given(AWKWARD)
def test_a_cut_text_loses_only_its_end(text):
    masked, _ = editor_for(*starting_like_each_part_of(text)).record(f"{text}…")
    assert masked.endswith("…") and text.startswith(masked[:-1])


@given(AWKWARD)
def test_a_cut_argument_stays_json(text):
    preview = json.dumps({"id": "7", "text": f"{text}…"}, ensure_ascii=False)
    masked = json.loads(editor_for(*starting_like_each_part_of(preview)).record(preview)[0])
    assert masked["id"] == "7" and masked["text"].endswith("…") and text.startswith(masked["text"][:-1])


def test_a_text_that_cannot_be_masked_is_withheld_and_holds_up_no_other(monkeypatch):
    editor, scan = editor_for("bluebird"), MASKER.scan_stored
    monkeypatch.setattr(MASKER, "scan_stored", lambda text: 1 / 0 if b"odd" in text else scan(text))
    (first, second), _ = editor.record(["an odd bluebird", "a bluebird"])
    assert first == UNMASKABLE and second.startswith("a <private:")
