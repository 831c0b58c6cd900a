"""The query syntax and the search, from recorded runs to every surface."""

import gzip
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import backtrail
from backtrail.api.runs import run_groups, runs
from backtrail.api.syntax import parse_query, term
from backtrail.errors import BacktrailError
from backtrail.ingest.otlp.requests import read_traces
from backtrail.privacy.known_values import KnownValues
from backtrail.settings import load_settings
from backtrail.workspace import Workspace
from drills.load import add_span, new_request
from tests.ingest.reading import import_bytes

MARIA = "maria.lopez@example.com"
RUNS = {
    "refund": ("Support", MARIA, f"Please refund the order of {MARIA}", "refund_order", "gold"),
    "status": (
        "Support",
        "u-123",
        f"Status for {MARIA} and Anna Nowak, phone +48 601 234 567",
        "look",
        "free",
    ),
    "cancel": (
        "billing",
        "u-124",
        "昨日の注文をキャンセルしたいです。我想退款 John Smith",
        "look",
        'a "b": c*',
    ),
}


def record(workspace):
    request, scope = new_request()
    ids = {}
    for place, (name, (agent, user, said, tool, plan)) in enumerate(RUNS.items(), 1):
        trace = bytes([place * 17]) * 16
        about = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent, "user.id": user}
        root = add_span(scope, trace, b"", agent, about)
        reply = json.dumps(
            {
                "filler": "word " * 200,
                "booking": f"{name.upper()}-{place}471",
                "code": "HATHAT"[place:] + "XY",
            }
        )
        call = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
        call |= {"gen_ai.tool.call.arguments": json.dumps({"said": said}), "gen_ai.tool.call.result": reply}
        add_span(scope, trace, root.span_id, tool, call)
        ids[trace.hex()] = name, plan, place
    spans = read_traces(request.SerializeToString(), json=False).spans
    for span in spans:
        if span.parent is None:
            _, span.info.tags["plan"], span.duration_s = ids[span.run]
    workspace.pipeline.write(spans)
    return {run: about[0] for run, about in ids.items()}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("queries")
    with Workspace(load_settings({"dir": folder, "keys": folder / "keys"})) as workspace:
        names = record(workspace)
        yield (
            workspace,
            lambda **filters: " ".join(sorted(names[r.summary.id] for r in runs(workspace, **filters))),
        )


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("refund tool:refund_order duration<2 tag.plan:gold -stop:error", "refund"),
        ("agent:support", "refund status"),
        ("Agent:SUP* -tool:look", "refund"),
        ("duration > 1500ms duration:<=3s", "cancel status"),
        ("duration!=2 tool=look", "cancel"),
        ("-cost>0", "cancel refund status"),
        ("cost:*", ""),
        ('env:"" tag.plan:*', "cancel refund status"),
        (term("tag.plan", 'a "b": c*'), "cancel"),
        ("user:u-123", "status"),
        (f"user:{MARIA.upper()}", "refund"),
        (f"-user:{MARIA} -cancel-3471", "status"),
        (f"-{MARIA}", "cancel"),
        ("refund Maria Lopez <maria.lopez@example.com> tool:refund_order", "refund"),
    ],
)
def test_the_syntax(recorded, where, expected):
    assert recorded[1](where=where) == expected


@pytest.mark.parametrize(
    "pasted",
    [
        *("{}", "<{}>", '"{}"', "'{}'", "“{}”", "{},", "{};", "{}.", "({})", "mailto:{}", "<mailto:{}>"),
        *("Maria Lopez <{}>", '"Lopez, Maria" <{}>', "maria lopez <{}>", "María de la Cruz<{}>"),
        *("From: M. Lopez <{}>", "Maria Lopez [mailto:{}]", "mailto:{}?subject=Hi", "word {}", "{}, word"),
    ],
)
def test_an_address_as_pasted_finds_the_runs_of_the_bare_address(recorded, pasted):
    text = pasted.format(MARIA)
    assert recorded[1](search=text) == recorded[1](where=text) == "refund status"


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ("status-2471", "status"),
        ("2471", "status"),
        ("#1471, refund", "refund"),
        ("athatxy", "refund"),
        ("キャンセル", "cancel"),
        ("退款", "cancel"),
        ("注文 ｷｬﾝｾﾙ", "cancel"),
        ("退会", ""),
        ("phone +48 601 234 567", "status"),
        ("status Anna Nowak", "status"),
        ("Anna Smith", ""),
        ("22222222", "status"),
        ("33" * 16, "cancel"),
        ("Error: nothing", ""),
        ("???", ""),
    ],
)
def test_search(recorded, search, expected):
    assert recorded[1](search=search) == recorded[1](where=search) == expected


def test_a_run_is_found_by_its_name_and_by_its_users_pseudonym(recorded):
    workspace, found = recorded
    [run] = runs(workspace, where="tag.plan:free")
    assert found(where=run.summary.name) == found(where=term("user", run.summary.user)) == "status"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"where": "tol:x"}, "Unknown field 'tol'. Did you mean tool?"),
        ({"where": "tags.plan:x"}, "Did you mean tag.plan?"),
        ({"where": "tag:x"}, "Did you mean tag.NAME?"),
        ({"where": "cost>cheap"}, "cost takes a number"),
        ({"where": "cost>1e999"}, "cost takes a number"),
        ({"where": "tool:a OR tool:b"}, "A query has no OR"),
        ({"where": "refund not stop:answered"}, "Put a minus"),
        ({"where": "tool>3"}, "tool is text"),
        ({"where": "tool:"}, "tool needs a value"),
        ({"where": 'tool:"a b'}, "no closing quote"),
        ({"where": "stop:done"}, "'done' is not a valid stop. Use one of: answered"),
        ({"where": "x" * 1001}, "at most 1000 characters"),
        ({"sort": "tool"}, "Group by it instead"),
        ({"sort": "price"}, "Unknown field 'price'"),
        ({"user": "x"}, "Put it in a query: where=user:VALUE"),
        ({"since": "1h", "until": "2h"}, "starts after it ends"),
    ],
)
def test_a_mistake_is_named(recorded, given, message):
    with pytest.raises(BacktrailError, match=re.escape(message)):
        runs(recorded[0], **given)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text("ab.:<>=-*\"'\\ @“", max_size=8), st.text("ab.:<=*\"'\\ ", min_size=1, max_size=5))
def test_any_value_and_tag_name_can_be_written_as_a_term(recorded, value, name):
    if name.strip(".") == name:
        [parsed] = parse_query(term(f"tag.{name}", value))
        assert (parsed.field, parsed.value) == (f"tag.{name}", value)
    try:
        runs(recorded[0], where=f"{name}{value}")
    except BacktrailError as error:
        assert str(error).endswith(".")


def test_cursors_page_through_a_sorted_list(recorded):
    workspace, _ = recorded
    first, second, third = runs(workspace, sort="-duration")
    assert runs(workspace, sort="-duration", before=first.cursor, limit=1) == [second]
    assert runs(workspace, sort="-duration", after=third.cursor, limit=5) == [first, second]
    assert [group.key for group in run_groups(workspace, group_by="agent", sort="-duration")] == [
        "billing",
        "Support",
    ]


def test_a_field_name_that_is_not_valid_unicode_has_no_values(recorded):
    assert [(group.key, group.runs) for group in run_groups(recorded[0], group_by="tag.\udcff")] == [
        (None, 3)
    ]


def test_allow_keys_keeps_a_user_readable_but_never_a_credential(tmp_path):
    with Workspace(load_settings({"privacy": {"allow_keys": ["user"]}})) as workspace:
        record(workspace)
        assert {group.key for group in run_groups(workspace, group_by="user")} == {MARIA, "u-123", "u-124"}
        assert [run.summary.user for run in runs(workspace, where=f"user:{MARIA}")] == [MARIA]
        known = KnownValues()
        assert workspace.masker.identity("sk-proj-" + "aB3" * 16, known)[0].startswith("<secret:")


def test_the_commands_and_connect_take_the_same_query(workspace, cli):
    record(workspace)
    where = "agent:support -tag.plan:gold"
    listed = cli("runs", "--where", where, "--sort=-cost", "--json")
    assert [run["tools"] for run in listed] == [["look"]]
    assert json.loads(cli("export", "--where", where, "--format", "jsonl").stdout) == listed[0]
    assert re.search(r"look +2 +0 .* 2 s +3 s", cli("runs", "--group-by", "tool").stdout)
    assert "Unknown field 'tol'" in cli("eval", "add", "--where", "tol:x", status=2).stderr
    with backtrail.connect() as connection:
        assert [run.id for run in connection.runs(where=where)] == [listed[0]["id"]]
        assert [group.runs for group in connection.runs(group_by="tool")] == [2, 1]


def test_every_reservation_id_finds_the_airline_runs_that_hold_it(shared, workspace):
    content = gzip.decompress((shared / "chats/tau-airline/gpt-4o-airline.json.gz").read_bytes())
    order = import_bytes(workspace, content).runs
    chats = [json.dumps(each["traj"]) for each in json.loads(content)]
    numbers = sorted({n for chat in chats for n in re.findall(r'reservation_id\\": \\"(\w{6})\\"', chat)})
    assert len(numbers) == 100
    for number in numbers:
        holding = {run for run, chat in zip(order, chats, strict=True) if number in chat}
        assert {run.summary.id for run in runs(workspace, search=number, limit=0)} == holding, number
