"""Conversations of a shop's support agent, made up for the tests."""

import json

from backtrail.llm.messages import read_message

POLICY = {
    "role": "system",
    "content": "You help a shop's customers. Today is 2026-09-21. Returns take 30 days.",
}
CUSTOMER = {
    "customer_id": "KL-0012",
    "orders": ["ZAM-1001", "ZAM-1002"],
    "cards": ["card_5501784"],
    "credit": 40.25,
}
FIRST_ORDER = {
    "order_id": "ZAM-1001",
    "items": [
        {"item_id": "8310926033", "title": "Mug", "price": 12.35},
        {"item_id": "4983901480", "title": "Lamp", "price": 262.47},
        {"item_id": "1151293680", "title": "Rug", "price": 89.99},
    ],
}
SECOND_ORDER = {
    "order_id": "ZAM-1002",
    "items": [{"item_id": "7706410293", "title": "Kettle", "price": 51.2}],
}
LAMP = {
    "title": "Desk Lamp",
    "variants": {
        item: {
            "item_id": item,
            "options": {"colour": colour, "power": power},
            "available": available,
            "price": price,
        }
        for item, colour, power, available, price in [
            ("5320792178", "black", "battery", True, 269.16),
            ("9083642334", "white", "battery", True, 249.01),
            ("7453605304", "black", "mains", False, 255.55),
            ("1569765161", "silver", "mains", True, 271.4),
            ("6805564527", "white", "mains", True, 244.95),
        ]
    },
}


def user(text):
    return [{"role": "user", "content": text}]


def agent(text):
    return [{"role": "assistant", "content": text}]


def ask(tool, **arguments):
    call = {
        "id": f"call_{tool}",
        "type": "function",
        "function": {"name": tool, "arguments": json.dumps(arguments)},
    }
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


def call(tool, reply, **arguments):
    content = reply if isinstance(reply, str) else json.dumps(reply)
    return [*ask(tool, **arguments), {"role": "tool", "tool_call_id": f"call_{tool}", "content": content}]


# Four turns.
OPENING = [
    POLICY,
    *user("Hello, I am customer KL-0012. The lamp that came on September 18 is too dim."),
    *call("get_customer", CUSTOMER, customer_id="KL-0012"),
    *call("get_order", FIRST_ORDER, order_id="ZAM-1001"),
    *call("get_order", SECOND_ORDER, order_id="ZAM-1002"),
    *call("get_product", LAMP, title="Lamp"),
]


def history(messages):
    return [read_message(message) for message in messages]
