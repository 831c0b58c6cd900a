"""No write tool runs before its intent is on disk."""

from collections.abc import Sequence

from backtrail.errors import StoreUnavailable
from backtrail.trace.raw import RawSpan
from backtrail.workspace import Workspace

_MOST_LEARNT = 10_000
_learnt: set[str] = set()  # span ids; else each call of a fast loop would read all those before it again


def record_intent(workspace: Workspace, span: RawSpan, earlier: Sequence[RawSpan]) -> None:
    """`earlier` are spans that the writer has yet to read. They may tell what in these arguments is a
    credential or confidential, which must not even be sealed."""
    try:
        pipeline = workspace.pipeline
        unread = [other for other in earlier if other.id not in _learnt and other is not span]
        ended = [other.id for other in unread if other.status != "open"]
        pipeline.learn([*unread, span])
        if len(_learnt) > _MOST_LEARNT:
            _learnt.clear()
        _learnt.update(ended)
        pipeline.auditor.intend(span, pipeline.memory_of(span))
    except Exception as error:
        span.effect = None  # it had none, and its trace must not wait for the same broken log
        raise StoreUnavailable(
            f"{span.name} did not run, as its audit entry cannot be stored: {error}"
        ) from error
    span.audited = True
