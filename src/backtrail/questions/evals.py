"""The results of `eval run`, kept so that versions can be seen side by side."""

from datetime import datetime

import msgspec
from msgspec import Struct

from backtrail.privacy.memory import Memory
from backtrail.questions.registry import question
from backtrail.workspace import Workspace

SHELF = "evals"
KEPT = 100  # results, of all suites together
_REASONS, _REASON_CHARS = 3, 300


class CaseResult(Struct, kw_only=True):
    name: str  # the file's path in its suite, without the ending
    passed: bool
    why: list[str] = []  # what failed
    run: str | None = None  # the run that the case was made from
    seconds: float = 0
    cost: float | None = None
    notes: list[str] = []


class EvalResult(Struct, kw_only=True):
    passed: int
    failed: int
    cases: list[CaseResult]
    fixed: list[str] = []  # since the previous result
    broke: list[str] = []
    id: str
    at: datetime
    suite: str  # the folder or file that was run
    version: str | None = None  # of the code
    model: str | None = None  # None: the agent's own, if `live`, else the recorded replies
    prompts: list[str] = []
    live: bool = False
    cost: float | None = None


@question()
def eval_results(workspace: Workspace, suite: str | None = None, limit: int = 20) -> list[EvalResult]:
    """Newest first. A `limit` of 0 is all."""
    documents = workspace.store.documents(SHELF)
    results = (msgspec.json.decode(documents[key], type=EvalResult) for key in sorted(documents, reverse=True))
    return [result for result in results if suite in (None, result.suite)][: limit or None]


@question("reader", "writer", changes=True)
def keep_eval_result(workspace: Workspace, result: EvalResult) -> None:
    masker, memory = workspace.masker, Memory()
    for case in result.cases:
        case.why = [masker.error_text(why, memory)[0][:_REASON_CHARS] for why in case.why[:_REASONS]]
        case.notes = []
    scan = masker.scan(msgspec.json.encode(result))
    store = workspace.store
    store.put_document(SHELF, f"{result.at.timestamp():020.6f}", masker.mask(scan, Memory()).json)
    for key in sorted(store.documents(SHELF))[:-KEPT]:
        store.put_document(SHELF, key, None)
