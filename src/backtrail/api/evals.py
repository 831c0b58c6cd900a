"""Stores the results of `eval run`, so that versions can be compared."""

import secrets
from collections.abc import Callable
from datetime import datetime
from itertools import filterfalse

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from backtrail.api.registry import operation
from backtrail.settings import Privacy
from backtrail.trace.shortening import shortened
from backtrail.workspace import Workspace

NAMESPACE = "evals"
MAX_RESULTS = 100  # results, of all suites together
_REASONS, _REASON_CHARS = 3, 400


class CaseResult(Struct, kw_only=True):
    name: str  # the file's path in its suite, without the ending
    passed: bool
    skipped: bool = False  # it tested nothing
    why: list[str] = []  # what failed, or why it was skipped
    run: str | None = None  # the run that the case was made from
    seconds: float = 0
    cost: float | None = None
    notes: list[str] = []
    version: str | None = None  # of its agent's code

    @property
    def failed(self) -> bool:
        return not (self.passed or self.skipped)


class EvalResult(Struct, kw_only=True):
    passed: int
    failed: int
    skipped: int = 0
    cases: list[CaseResult]
    fixed: list[str] = []  # since the previous result
    broke: list[str] = []
    id: str
    at: datetime
    suite: str  # the folder of the cases
    version: str | None = None  # of the code
    model: str | None = None  # None: the agent's own, if `live`, else the recorded replies
    prompts: list[str] = []
    live: bool = False
    cost: float | None = None


@operation()
def eval_results(workspace: Workspace, suite: str | None = None, limit: int = 20) -> list[EvalResult]:
    """List eval results, newest first. A `limit` of 0 is all."""
    stored = workspace.store.kv_items(NAMESPACE)
    results = (msgspec.json.decode(stored[key], type=EvalResult) for key in sorted(stored, reverse=True))
    return [result for result in results if suite in (None, result.suite)][: limit or None]


@operation("reader", "writer", changes=True)
def keep_eval_result(workspace: Workspace, result: EvalResult) -> None:
    store, masked = workspace.store, masked_result(result, workspace.settings.privacy)
    store.kv_put(NAMESPACE, f"{result.at.timestamp():020.6f}", msgspec.json.encode(masked))
    for key in sorted(store.kv_items(NAMESPACE))[:-MAX_RESULTS]:
        store.kv_put(NAMESPACE, key, None)


def results_without(workspace: Workspace, is_private: Callable[[object], bool]) -> dict[str, bytes]:
    """Return each stored result that has a private reason or note, by its key, without those texts."""
    changed = {}
    for key, stored in workspace.store.kv_items(NAMESPACE).items():
        result = msgspec.json.decode(stored, type=EvalResult)
        for case in (case for case in result.cases if is_private([case.why, case.notes])):
            case.why, case.notes = (list(filterfalse(is_private, texts)) for texts in (case.why, case.notes))
            changed[key] = result
    return {key: msgspec.json.encode(result) for key, result in changed.items()}


def masked_result(result: EvalResult, privacy: Privacy) -> EvalResult:
    """Mask a result under a throwaway key. Nobody searches results, and running cases needs no keys."""
    from backtrail.privacy.known_values import KnownValues
    from backtrail.privacy.masker import Masker

    masker, memory = Masker(secrets.token_bytes(), privacy), KnownValues()

    def masked(text: str) -> str:
        return masker.text(text, memory)[0]

    def masked_case(case: CaseResult) -> CaseResult:
        why, notes = (
            [shortened(masked(each), _REASON_CHARS) for each in texts[:_REASONS]]
            for texts in (case.why, case.notes[::-1])
        )
        return replace(case, name=masked(case.name), why=why, notes=notes[::-1], version=None)

    return replace(
        result,
        cases=list(map(masked_case, result.cases)),
        fixed=list(map(masked, result.fixed)),
        broke=list(map(masked, result.broke)),
        suite=masked(result.suite),
        version=result.version and masked(result.version),
        model=result.model and masked(result.model),
        prompts=list(map(masked, result.prompts)),
    )
