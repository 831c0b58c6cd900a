"""Collects eval cases as pytest tests, and keeps the runs of other tests out of the real store.

Every pytest run loads this module, so it imports most of Backtrail only when that is needed.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from backtrail.errors import BacktrailError
from backtrail.evals.marker import is_case, is_yaml
from backtrail.sdk.unit_tests import REAL_STORE, store_id

if TYPE_CHECKING:
    from backtrail.testing import CapturedRuns


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("backtrail", "Backtrail eval cases")
    for name in ("app", "model", "base-url", "judge-model", "judge-url"):
        group.addoption(f"--backtrail-{name}", help=f"As `backtrail eval run --{name}`.")
    group.addoption("--backtrail-prompt", action="append", help="As `backtrail eval run --prompt`.")
    for name in ("live-model", "live-reads", "strict"):
        group.addoption(f"--backtrail-{name}", action="store_true", help=f"As `backtrail eval run --{name}`.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Note the real store before any conftest.py can name another, in which tests may then record."""
    os.environ[REAL_STORE] = store_id()
    early_config.add_cleanup(_forget_real_store)


def _forget_real_store() -> None:
    os.environ.pop(REAL_STORE, None)


@pytest.fixture
def backtrail_runs() -> Iterator["CapturedRuns"]:
    """Captures the runs of this test, as `backtrail.testing.capture()` does."""
    from backtrail.testing import capture

    with capture() as captured:
        yield captured


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if is_yaml(file_path) and is_case(file_path):
        return CaseCollector.from_parent(parent, path=file_path)
    return None


class CaseCollector(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield CaseItem.from_parent(self, name=self.path.stem)


class CaseItem(pytest.Item):
    def runtest(self) -> None:
        try:
            why = self._failures()
        except BacktrailError as error:
            why = [str(error)]
        if why:
            pytest.fail("\n".join(why), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def _failures(self) -> list[str]:
        from backtrail.evals.files import read_suite
        from backtrail.evals.running import Plan, run_cases
        from backtrail.replay.recording import Experiment
        from backtrail.settings import load_settings

        option = self.config.option
        experiment = Experiment(
            model=option.backtrail_model,
            prompts=tuple(option.backtrail_prompt or ()),
            base_url=option.backtrail_base_url,
            live_model=option.backtrail_live_model,
            live_reads=option.backtrail_live_reads,
        )
        plan = Plan(
            experiment=experiment,
            app=option.backtrail_app,
            judge_model=option.backtrail_judge_model,
            judge_url=option.backtrail_judge_url,
            strict=option.backtrail_strict,
        )
        [result] = run_cases(read_suite(self.path).cases, plan, load_settings())
        for note in result.notes:
            self.warn(pytest.PytestWarning(note))
        if result.skipped:
            pytest.skip(result.why[0])
        return result.why
