"""Plays recorded chats through the OpenAI client with one SDK, in that SDK's own environment.

Usage: python -m benchmarks.airline_agent SDK CHATS_FILE MODEL_URL RECEIVER_URL
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import openai

from benchmarks.sdk_worker import langfuse_client, logfire_module, phoenix_provider, worker_figures


def untraced(client, url):
    return client, lambda agent: agent, lambda name, tool: tool, lambda: None


def with_backtrail(client, url):
    import backtrail

    def as_tool(name, tool):
        return backtrail.tool(tool, name=name)

    return backtrail.wrap(client), backtrail.run("airline"), as_tool, backtrail.flush


def with_langfuse(client, url):
    import langfuse.openai  # which patches the client's classes

    def as_tool(name, tool):
        return langfuse.observe(name=name, as_type="tool")(tool)

    return client, langfuse.observe(as_type="agent"), as_tool, langfuse_client(url).flush


def with_phoenix(client, url):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    provider = phoenix_provider(url)
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    tracer = provider.get_tracer("agent")
    return client, tracer.agent, lambda name, tool: tracer.tool(name=name)(tool), provider.force_flush


def with_logfire(client, url):
    logfire = logfire_module(url)
    logfire.instrument_openai(client)

    def as_tool(name, tool):
        return logfire.instrument(name, record_return=True)(tool)

    return client, logfire.instrument("airline"), as_tool, lambda: logfire.force_flush(60_000)


SDKS = {
    "untraced": untraced,
    "backtrail": with_backtrail,
    "langfuse": with_langfuse,
    "phoenix": with_phoenix,
    "logfire": with_logfire,
}


def main(sdk, chats_file, model_url, receiver_url):
    chats = json.loads(Path(chats_file).read_text())
    client = openai.OpenAI(base_url=model_url, api_key="none")
    client, as_agent, as_tool, flush = SDKS[sdk](client, receiver_url)
    asked, replies = [], []

    def recorded_tool(arguments):
        return replies.pop()

    names = {message["name"] for chat in chats for message in chat if message["role"] == "tool"}
    tools = {name: as_tool(name, recorded_tool) for name in names}

    @as_agent
    def airline(number):
        chat = chats[number]
        for place, message in enumerate(chat):
            if message["role"] == "assistant":
                answer = client.chat.completions.create(model="gpt-4o", messages=chat[:place])
                asked[:] = answer.choices[0].message.tool_calls or ()
            elif message["role"] == "tool":
                call = asked.pop(0).function
                replies.append(message["content"])
                tools[call.name](json.loads(call.arguments))

    airline(0)  # which loads what each library loads on first use
    flush()
    worker_before = worker_figures(sdk)
    process, thread, seconds = time.process_time(), time.thread_time(), []
    for number in range(1, len(chats)):
        started = time.thread_time()
        airline(number)
        seconds.append(time.thread_time() - started)
    playing = time.thread_time() - thread
    flush()
    figures = {"chat_s": seconds, "background_s": time.process_time() - process - playing}
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{os.getpid()}/status").read_text())
    figures |= {"memory_mb": int(peak[1]) / 1024, **worker_figures(sdk, worker_before)}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
