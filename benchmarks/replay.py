"""What `wrap` adds to a call, and how long a replay takes: python -m benchmarks.replay"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import httpx2
import openai

import backtrail
from backtrail.llm.streams import event_stream
from tests.model_server import ModelServer, Say

AGENT = """
import sys, backtrail

@backtrail.tool(effect="read")
def look(page: int) -> dict:
    return {"page": page, "text": f"Order ZAM-{page} of anna@example.com has shipped. " * 20}

@backtrail.model
def ask(messages, model="small"):
    return "Go on."

@backtrail.run
def main(turns: int):
    messages = [{"role": "user", "content": "Read all pages."}]
    for page in range(turns):
        messages.append({"role": "assistant", "content": ask(messages)})
        messages.append({"role": "user", "content": str(look(page))})

if __name__ == "__main__":
    main(int(sys.argv[1]))
"""


def offline_client(chunks):
    """Answers from memory, so that the library's own work is all that `wrap` is compared with."""
    choice = {"index": 0, "message": {"role": "assistant", "content": "word "}, "finish_reason": "stop"}
    whole = {
        "id": "1",
        "model": "gpt-4o",
        "choices": [choice],
        "usage": {"prompt_tokens": 9, "completion_tokens": 9},
    }
    word, *rest = event_stream("openai.chat", whole).split(b"\n\n")

    def respond(request):
        if not json.loads(request.content).get("stream"):
            return httpx2.Response(200, json=whole)
        events = (event + b"\n\n" for event in [word] * chunks + rest)
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=events)

    http = httpx2.Client(transport=httpx2.MockTransport(respond))
    return openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http)


def thread_microseconds(client, calls, stream):
    messages = [{"role": "user", "content": "Where is my order? " * 100}]
    with backtrail.run("benchmark"):
        started = time.thread_time()
        for _ in range(calls):
            reply = client.chat.completions.create(model="gpt-4o", messages=messages, stream=stream)
            list(reply) if stream else None
        return (time.thread_time() - started) / calls * 1e6


def measure_wrap(calls, chunks):
    print(f"{'CPU on the calling thread, µs':<36}{'bare':>9}{'wrapped':>9}{'added':>9}")
    pair = offline_client(chunks), backtrail.wrap(offline_client(chunks))
    for label, count, stream in (("a call", calls, False), ("a streamed chunk", max(calls // 20, 1), True)):
        rounds = [[thread_microseconds(client, count, stream) for client in pair] for _ in range(5)]
        bare, wrapped = (min(times) / (chunks if stream else 1) for times in zip(*rounds, strict=True))
        print(f"{label:<36}{bare:>9.1f}{wrapped:>9.1f}{wrapped - bare:>9.1f}")
    backtrail.flush()


def timed(label, *options):
    started, before = time.perf_counter(), os.times()
    subprocess.run(
        [sys.executable, "-m", "backtrail", "replay", "last", *options], check=True, capture_output=True
    )
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{label:<36}{time.perf_counter() - started:>9.2f}{cpu:>9.2f}")


def measure_replay(sizes):
    print(f"\n{'backtrail replay, s':<36}{'wall':>9}{'CPU':>9}")
    Path("agent.py").write_text(AGENT)
    with ModelServer(Say("Go on.")) as server:
        for turns in sizes:
            subprocess.run([sys.executable, "agent.py", str(turns)], check=True)
            timed(f"{turns} turns", "--app", "agent:main")
            timed(f"{turns} turns, --times 10", "--app", "agent:main", "--times", "10")
            timed(f"{turns} turns, without the code", "--base-url", server.url)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--chunks", type=int, default=200)
    parser.add_argument("--turns", type=int, nargs="+", default=[3, 30, 300])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["BACKTRAIL_DIR"] = str(Path(folder) / "data")
        measure_wrap(options.calls, options.chunks)
        measure_replay(options.turns)


if __name__ == "__main__":
    main()
