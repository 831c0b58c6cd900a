"""Both stores give the same summaries, signals and suspects."""

import gzip

import time_machine
from msgspec import structs

from backtrail.api.analysis import signals
from backtrail.api.runs import runs, show
from backtrail.settings import load_settings
from backtrail.store.interface import Batch, RunPart
from backtrail.store.migrate import migrate
from backtrail.store.sqlite.dump import dump_runs
from backtrail.trace.times import now
from backtrail.workspace import Workspace
from tests.ingest.reading import import_bytes
from tests.store.clickhouse_backend import fresh_url


def answers(workspace, shown):
    listed = [run.summary for run in runs(workspace, limit=0)]
    figures = structs.asdict(signals(workspace)) | {"storage": None}
    return listed, figures, [show(workspace, run) for run in shown]


def on_clickhouse(url):
    return Workspace(load_settings({"store": url}))


def test_the_airline_transcripts(shared, workspace, url):
    content = gzip.decompress((shared / "chats/tau-airline/gpt-4o-airline.json.gz").read_bytes())
    with on_clickhouse(url) as other:
        start = now()
        for each in (workspace, other):
            with time_machine.travel(start):  # transcripts have no times, and take the hour of their import
                import_bytes(each, content)
        troubled = [run.summary.id for run in runs(workspace, limit=0) if run.summary.rejections]
        expected = answers(workspace, troubled[::6])
        assert answers(other, troubled[::6]) == expected
    assert len(expected[0]) == 200 and any(view.suspects for view in expected[2])


def test_the_demo_whether_migrated_or_written(demo, workspace, url):
    shown = ["last-failed", "last"]
    expected = answers(workspace, shown)
    assert expected[1]["findings"] and expected[2][0].suspects
    with on_clickhouse(url) as migrated:
        assert migrate(workspace.store, migrated.store, lambda so_far: None).ok
        assert answers(migrated, shown) == expected
    with fresh_url() as second, on_clickhouse(second) as written:
        for page in dump_runs(workspace.store.database):
            written.store.write(Batch([RunPart(run.id, run.spans, run.sealed, run.mentions) for run in page]))
        written.store.write(Batch(feedback=workspace.store.feedback()))
        assert answers(written, shown) == expected
