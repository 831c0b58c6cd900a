import pytest
from hypothesis import given
from hypothesis import strategies as st

from backtrail.api.analysis import compare
from backtrail.diagnosis.alignment import align
from backtrail.errors import NotFound
from backtrail.trace.tree import build_tree
from tests.diagnosis.made import later, model, report, run, step, stored, tool


@pytest.fixture
def compared(workspace):
    return lambda left, right: compare(workspace, *stored(workspace.store, left, right))


def steps(*names):
    return run(*(step(name, tool(f"{name}_tool", order=name)) for name in names))


def test_equal_runs_have_no_difference(compared):
    found = compared(steps("a", "b"), steps("a", "b"))
    assert (found.first_difference, found.differences) == (None, [])
    assert [row.data for row in found.rows if row.left.kind == "tool"] == ["same", "same"]


@pytest.mark.parametrize(
    ("names", "aspect", "name"), [("axbc", "added", "x"), ("ac", "missing", "b"), ("abbc", "added", "b")]
)
def test_an_added_missing_or_repeated_step_is_one_difference(compared, names, aspect, name):
    (found,) = compared(steps(*"abc"), steps(*names)).differences
    assert (found.aspect, found.name) == (aspect, name)
    assert (found.left is None) == (aspect == "added")


def test_implicit_steps_are_known_by_their_calls(compared):
    def turns(*tools):
        return run(*(span for name in tools for span in (model(), tool(name))))

    found = compared(turns("find", "read", "send"), turns("find", "check", "read", "send"))
    assert "check" in {difference.name for difference in found.differences}
    assert [row.right.name for row in found.rows if row.data == "same"] == ["find", "read", "send"]


def test_arguments_differ_field_by_field_before_what_followed(compared):
    left = run(tool("book", "booked", trip={"to": "SEA", "bags": 1}, note=5), version="1")
    right = run(tool("book", "full", trip={"to": "SEA", "bags": 2}, note="5"), version="2")
    assert [difference.what for difference in compared(left, right).differences] == [
        'book: note is "5" (was 5)',
        "book: trip.bags is 2 (was 1)",
        "book: the reply differs: full (was booked)",
        "support: code is 2 (was 1)",
    ]


def test_the_same_call_saw_other_data(compared):
    found = compared(run(tool("list", [1, 2])), run(tool("list", [1, 2, 3])))
    assert found.first_difference.what == "list: the reply has 3 items (had 2)"


def test_hashes_under_other_keys_are_not_comparable(compared):
    left, right = (run(tool("find", f"<name:{k}>", {"hash_key": k}, who=f"<name:{k}>")) for k in ("aa", "bb"))
    found = compared(left, right)
    assert found.first_difference is None
    assert found.rows[1].data == "not comparable"


def night(day, back):
    dates = {"start": f"2026-09-{21 + day - back}", "end": f"2026-09-{21 + day}"}
    return run(tool("balance", day), tool("list", [day] * back, **dates), at=later(days=day))


def test_a_date_that_keeps_its_distance_does_not_lead(compared):
    found = compared(night(0, back=1), night(3, back=1))
    assert {difference.name for difference in found.differences if not difference.minor} == {"balance"}


@pytest.mark.parametrize("day", [1, 3])
def test_a_date_that_lost_its_distance_leads_even_if_it_is_the_same_date(compared, day):
    first = compared(night(0, back=1), night(day, back=2)).first_difference
    assert (first.name, first.field) == ("list", "start")
    assert "2 days before the run" in first.what


def test_one_run_is_held_against_the_last_good_one_like_it(workspace):
    plans = [
        ("find", None),
        ("find", None),
        ("find", None),
        ("send", None),
        ("find", "staging"),
        ("find", None),
    ]
    ids = stored(
        workspace.store,
        *(run(tool(name), at=later(hours=at), env=env) for at, (name, env) in enumerate(plans)),
    )
    report(workspace.store, ids[2])
    found = compare(workspace, ids[-1])
    assert (found.left.id, found.right.id) == (ids[1], ids[-1])


def test_with_no_good_run_it_says_how_to_go_on(workspace):
    (only,) = stored(workspace.store, steps("a"))
    with pytest.raises(NotFound, match="Name a second run"):
        compare(workspace, only)


def test_long_runs_align_around_an_added_call():
    calls = [tool("fetch", page=page) for page in range(3000)]
    left, right = build_tree(run(*calls)), build_tree(run(*calls[:9], tool("extra"), *calls[9:]))
    assert [new.name for old, new, _ in align(left, right) if not (old and new)] == ["extra"]


@given(st.text("abc", max_size=8), st.text("abc", max_size=8))
def test_every_span_is_in_one_row_in_its_own_order(old, new):
    left, right = build_tree(steps(*old)), build_tree(steps(*new))
    rows = list(align(left, right))
    assert [row[0] for row in rows if row[0]] == left
    assert [row[1] for row in rows if row[1]] == right


def test_the_demo_leads_with_the_date_that_moved(demo, cli):
    first = cli("compare", "last-failed", "--json")["first_difference"]
    assert (first["name"], first["field"]) == ("list_transactions", "start")
    assert "First difference  list_transactions: start" in cli("compare", "last-failed").stdout
