"""Sends and imports the largest input of each shape that the limits allow. Neither may take 512 MiB."""

import base64
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count

from faker import Faker

from backtrail.store.batching import MAX_SPANS
from drills.load import PROTOBUF, add_span, new_request
from tests.serving import Server

MIB = 2**20
CAP_MB = 512 * 1.024  # peaks are counted in thousands of KiB
_RUNS = 85  # that the server is sent
_faker = Faker()
_faker.seed_instance(1)
_PARAGRAPHS = [_faker.paragraph(20) for _ in range(300)]
_NAMES = [_faker.name() for _ in range(5000)]


def _filled(size, make, joint):
    parts, numbers = [], count()
    while (size := size - len((part := make(next(numbers))).encode()) - 2) > 0:
        parts.append(part)
    return joint.join(parts)


def _person(number):
    phone = f"+1 415 {random.randint(200, 999)} {random.randint(1000, 9999)}"
    return {"id": number, "name": random.choice(_NAMES), "email": f"user{number}@example.com", "phone": phone}


def prose(size):
    return _filled(size, lambda _: random.choice(_PARAGRAPHS), " ")


def with_emoji(size):
    return "😀" + prose(size - 4)


def image(size):
    return base64.b64encode(os.urandom(int(size) * 3 // 4)).decode()


def table(size):
    return "id,name,email,phone\n" + _filled(size, lambda n: ",".join(map(str, _person(n).values())), "\n")


def rows(size):
    return "[" + _filled(size * 0.8, lambda n: json.dumps(_person(n)), ",") + "]"


def _chat(texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def _tool_span(text):
    return {"backtrail.kind": "tool", "backtrail.output": text}


def _model_span(texts):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": os.urandom(8).hex(),
        "gen_ai.input.messages": json.dumps(_chat(texts), ensure_ascii=False),
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "content": "It comes to 1234.56."}]),
    }


def _requests(mib):
    """Yield each request's spans. Personal data comes first, as its small objects pin the most memory."""
    yield [_tool_span(rows(7.9 * mib))]
    yield [_tool_span(table(2.9 * mib))]
    yield [_tool_span(table(mib / 16)) for _ in range(64)]
    yield [_tool_span(with_emoji(31 * mib)) for _ in range(2)]
    yield [_tool_span(with_emoji(7.9 * mib)) for _ in range(8)]
    for make, size, messages in (
        (image, 7.5, 4),
        (with_emoji, 7.5, 4),
        (with_emoji, 3.9, 4),
        (prose, 0.01, 3000),
    ):
        yield [_model_span(make(size * mib) for _ in range(messages)) for _ in range(2)]


def _as_runs(spans):
    request, scope = new_request()
    for attributes in spans:
        add_span(scope, os.urandom(16), b"", "call", attributes)
    return request


def _long_run(mib):
    """Yield a run of as many calls as it may have, most of them in one request."""
    trace, root = os.urandom(16), os.urandom(8)
    for calls in (0.9 * MAX_SPANS, 0.1 * MAX_SPANS - 1):
        request, scope = new_request()
        for number in range(int(calls * mib / MIB)):
            call = _tool_span(f"😀 {number} {_PARAGRAPHS[0][:400]}") | {
                "backtrail.input": f'{{"n": {number}}}'
            }
            add_span(scope, trace, root, "call", call)
        yield request
    request, scope = new_request()
    add_span(scope, trace, b"", "job", {"backtrail.kind": "run"}).span_id = root
    yield request


def _with_reply(text):
    return [
        {"role": "assistant", "tool_calls": [{"id": "c", "name": "export"}]},
        {"role": "tool", "tool_call_id": "c", "content": text},
        {"role": "assistant", "content": "It comes to 1234.56."},
    ]


def _records(mib):
    yield _with_reply(rows(7.9 * mib))
    yield _with_reply(with_emoji(15.9 * mib))
    yield _chat(with_emoji(5.3 * mib) for _ in range(3))
    yield _chat(prose(size * mib) for size in (31.9, 31.9, 31.9, 15.9))
    yield _chat(prose(15.9 * mib) for _ in range(8))
    yield _chat(prose(3000) for _ in range(int(20_000 * mib / MIB)))


def _server_peak(folder, mib):
    def one_core():  # a 512 MB container runs one process too
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    pin = one_core if hasattr(os, "sched_setaffinity") else None
    with Server(folder, before_start=pin) as server, server.client() as exporter:
        for request in chain(map(_as_runs, _requests(mib)), _long_run(mib)):
            body = request.SerializeToString()
            reply = exporter.post("/v1/traces", content=body, headers=PROTOBUF, timeout=300)
            assert (reply.status_code, reply.content) == (200, b""), reply.content
        time.sleep(20 * mib / MIB)  # for the server's own reading of the long run
        with server.client("reader") as reader:
            runs = reader.get("/api/runs?limit=1000").json()
            assert len(runs) == _RUNS
            with ThreadPoolExecutor() as tabs:
                pages = tabs.map(
                    lambda _: reader.get("/runs/last", follow_redirects=True, timeout=300), range(3)
                )
                assert [page.status_code for page in pages] == [200] * 3
            assert reader.get("/api/runs/last").json()["run"]["tool_calls"] >= MAX_SPANS * mib / MIB - 2
            call = reader.get(f"/api/runs/{runs[-1]['id']}").json()["spans"][-1]
            opened = reader.post(f"/runs/{call['run']}/whole", data={"span": call["id"]}, timeout=300)
            assert opened.status_code == 200
        return server.peak_megabytes()


def _import_peak(folder, mib):
    folder.mkdir()
    with (folder / "chats.jsonl").open("w", encoding="utf-8") as file:
        written = [print(json.dumps(each, ensure_ascii=False), file=file) for each in _records(mib)]
    # The command reports its own peak, since the system's figure for a child starts at its parent's size.
    command = (
        "import atexit, sys; from backtrail.cli.main import main; "
        "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", command, "import", file.name, "--json"],
        env=os.environ | {"BACKTRAIL_DIR": str(folder)},
        capture_output=True,
        text=True,
        check=True,
    )
    result = json.loads(done.stdout)
    assert (len(result["runs"]), result["skipped"]) == (len(written), [])
    peak, code = (int(done.stderr.partition(name)[2].split()[0]) for name in ("VmHWM:", "RssFile:"))
    return (peak - code) / 1e3  # under a cap, the system drops the pages of code


def drill(folder, size=1):
    """`size` is the share of the limits that the input takes."""
    peaks = _server_peak(folder / "server", size * MIB), _import_peak(folder / "import", size * MIB)
    result = "all is stored; peak memory {:.0f} MB in the server and {:.0f} MB in `import`".format(*peaks)
    assert max(peaks) < CAP_MB, result
    return result
