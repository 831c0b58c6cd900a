"""`backtrail.testing`, and how a project's tests stay out of its real store."""

import os
import subprocess
import sys

import freezegun
import pytest

import backtrail
from backtrail.api.runs import runs
from backtrail.testing import capture

TESTS = """
import subprocess, sys, unittest
import backtrail

@backtrail.tool(effect="write")
def save(): return "saved"

class Saving(unittest.TestCase):
    def test_save(self):
        assert save() == "saved"
        assert backtrail.flush()
        assert backtrail.connect().show("last").run.writes == 1

def test_in_a_child():
    subprocess.run([sys.executable, "-c", "import test_agent; test_agent.save()"], check=True)

def test_fixture(backtrail_runs):
    save()
    assert [call.result for call in backtrail_runs.tool_calls()] == ["saved"]
"""


@backtrail.tool(effect="irreversible")
def refund(order, email):
    return {"refunded": order}


def test_a_test_asserts_on_the_runs_that_it_captured(data_dir):
    with capture() as captured:
        with backtrail.run("support"):
            refund("ZAM-1", "anna@example.com")
        assert captured.last.run.irreversible == 1
    captured.assert_called("refund", email="anna@example.com")
    captured.assert_not_called("refund", order="ZAM-2")
    assert captured.tool_calls("refund")[0].result == {"refunded": "ZAM-1"}
    with pytest.raises(AssertionError, match=r"refund was not called with .*ZAM-2.* The calls were: refund"):
        captured.assert_called("refund", order="ZAM-2")
    with pytest.raises(AssertionError, match="refund was called"):
        captured.assert_not_called("refund")
    assert not data_dir.exists()


def test_runs_are_captured_under_a_frozen_clock():
    with freezegun.freeze_time("2026-09-21"), capture() as captured:
        refund("ZAM-1", "anna@example.com")
    assert captured.last.run.started_at.year == 2026


@pytest.mark.parametrize(
    ("command", "variables", "stored"),
    [
        (["pytest", "-p", "no:cacheprovider"], {}, 0),
        (["unittest"], {}, 0),
        (["pytest", "-p", "no:cacheprovider"], {"BACKTRAIL_RECORD_TESTS": "1"}, 2),
    ],
)
def test_unit_tests_record_into_the_real_store_only_when_asked(
    tmp_path, workspace, command, variables, stored
):
    (tmp_path / "test_agent.py").write_text(TESTS)
    (scratch := tmp_path / "scratch").mkdir()
    only_ours = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "backtrail.pytest_plugin"}
    environment = os.environ | only_ours | variables | {"TMPDIR": str(scratch)}
    done = subprocess.run([sys.executable, "-m", *command], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (len(runs(workspace)), list(scratch.glob("backtrail*"))) == (stored, [])
