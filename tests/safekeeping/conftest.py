from datetime import timedelta

import pytest

import backtrail
from backtrail.questions import keeping
from backtrail.trace.times import now


@pytest.fixture
def prune(workspace):
    """Prunes as of that much later."""

    def later(**span):
        assert backtrail.flush(30)
        return keeping.prune(workspace, (now() + timedelta(**span)).isoformat())

    return later
