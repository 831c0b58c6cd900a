"""A preview is valid JSON of a bounded length, and says whether it is whole."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from backtrail.processing.previews import preview_of
from backtrail.trace.shortening import shortened
from backtrail.trace.values import encode

TEXTS = st.text(max_size=40) | st.sampled_from(['"\n' * 400, "żółć " * 200])
VALUES = st.recursive(
    TEXTS | st.integers(-(2**63), 2**63) | st.none(),
    lambda inner: st.lists(inner, max_size=30) | st.dictionaries(TEXTS, inner, max_size=30),
    max_leaves=80,
)


@settings(max_examples=200)
@given(st.lists(VALUES) | st.dictionaries(TEXTS, VALUES), st.sampled_from([200, 500]))
def test_a_preview_keeps_its_type_within_its_room(value, room):
    preview, cut = preview_of(encode(value), room)
    shown = json.loads(preview)
    assert len(preview) <= room and type(shown) is type(value)
    assert (shown != value) == cut
    assert not cut or "…" in preview


def test_no_half_of_a_pseudonym_is_left():
    assert shortened("Write to <email:7c02a91f3b> today", 20) == "Write to …"
