"""Every way in which the two libraries can ask a model the same question."""

import asyncio
from types import SimpleNamespace

import anthropic
import openai

ASKED = [{"role": "user", "content": "Where is ZAM-1?"}]
CHAT = {"model": "m", "messages": [{"role": "system", "content": "Be brief."}, *ASKED]}
WITH_USAGE = CHAT | {"stream_options": {"include_usage": True}}
RESPONSE = {"model": "m", "instructions": "Be brief.", "input": ASKED[0]["content"]}
MESSAGE = {"model": "m", "system": "Be brief.", "messages": ASKED, "max_tokens": 99}


def clients(server, wrap=lambda client: client):
    return SimpleNamespace(
        gpt=lambda: wrap(openai.OpenAI(base_url=server.url, api_key="test")),
        azure=lambda: wrap(openai.AzureOpenAI(azure_endpoint=server.origin, api_key="test", api_version="1")),
        claude=lambda: wrap(anthropic.Anthropic(base_url=server.origin, api_key="test")),
        async_gpt=lambda: wrap(openai.AsyncOpenAI(base_url=server.url, api_key="test")),
        async_claude=lambda: wrap(anthropic.AsyncAnthropic(base_url=server.origin, api_key="test")),
    )


def within(manager, then):
    with manager as opened:
        return then(opened)


def awaited(client, ask):
    async def main():
        async with client:
            return await ask(client)

    return asyncio.run(main())


async def listed(stream):
    return [item async for item in await stream]


async def final(manager, method):
    async with manager as stream:
        return await getattr(stream, method)()


WAYS = {
    "chat": lambda c: c.gpt().chat.completions.create(**CHAT),
    "chat on azure": lambda c: c.azure().chat.completions.create(**CHAT),
    "chat with options": lambda c: c.gpt().with_options(timeout=9).copy().chat.completions.create(**CHAT),
    "chat raw": lambda c: c.gpt().chat.completions.with_raw_response.create(**CHAT).parse(),
    "chat unread": lambda c: within(
        c.gpt().with_streaming_response.chat.completions.create(**CHAT), lambda response: response.parse()
    ),
    "chat stream": lambda c: list(c.gpt().chat.completions.create(**WITH_USAGE, stream=True)),
    "chat lines": lambda c: within(
        c.gpt().chat.completions.with_streaming_response.create(**WITH_USAGE, stream=True),
        lambda response: list(response.iter_lines()),
    ),
    "chat helper": lambda c: within(
        c.gpt().chat.completions.stream(**WITH_USAGE), lambda stream: stream.get_final_completion()
    ),
    "responses": lambda c: c.gpt().responses.create(**RESPONSE),
    "responses stream": lambda c: list(c.gpt().responses.create(**RESPONSE, stream=True)),
    "responses helper": lambda c: within(
        c.gpt().responses.stream(**RESPONSE), lambda s: s.get_final_response()
    ),
    "messages": lambda c: c.claude().messages.create(**MESSAGE),
    "messages beta": lambda c: c.claude().beta.messages.create(**MESSAGE),
    "messages raw": lambda c: (
        c.claude().with_options(timeout=9).messages.with_raw_response.create(**MESSAGE).parse()
    ),
    "messages stream": lambda c: list(c.claude().messages.create(**MESSAGE, stream=True)),
    "messages helper": lambda c: within(
        c.claude().messages.stream(**MESSAGE), lambda s: s.get_final_message()
    ),
    "async chat": lambda c: awaited(c.async_gpt(), lambda gpt: gpt.chat.completions.create(**CHAT)),
    "async chat stream": lambda c: awaited(
        c.async_gpt(), lambda gpt: listed(gpt.chat.completions.create(**WITH_USAGE, stream=True))
    ),
    "async responses helper": lambda c: awaited(
        c.async_gpt(), lambda gpt: final(gpt.responses.stream(**RESPONSE), "get_final_response")
    ),
    "async messages": lambda c: awaited(c.async_claude(), lambda claude: claude.messages.create(**MESSAGE)),
    "async messages helper": lambda c: awaited(
        c.async_claude(), lambda claude: final(claude.messages.stream(**MESSAGE), "get_final_message")
    ),
}
