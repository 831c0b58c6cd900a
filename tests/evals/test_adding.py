"""What a case expects of a run, good or bad."""

from pathlib import Path

import pytest

import backtrail
from backtrail.errors import BacktrailError
from backtrail.evals import adding
from backtrail.evals.case import Check, Expect, ExpectedStep
from backtrail.evals.files import parse_case


@backtrail.tool(effect="read")
def stock(item):
    if item == "typo":
        raise backtrail.Rejected("no such item", kind="not_found")
    return 7


@backtrail.run("stock for anna.nowak@firma.pl")
def agent(*items):
    for item in items:
        try:
            count = stock(item)
        except backtrail.Rejected:
            continue
    return f"We have {count}, anna.nowak@firma.pl."


@pytest.fixture
def add(workspace):
    def add(**options):
        assert backtrail.flush(30)
        prepared = adding.prepare(workspace, "last", Path("cases"), **options)
        adding.write(Path(prepared.summary.file), prepared.text)
        return parse_case(prepared.text.encode(), "case"), prepared

    return add


def test_a_good_run_is_expected_again_but_not_its_corrected_slip(add):
    agent("typo", "nail")
    case, prepared = add()
    assert case.expect.tools == [ExpectedStep(name="stock", arguments={"item": "nail"})]
    assert case.expect.result[0].exact.startswith("We have 7, <email:any>.")
    assert case.tools[0].rejected.kind == "not_found"
    assert "nowak" not in prepared.summary.file + prepared.text


def test_a_wrong_run_sets_no_standard_and_its_case_cannot_pass(add, recorded, cli):
    agent("nail")
    backtrail.feedback(recorded().run.id, "wrong")
    case, prepared = add()
    assert case.expect.is_empty
    assert "We have" not in prepared.text
    assert "--expect" in prepared.summary.warnings[0]
    assert "nothing to check" in cli("eval", "run", "cases", status=1).stdout

    assert add(expect=["We have 8"])[0].expect == Expect(
        result=[Check(contains="We have 8")], stop="answered"
    )
    assert "cannot tell them apart" in add(expect=["We have"], force=True)[1].summary.warnings[0]


def test_a_crashed_run_is_expected_only_to_answer(add):
    with pytest.raises(UnboundLocalError):
        agent("typo")
    assert add()[0].expect == Expect(stop="answered")


def test_expecting_another_answer_drops_the_trajectory(add):
    agent("nail")
    assert add(expect=["We have 7"])[0].expect.tools
    assert add(expect=["We have 8"], force=True)[0].expect.tools is None


def test_an_expected_text_gets_the_stand_ins_also_for_a_pseudonym(add, recorded):
    agent("anna.nowak@firma.pl")
    shown = recorded().spans[0].output.preview.split()[3].rstrip(".")
    case, _ = add(expect=["anna.nowak@firma.pl", shown])
    assert [check.contains for check in case.expect.result] == case.input["items"] * 2
    assert case.input["items"][0].endswith("@example.com")


def test_names_that_remain_are_listed_and_can_be_masked(cli, recorded):
    agent("Zorblatt bolt")
    run = recorded().run.id
    assert "Zorblatt" in cli("eval", "add", run, "--dry-run").stdout
    assert not Path("evals").exists()
    [case] = cli("eval", "add", run, "--mask", "Zorblatt", "--json")["cases"]
    assert case["name_like"] == []
    assert "Zorblatt" not in Path(case["file"]).read_text()


def test_an_edited_case_is_not_replaced_unasked(add):
    agent("nail")
    file = Path(add()[1].summary.file)
    add()
    file.write_text(file.read_text() + "# mine\n")
    with pytest.raises(BacktrailError, match="--force"):
        add()
    assert file.read_text().endswith("# mine\n")


def test_an_error_loses_its_paths(add):
    @backtrail.tool(effect="read")
    def load():
        raise OSError("cannot open /home/zofia/books/ledger.csv")

    with pytest.raises(OSError), backtrail.run("loader"):
        load()
    assert add()[0].tools[0].error.message == "cannot open <path:any>"


@pytest.mark.parametrize("arguments", [(), ("last", "--failed"), ("--failed",), ("last", "--expect", " ")])
def test_bad_usage_exits_2(cli, recorded, arguments):
    agent("nail")
    recorded()
    cli("eval", "add", *arguments, status=2)
    assert not Path("evals").exists()


def test_a_confidential_reply_is_said_to_be_blank(add):
    with backtrail.run("board"):
        backtrail.tool(effect="read", confidential=True, name="memo")(lambda: {"text": "We merge."})()
    assert any("memo is confidential" in warning for warning in add()[1].summary.warnings)
