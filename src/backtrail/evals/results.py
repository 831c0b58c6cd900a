"""Sums up a suite's result, compares it with the previous one, and stores it."""

import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from backtrail.api.evals import CaseResult, EvalResult, keep_eval_result, masked_result
from backtrail.errors import BacktrailError
from backtrail.render.formatting import clipped
from backtrail.replay.recording import Experiment
from backtrail.sdk.versions import git_commit
from backtrail.settings import Settings
from backtrail.trace.times import now
from backtrail.workspace import Workspace

_PREVIOUS = Path(".backtrail", "previous.json")


def conclude(
    path: Path, cases: Sequence[CaseResult], experiment: Experiment, settings: Settings
) -> EvalResult:
    """Return the suite's result, and save each verdict beside the cases for next time. Git ignores it."""
    folder = path if path.is_dir() else path.parent
    before = _previous(folder)
    _save_verdicts(folder, before | {case.name: case.passed for case in cases if not case.skipped})
    costs, versions = [case.cost for case in cases], sorted({case.version for case in cases if case.version})
    return EvalResult(
        passed=sum(case.passed for case in cases),
        failed=sum(case.failed for case in cases),
        skipped=sum(case.skipped for case in cases),
        cases=list(cases),
        fixed=[case.name for case in cases if case.passed and before.get(case.name) is False],
        broke=[case.name for case in cases if case.failed and before.get(case.name)],
        id=secrets.token_hex(8),
        at=now(),
        suite=_portable(folder, settings.project),
        version=clipped(", ".join(versions)) or settings.version or git_commit(settings.project),
        model=experiment.model,
        prompts=[Path(prompt).name for prompt in experiment.prompts],
        live=experiment.asks_model,
        cost=None if None in costs else round(sum(filter(None, costs)), 12),
    )


def keep(result: EvalResult, settings: Settings) -> None:
    """Store the result for the Evals page, if a store exists. A failure only logs a warning."""
    if not (settings.url or settings.store or any(settings.dir.glob("*.db"))):
        return
    try:
        with Workspace(settings) as workspace:
            keep_eval_result(workspace, masked_result(result, settings.privacy))
    except BacktrailError as error:
        logging.getLogger("backtrail").warning("Backtrail: the result is not on the Evals page. %s", error)


def _previous(folder: Path) -> dict[str, bool]:
    try:
        return msgspec.json.decode((folder / _PREVIOUS).read_bytes(), type=dict[str, bool])
    except (OSError, ValueError):
        return {}


def _save_verdicts(folder: Path, verdicts: dict[str, bool]) -> None:
    file = folder / _PREVIOUS
    with suppress(OSError):  # cases may be mounted read-only
        file.parent.mkdir(exist_ok=True)
        file.with_name(".gitignore").write_text("*\n")
        file.write_bytes(msgspec.json.encode(verdicts))


def _portable(folder: Path, project: Path) -> str:
    folder, project = folder.resolve(), project.resolve()
    return folder.relative_to(project).as_posix() if project in folder.parents else folder.name
