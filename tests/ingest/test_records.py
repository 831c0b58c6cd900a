import io
import json
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from backtrail.ingest.files import records
from backtrail.ingest.json_size import count_outside_strings

TEXT = st.text('a"\\[]{},\n ż😀')
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=15,
)
OBJECTS = st.lists(st.dictionaries(TEXT, VALUES, max_size=3), max_size=4)
SEEDED = settings(max_examples=100, derandomize=True, deadline=None)


@SEEDED
@given(OBJECTS, st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 40))
def test_records_are_the_same_however_the_file_is_laid_out_and_read(objects, indent, as_array, chunk):
    text = "\n".join(
        json.dumps(value, indent=indent, ensure_ascii=False) for value in ([objects] if as_array else objects)
    )
    with patch.object(records, "_CHUNK", chunk), patch.object(records, "_LOOKAHEAD", 4):
        assert [record.value for record in records.Records(io.BytesIO(text.encode()))] == objects


@SEEDED
@given(VALUES)
def test_brackets_in_strings_are_not_counted(value):
    def arrays(value):
        inner = value.values() if type(value) is dict else value if type(value) is list else ()
        return (type(value) is list) + sum(map(arrays, inner))

    assert count_outside_strings(json.dumps(value).encode(), b"[") == [arrays(value)]
