"""A chat agent that answers questions about orders."""

import json
from collections.abc import Callable
from random import Random

import backtrail

from . import world
from .scripted import Message, chat


@backtrail.tool(effect="read")
def order_status(order: str) -> dict[str, str]:
    world.take(0.12, order)
    if found := world.order(order):
        return found
    raise backtrail.Rejected("no such order", kind="not_found")


@backtrail.tool(effect="read")
def find_orders(customer: str) -> list[str]:
    """The shop's search times out now and then."""
    if Random(f"search {customer}").random() < 0.3:
        world.take(3, customer)
        backtrail.retry("the search timed out")
    world.take(0.4, customer)
    return world.orders_of(customer)


@backtrail.tool(effect="irreversible", version="3")
def send_mail(address: str, body: str) -> dict[str, str]:
    world.take(0.6, address)
    return {"message_id": f"MSG-{Random(backtrail.idempotency_key()).randrange(10**5, 10**6)}"}


TOOLS: dict[str, Callable[..., object]] = {
    tool.__name__: tool for tool in (order_status, find_orders, send_mail)
}


def support_run() -> backtrail.Run:
    return backtrail.run("support", version="2.3.1", limits=backtrail.Limits(turns=10, repeats=3))


@support_run()
def support(question: str) -> str:
    messages: list[Message] = [
        {"role": "system", "content": backtrail.prompt("support", "v3")},
        {"role": "user", "content": question},
    ]
    try:
        while (reply := chat(messages)).get("tool_calls"):
            messages += [reply, *map(_call_tool, reply["tool_calls"])]
    except backtrail.Braked:
        return "I could not find that out. A colleague will write to you."
    return str(reply["content"])


def _call_tool(call: Message) -> Message:
    name = call["function"]["name"]
    try:
        content = json.dumps(TOOLS[name](**json.loads(call["function"]["arguments"])))
    except (backtrail.Rejected, TypeError) as refusal:
        content = f"Error: {refusal}"
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}
