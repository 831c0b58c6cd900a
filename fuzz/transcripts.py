"""Fuzzes `backtrail import`, as far as the store: python -m fuzz.transcripts -max_total_time=30"""

import io
import json
import sys
import tempfile

import atheris

with atheris.instrument_imports(include=["backtrail.ingest", "backtrail.trace"]):
    from backtrail.ingest.files.importer import Importer
    from backtrail.settings import load_settings
    from backtrail.workspace import Workspace
    from fuzz.documents import document, members, words_in

WORDS = words_in("ingest/files/*.py", "llm/messages/*.py")
FOLDER = tempfile.TemporaryDirectory()
WORKSPACE = Workspace(load_settings({"dir": FOLDER.name}))
IDS = {"trace": "a" * 32, "span": "b" * 16}


def content(data):
    """Raw bytes, or a record in one of the formats with any fields at all."""
    source = atheris.FuzzedDataProvider(data)

    def record(**fields):
        return fields | members(source, WORDS, 3)

    roles = ("user", "assistant", "tool", "assistant")
    shapes = [
        lambda: document(source, WORDS),
        lambda: record(messages=[record(role=role, content=document(source, WORDS, 3)) for role in roles]),
        lambda: record(spans=[record(traceID=IDS["trace"], spanID=IDS["span"])]),
        lambda: record(trace_id=IDS["trace"], span_id=IDS["span"], attributes={"backtrail.kind": "model"}),
        lambda: record(observations=[record(traceId="t", id="o", startTime=None, type="GENERATION")]),
        lambda: record(id="r", run_type="llm", inputs=record(), outputs=record()),
        lambda: record(trace_id=IDS["trace"], span_id=IDS["span"], attributes={"mlflow.traceRequestId": "t"}),
        lambda: record(type="assistant", sessionId="s", message=record(role="assistant", content=[record()])),
        lambda: [
            record(type=kind, payload=record()) for kind in ("session_meta", "response_item", "event_msg")
        ],
        lambda: record(events=[record(author="a", invocationId="i", content=record(parts=[record()]))]),
        lambda: record(sessionId="s", projectHash="p", messages=[record(type="gemini")]),
        None,
    ]
    shape = source.PickValueInList(shapes)
    return json.dumps(shape()).encode() if shape else data


def check(data):
    """A file gives runs that can be read back, or says why not."""
    importer = Importer(WORKSPACE)
    importer.read(io.BufferedReader(io.BytesIO(content(data))), "file", "agent")
    assert importer.result.runs or importer.result.skipped
    assert all(WORKSPACE.store.run(run) for run in importer.result.runs)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
