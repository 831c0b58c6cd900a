"""Scripted stand-ins for language models, so that the demo needs no key and no network."""

import json
import re
from random import Random
from typing import Any

import backtrail

from . import world

Message = dict[str, Any]

support_release = "v2"  # the provider moved `support` from v1 to v2, which loops and misnames an argument


@backtrail.model
def ask(messages: list[Message], model: str = "qwen3:4b") -> str:
    """Any model but a `:4b` one counts as larger, and knows what a chargeback is."""
    prompt, given = messages[0]["content"], json.loads(messages[1]["content"])
    if isinstance(given, list):
        labels = dict(world.PAYMENT_CATEGORIES)
        if model.endswith(":4b"):
            labels["Chargeback"] = "fees"
        if "Social insurance" not in prompt:
            labels["Social insurance"] = "payroll"
        answer = json.dumps([labels.get(payment, "supplier") for payment in given])
    elif given["unmatched"]:
        answer = (
            f"The ledger is {given['difference']:,.2f} PLN above the bank's statement. "
            f"{given['unmatched']:,} entries have no payment: please check for missing deposits."
        )
    else:
        answer = (
            f"The ledger agrees with the bank's statement. All {given['matched']:,} entries have a payment."
        )
    world.take(21 if isinstance(given, list) else 10.5, (given, model))
    _report(f"scripted-{model}", messages, answer)
    return answer


@backtrail.model
def chat(messages: list[Message], model: str = "support") -> Message:
    release = support_release if model == "support" else model.rpartition("-")[2]
    reply = _support_turn(messages, worse=release == "v2")
    world.take(0.9, messages)
    _report(f"scripted-support-{release}", messages, reply)
    return reply


def _support_turn(messages: list[Message], worse: bool) -> Message:
    question, last = messages[1]["content"], messages[-1]
    luck = Random(question).random()
    order, customer, address = (
        found[0] if (found := re.search(pattern, question)) else None
        for pattern in (r"ZAM-\d+", r"KL-\d+", r"[\w.]+@[\w.]+\w")
    )
    call_id = f"call_{len(messages) // 2}"
    if last["role"] == "user":
        if order:
            misnamed = luck > (0.85 if worse else 0.98)
            return _call(call_id, "order_status", **{"order_id" if misnamed else "order": order})
        if customer:
            return _call(call_id, "find_orders", customer=customer)
        return _say("Which order is it about? Its number starts with ZAM.")
    if last["content"].startswith("Error"):
        if "argument" in last["content"]:
            return _call(call_id, "order_status", order=order)
        if customer and last["name"] == "order_status":
            return _call(call_id, "find_orders", customer=customer)
        return _say("I cannot find that order. Could you check its number?")
    return _after_reply(call_id, last, address, stuck=luck < (0.25 if worse else 0.02))


def _after_reply(call_id: str, reply: Message, address: str | None, stuck: bool) -> Message:
    content = json.loads(reply["content"])
    if reply["name"] == "find_orders":
        return _call(call_id, "order_status", order=content[-1])
    if reply["name"] == "send_mail":
        return _say("I have mailed you the invoice.")
    if stuck:
        return _call(call_id, "order_status", order=content["order"])
    if address:
        return _call(
            call_id, "send_mail", address=address, body=f"The invoice for {content['order']} is attached."
        )
    return _say(f"Your order {content['order']} is {content['status']}.")


def _call(call_id: str, tool: str, **arguments: str | None) -> Message:
    call = {"id": call_id, "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _say(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _report(model: str, messages: list[Message], reply: object) -> None:
    backtrail.usage(
        model=model, input=900 + 2 * len(json.dumps(messages)), output=len(json.dumps(reply)) // 2
    )
