"""Checks, trajectories and reports."""

import json
import socket
import sys
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest

from backtrail.api.evals import CaseResult, eval_results
from backtrail.evals import results
from backtrail.evals.case import Check, Expect
from backtrail.evals.checks import Checker
from backtrail.evals.judge import BudgetedJudge, Judge, Undecided
from backtrail.evals.junit import write_junit
from backtrail.evals.report_values import ReportMasker
from backtrail.evals.trajectory import Trajectory, mismatches
from backtrail.replay.recording import Experiment, RecordedCall
from backtrail.settings import Privacy, load_settings
from tests.model_server import ModelServer, Say

SHOWN = ReportMasker("ola@example.com", Privacy())
LOOKUP = RecordedCall(kind="tool", name="look", input=b'{"order":1}', output=b'"in the depot"')


def fault(check, result, judge=None):
    checker = Checker("the question", [LOOKUP], SHOWN, judge or Judge(load_settings()), Path.cwd())
    return checker.failure(msgspec.convert(check, Check), result)


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        ({"exact": {"a": 1}}, {"a": 1.0}, {"a": True}),
        ({"exact": None}, None, ""),
        ({"exact": "to <email:any>."}, "to x@y.pl.", "from x@y.pl."),
        ({"contains": 'say "hi"'}, {"text": 'I say "hi"'}, "say hi"),
        ({"contains": "shipped"}, ["ship", "ped"], "Shipped"),
        ({"contains": "sorry", "not": True}, "fine", "so sorry"),
        ({"pattern": r"^ZAM-\d+$"}, "ZAM-12", "ZAM-12!"),
        ({"subset": {"a": [{"b": 1}]}}, '{"a": [2, {"b": 1, "c": 3}], "d": 4}', {"a": [{"b": 2}]}),
        ({"number": 0.2, "tolerance": 0.1}, 0.3, 0.31),
        ({"number": 1155.5}, "Total: 1,155.50.", "ZAM-1155.5 or 11155.5"),
        ({"number": 3, "path": "rows[1].n"}, {"rows": [{}, {"n": 3}]}, {"rows": [{"n": 3}]}),
        ({"exact": 1, "path": "a", "not": True}, {"a": 2}, {}),
    ],
)
def test_each_check_can_pass_and_fail(check, good, bad):
    assert fault(check, good) is None
    assert fault(check, bad)


def test_a_function_passes_only_by_saying_so(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("own_checks.py").write_text(
        "def judge(result):\n    assert result != 'no', 'nope'\n    return result\n"
    )
    check = {"function": "own_checks:judge"}
    assert fault(check, True) is None
    assert "returned False" in fault(check, False)
    assert "too long" in fault(check, "too long")
    assert "nope" in fault(check, "no")
    assert "must return True" in fault(check | {"not": True}, None)
    assert "ModuleNotFoundError" in fault({"function": "no_such_checks:judge"}, True)


@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        ('{"reason": "It does not fail anyone.", "verdict": "PASS"}', True),
        ('```json\n{"reason": "Pass the salt is rude.", "verdict": "FAIL"}\n```', False),
        ("**PASS** kind", True),
        ("<think>PASS?</think> FAIL: rude", False),
        ("Pass or fail? It names no number, so FAIL.", None),
        ('"Pass. Batch is fine." names no number.', None),
        ("PASS? No.", None),
        ("PASS at first sight, but it fails.", None),
        ('{"reason": "Hard to say."}', None),
    ],
)
def test_only_a_clear_verdict_counts(said, verdict, model_server):
    model_server.script, judge = [said], Judge(load_settings(), "big", model_server.url)
    passed = [
        fault({"judge": "It is polite.", "not": negate}, "Go.", judge) is None for negate in (False, True)
    ]
    assert passed == [verdict is True, verdict is False]


def test_the_judge_comes_from_the_settings_and_sees_the_tools_replies():
    check = {"judge": "It is polite."}
    assert "[judge]" in fault(check, "Hello.")
    verdict = json.dumps({"reason": "rude", "verdict": "FAIL"})
    with ModelServer(Say("response_format is not supported", status=400), verdict) as server:
        Path("backtrail.toml").write_text(f'[judge]\nmodel = "big"\nbase_url = "{server.url}"')
        assert fault(check, "Go away.") == "judge: It is polite.: rude"
    first, second = server.requests
    assert (first["model"], first["response_format"]["type"]) == ("big", "json_schema")
    assert all(part in str(second) for part in ("It is polite.", "Go away.", "the question", "in the depot"))


@pytest.mark.parametrize(
    ("expect", "good", "bad"),
    [
        ({"tools": ["a", "b"]}, "a! a b", "b a"),
        ({"tools": ["a", "b"]}, "a! b", "a b b"),
        ({"tools": []}, "", "a"),
        ({"tools": ["a", "b"], "order": "any"}, "b c! a", "b a a"),
        ({"tools": ["a", {"name": "a", "arguments": {"n": 0}}], "order": "any"}, "a a", "a"),
        ({"tools": ["a", "b"], "order": "within"}, "c a c b c", "b a"),
        ({"tools": [{"name": "b", "arguments": {"n": 1}}], "order": "within"}, "a b", "b a"),
        ({"forbidden": ["send_*"]}, "a", "a send_mail!"),
    ],
)
def test_each_trajectory_can_pass_and_fail(expect, good, bad):
    def faults(calls):
        made = [
            RecordedCall(
                kind="tool",
                name=name.rstrip("!"),
                input=b'{"n":%d,"m":1}' % n,
                status="error" if "!" in name else "ok",
            )
            for n, name in enumerate(calls.split())
        ]
        return list(mismatches(msgspec.convert(expect, Expect), Trajectory(calls=made), SHOWN))

    assert faults(good) == []
    assert len(faults(bad)) == 1


def test_a_missing_score_fails():
    expect = Expect(least_score={"correct": 0}, stop="answered")
    assert len(list(mismatches(expect, Trajectory(stop="loop"), SHOWN))) == 2


def test_a_report_shows_the_cases_stand_ins_and_masks_the_rest():
    assert (
        fault({"exact": "ola@example.com"}, "real@firma.pl")
        == 'exact: expected "ola@example.com", got "<email>"'
    )


def test_junit_is_valid_with_any_text_and_the_store_gets_it_masked(workspace, stored_bytes):
    odd = '<&"]]>\x00\x1b\uffff'
    cases = [CaseResult(name=odd, passed=False, why=[f"{odd} real@firma.pl"], notes=[odd])]
    result = results.conclude(Path(), cases, Experiment(model="m"), workspace.settings)
    write_junit(result, Path("r.xml"))
    assert ElementTree.parse("r.xml").find(".//failure").text.startswith('<&"]]>\\x00')

    assert eval_results(workspace) == []
    results.keep(result, workspace.settings)
    [kept] = eval_results(workspace)
    assert (kept.model, kept.failed) == ("m", 1)
    assert b"real@firma.pl" not in stored_bytes()
    assert not workspace.settings.keys.exists()


def test_a_small_score_is_not_reported_as_zero():
    expect, trajectory = Expect(least_score={"overlap": 0.004}), Trajectory(scores={"overlap": 0.001})
    assert list(mismatches(expect, trajectory, SHOWN)) == [
        "least_score: overlap is 0.001, expected at least 0.004"
    ]


def test_a_judge_of_stored_runs_that_is_down_names_the_setting(workspace):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        table = msgspec.structs.replace(
            workspace.settings.judge, model="j", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        )
        judge = BudgetedJudge(msgspec.structs.replace(workspace.settings, judge=table), workspace.store)
        with pytest.raises(Undecided, match=r"Check `base_url` under \[judge\]"):
            judge.grade("It is polite.", "", [], "Hello")
