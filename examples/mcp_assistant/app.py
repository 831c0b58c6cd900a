"""An assistant whose tools come from an MCP server: `python app.py "Note that we need milk."`.

It starts server.py itself, unless NOTES_URL names one that is running.
"""

import asyncio
import json
import os
import sys

from mcp import Client, StdioServerParameters
from openai import AsyncOpenAI

import backtrail

backtrail.instrument()

SERVER = os.environ.get("NOTES_URL") or StdioServerParameters(command=sys.executable, args=["server.py"])
MODEL = os.environ.get("MODEL", "gpt-4o-mini")


@backtrail.run(limits=backtrail.Limits(turns=10))
async def assistant(question: str) -> str:
    messages = [{"role": "user", "content": question}]
    async with Client(SERVER) as notes, AsyncOpenAI() as client:
        tools = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.input_schema,
                },
            }
            for tool in (await notes.list_tools()).tools
        ]
        while True:
            response = await client.chat.completions.create(model=MODEL, messages=messages, tools=tools)
            message = response.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.to_dict())
            for call in message.tool_calls:
                result = await notes.call_tool(call.function.name, json.loads(call.function.arguments))
                text = "\n".join(block.text for block in result.content)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": text})


if __name__ == "__main__":
    print(asyncio.run(assistant(sys.argv[1])))
