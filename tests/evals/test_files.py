from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from backtrail.errors import BacktrailError
from backtrail.evals.case import Case
from backtrail.evals.files import format_case, parse_case, read_suite

HEAD = "backtrail_case: 1\nagent: a\n"
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12)
BOMB = "input:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
TOWER = "input:\n  a0: &a0 x\n" + "".join(f"  a{n + 1}: &a{n + 1} [[[*a{n}]]]\n" for n in range(600))


@given(JSON)
@example(
    ["1e5", "0012", "no", "null", "", "2026-09-21", 1e-7, 1e22, "a\n\n", " a\n b", "\x85", {"<<": 1, "1": 2}]
)
def test_any_value_reads_back(value):
    case = Case(backtrail_case=1, agent="a", input=value)
    assert repr(parse_case(format_case(case, ["remark"]).encode(), "f").input) == repr(value)


def test_what_people_type_stays_text():
    case = parse_case(f"{HEAD}input: [no, 0012, 2026-09-21, 12:30, 1.5, &a [1], *a]".encode(), "f")
    assert case.input == ["no", "0012", "2026-09-21", "12:30", 1.5, [1], [1]]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("expect: {forbiden: [x]}", "f.yaml, in expect: `forbiden` is not a known field. Write `forbidden`."),
        ("Expect: {}", "Write `expect`"),
        ("tools: [{name: a, zzz: 1}]", "in tools[0]: `zzz` is not a known field. The fields here are name,"),
        ("expect: {most_turns: many}", "in expect.most_turns: Expected a whole number or nothing, got text"),
        ("expect: {stop: done}", "in expect.stop: Invalid value 'done'"),
        ("expect: {result: [{exact: a, contains: b}]}", "in expect.result[0]: A check has exactly one of"),
        ("expect: {result: [{pattern: '('}]}", "not a valid regular expression"),
        ("expect: {result: [{contains: ''}]}", "in expect.result[0].contains"),
        ("at: soon", "`at` is not a valid time"),
        ("agent: b", "line 3: `agent` is there twice"),
        ("input: [a\nb: c", "Check the indentation"),
        ("input: !!python/name:os.getcwd", "line 3: tags"),
        ("input: &a [*a]", "no anchor"),
        ("---\nagent: b", "one case"),
        ("input: \udcff", "UTF-8"),
        pytest.param("input: " + "[" * 100_000, "nest", id="deep"),
        pytest.param(TOWER, "nested at most", id="deep aliases"),
        pytest.param(BOMB, "at most 2,000,000 values", id="wide aliases"),
    ],
)
def test_a_mistake_is_named_with_its_place(text, said):
    with pytest.raises(BacktrailError, match=r"^f\.yaml") as raised:
        parse_case((HEAD + text).encode(errors="surrogateescape"), "f.yaml")
    assert said in str(raised.value)


def test_a_suite_is_the_cases_of_a_folder_however_they_were_saved():
    Path("s/deep").mkdir(parents=True)
    Path("s/a.yaml").write_bytes(HEAD.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("s/deep/b.YML").write_bytes(HEAD.encode("utf-16"))
    Path("s/other.yaml").write_text("services: {}")
    suite = read_suite(Path("s"))
    assert [each.name for each in suite.cases] == ["a", "deep/b.YML"]
    assert suite.left_out == [Path("s/other.yaml")]


@pytest.mark.parametrize("path", [".", "nowhere"])
def test_no_cases_is_an_error(path):
    with pytest.raises(BacktrailError, match="eval add"):
        read_suite(Path(path))
