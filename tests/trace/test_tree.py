from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from backtrail.trace.records import Rejection, RunInfo, Source, Span, ToolCall, ToolResult, Value
from backtrail.trace.summary import summarise
from backtrail.trace.tree import build_tree

START = datetime(2026, 9, 21, tzinfo=UTC)


def span(id, kind, parent="root", at=0, took=1.0, **fields):
    fields.setdefault("name", id)
    when = START + timedelta(seconds=at)
    return Span(
        run="7c02a91f" * 4, id=id, parent=parent, kind=kind, started_at=when, duration_s=took, **fields
    )


def root(**fields):
    return span("root", "run", None, took=100, **fields)


def value(text):
    return Value(text, len(text), text, cut=False)


def figures(*spans, **options):
    return summarise(build_tree(spans), START, **options)


def by_id(*spans):
    return {span.id: span for span in build_tree(spans)}


def test_each_turn_with_its_calls_is_a_step():
    source = Source("order", "ZAM-1", "user")
    asks = [ToolCall("c1", "find", value("a"), [source]), ToolCall("c2", "find", value("b"))]
    tree = build_tree(
        [
            root(instrumentation="decorator", name="support"),
            span("m1", "model", at=1, asks=asks, instrumentation="wrap"),
            span("t2", "tool", at=2, name="find", input=value("b"), instrumentation="decorator"),
            span(
                "t1", "tool", at=3, name="find", input=value("a with defaults"), instrumentation="decorator"
            ),
            span("m2", "model", at=4, instrumentation="wrap"),
        ]
    )
    assert [(s.kind, s.depth, s.turn, s.call_id) for s in tree] == [
        ("run", 0, None, None),
        ("step", 1, 1, None),
        ("model", 2, 1, None),
        ("tool", 2, 1, "c2"),
        ("tool", 2, 1, "c1"),
        ("step", 1, 2, None),
        ("model", 2, 2, None),
    ]
    assert tree[4].sources == [source]
    assert tree[1].duration_s == 3
    assert summarise(tree, START).name == "support-2026-09-21-7c02a91f"


def test_declared_steps_switch_implicit_ones_off_and_a_sub_agent_does_not():
    turns = [span("m1", "model", at=1), span("m2", "model", "inner", at=3), span("m3", "model", at=5)]
    assert figures(root(), span("inner", "step", at=2), *turns).steps == 1
    assert figures(root(), span("inner", "run", at=2, instrumentation="decorator"), *turns).steps == 3


def test_a_wrapper_agent_is_no_step_and_speaks_for_the_run():
    run = figures(
        span("root", "other", None, info=RunInfo(tags={"service.name": "shop"})),
        span("agent", "run", status="error", brake="turns", info=RunInfo(agent="support")),
        span("m1", "model", "agent", at=1),
        span("m2", "model", "agent", at=2),
    )
    assert (run.agent, run.steps, run.stop, run.failed) == ("support", 2, "turns", True)


def test_a_parent_that_repeats_its_childrens_usage():
    run = figures(
        root(tokens_in=30),
        span("all", "model", tokens_in=30, cost=3.0, response_id="b"),
        span("m1", "model", "all", at=1, tokens_in=10, cost=1.0, response_id="a"),
        span("m2", "model", "all", at=2, tokens_in=20, cost=2.0, response_id="b"),
    )
    assert (run.turns, run.tokens_in, run.cost) == (2, 30, 3.0)


def test_nested_reports_are_one_call_that_knows_what_both_knew():
    tree = by_id(
        root(),
        span(
            "own",
            "model",
            instrumentation="decorator",
            model="gpt",
            requested_model="gpt",
            output=value("hi"),
        ),
        span("http", "other", "own"),
        span("client", "model", "http", instrumentation="wrap", model="gpt-2026", tokens_in=10, cost=1.0),
    )
    assert (tree["own"].model, tree["own"].tokens_in, tree["own"].output) == ("gpt-2026", 10, value("hi"))
    assert (tree["client"].kind, tree["client"].tokens_in) == ("other", None)


def test_siblings_with_one_response_id():
    twins = [span(id, "model", at=1, response_id="r", tokens_in=10, cost=1.0) for id in ("a", "b")]
    run = figures(root(), *twins)
    assert (run.turns, run.tokens_in, run.cost) == (1, 10, 1.0)


def test_a_server_that_reuses_response_ids_hides_no_call():
    calls = [span(f"m{at}", "model", at=2 * at, name="chat", response_id="r", tokens_in=5) for at in range(3)]
    assert figures(root(), *calls).turns == 3


def test_a_tool_seen_by_a_framework_and_a_decorator_counts_once():
    for parent in ("seen", "root"):
        run = figures(
            root(),
            span("seen", "tool", at=1, took=3, name="mail", call_id="c", status="error"),
            span("own", "tool", parent, at=2, name="mail", instrumentation="decorator", status="rejected"),
        )
        assert (run.tool_calls, run.rejections, run.tool_errors) == (1, 1, 0)


def test_rebuilt_calls_keep_their_own_replies_when_an_id_is_reused():
    refusal = Rejection("no such order", "no such order")
    tree = build_tree(
        [
            root(),
            span("m1", "model", at=1, asks=[ToolCall("c", "find", value("a"))]),
            span(
                "m2",
                "model",
                at=3,
                replies=[ToolResult("c", None, value("Error"), refusal)],
                asks=[ToolCall("c", "mail", value("b"), effect="irreversible")],
            ),
            span("m3", "model", at=5, replies=[ToolResult("c", None, value("sent"))]),
        ]
    )
    calls = [(s.name, s.turn, s.status, s.output.preview) for s in tree if s.kind == "tool"]
    assert calls == [("find", 1, "rejected", "Error"), ("mail", 2, "ok", "sent")]
    assert summarise(tree, START).irreversible == 1


def test_a_call_repeated_straight_after_its_failure_is_a_retry():
    def call(at, status, argument="a"):
        return span(f"t{at}", "tool", at=at, name="find", input=value(argument), status=status)

    assert figures(root(), call(1, "error"), call(2, "error"), call(3, "ok"), call(4, "ok")).retries == 2
    assert figures(root(), call(1, "error"), call(2, "ok", "b")).retries == 0
    assert figures(root(), call(1, "rejected"), call(2, "ok")).retries == 0


def test_one_call_with_no_price_makes_the_cost_unknown():
    priced = span("m1", "model", at=1, tokens_in=1, cost=1.0)
    assert figures(root(), priced, span("m2", "model", at=3, tokens_in=1)).cost is None
    assert figures(root(), priced, span("m2", "model", at=3, status="error")).cost == 1.0
    assert figures(root(), span("m", "model")).tokens_in is None


def test_a_root_that_is_late_or_never_comes():
    calls = [span("m", "model", at=1, info=RunInfo(agent="support")), span("t", "tool", at=2)]
    assert (figures(*calls).stop, figures(*calls).agent) == ("running", "support")
    assert figures(*calls, silent=True).stop == "abandoned"
    assert figures(*calls, root()).stop == "answered"


def test_an_agent_whose_caller_reports_elsewhere_has_ended():
    assert (
        figures(span("agent", "run", "remote", took=9), span("m", "model", "agent", at=1)).stop == "answered"
    )


def test_a_cycle_and_an_end_before_its_start():
    tree = by_id(
        root(), span("a", "step", "b", at=1), span("b", "step", "a", at=2), span("t", "tool", "b", took=-1)
    )
    assert [span.depth for span in tree.values()] == [0, 1, 2, 2]
    assert tree["b"].adjusted == "its parents formed a cycle"
    assert (tree["t"].duration_s, tree["t"].adjusted) == (None, "it ended before it started")


def test_a_chain_of_33000_spans():
    chain = [span(f"s{n}", "step", f"s{n - 1}" if n else None, at=n) for n in range(33_000)]
    assert build_tree(chain)[-1].depth == 32_999


IDS = st.sampled_from("abcdefgh")
MAYBE_ID = st.none() | st.sampled_from("xy")
SPANS = st.builds(
    span,
    IDS,
    st.sampled_from(["run", "step", "tool", "model", "other"]),
    st.none() | IDS,
    at=st.integers(0, 3),
    took=st.sampled_from([None, -1.0, 0.0, 2.0]),
    name=st.sampled_from("fg"),
    instrumentation=st.sampled_from(["otel", "decorator", "wrap", "log"]),
    status=st.sampled_from(["ok", "error", "open"]),
    response_id=MAYBE_ID,
    call_id=MAYBE_ID,
    tokens_in=st.none() | st.integers(0, 9),
    asks=st.lists(st.builds(ToolCall, MAYBE_ID, st.sampled_from("fg"), st.none()), max_size=2),
    replies=st.lists(st.builds(ToolResult, MAYBE_ID, st.none(), st.none()), max_size=2),
)


@given(st.lists(SPANS, min_size=1, max_size=12), st.randoms())
def test_order_and_repeats_do_not_count_and_every_span_is_in_the_tree(spans, random):
    before = repr(spans)
    tree = build_tree(spans)
    assert build_tree(random.sample(spans * 2, 2 * len(spans))) == tree
    assert repr(spans) == before
    assert {span.id for span in spans} <= {span.id for span in tree}
    assert [span.kind for span in tree].count("run") == 1
    depths = {None: -1}
    for node in tree:
        assert node.depth == depths[node.parent] + 1
        depths[node.id] = node.depth
