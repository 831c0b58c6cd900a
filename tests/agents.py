"""A small agent, whose runs are good, failed or write as asked."""

import contextlib

import backtrail


@backtrail.tool(effect="read")
def look_up(query):
    if query == "broken":
        raise ValueError("no connection")
    return {"found": query}


@backtrail.tool(effect="irreversible")
def send_mail(address, body):
    return {"message_id": f"msg-{len(body)}-x7", "key": backtrail.idempotency_key()}


def serve(query="ZAM-1", *, mail_to=None, brake=None, agent="support", **of_run):
    with backtrail.run(agent, **of_run) as run:
        run.input = f"Where is {query}?"
        with contextlib.suppress(ValueError):
            look_up(query)
        if mail_to:
            send_mail(mail_to, f"About {query}")
        if brake:
            backtrail.stop(brake)
    return run.id
