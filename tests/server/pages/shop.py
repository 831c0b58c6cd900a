"""A small agent whose version 2 asks for too few orders, and a history of its runs."""

from contextlib import suppress
from types import SimpleNamespace

import backtrail
from backtrail.api.evals import CaseResult, EvalResult, keep_eval_result
from backtrail.api.feedback import add_feedback
from backtrail.api.triage import triage
from backtrail.trace.times import now

EMAIL = "anna.kowalska@example.com"
PAST_THE_PREVIEW = "only-in-the-vault"
HOSTILE = "<img src=x onerror=alert(1) class=planted>\"'><script class=planted>f()</script>=cmd()\x1b[31m"


@backtrail.tool(effect="read")
def list_orders(customer, limit):
    return [{"order": f"ZAM-{4700 + n}", "total": 120 + n} for n in range(min(limit, 3))]


@backtrail.tool(effect="read")
def read_terms():
    return "Terms of sale. " * 60 + PAST_THE_PREVIEW


@backtrail.tool(effect="irreversible")
def send_mail(address, order):
    return {"message": "MSG-501"}


@backtrail.model
def ask(messages, reply):
    backtrail.usage(input=900, output=30, model="clerk", cost=0.002)
    return reply


def answer(question, version="1", session=None, brake=None):
    with backtrail.run("shop", version=version, session=session) as run:
        run.input, run.link = {"question": question}, backtrail.feedback_url()
        with backtrail.step("fetch"):
            orders = list_orders("KL-0012", limit=50 if version == "1" else 1)
            read_terms()
        with backtrail.step("reply"):
            messages = [{"role": "user", "content": question}]
            run.output = ask(messages, f"You have {len(orders)} orders.")
            if EMAIL in question:
                send_mail(EMAIL, orders[0]["order"])
        if brake:
            backtrail.stop(brake)
    return run


def hostile_run(value):
    """Has `HOSTILE` in every place that a run has for text."""

    @backtrail.tool(name=HOSTILE, effect="write", version=HOSTILE)
    def write(**fields):
        backtrail.retry(HOSTILE)
        if fields.get("refuse"):
            raise backtrail.Rejected(HOSTILE, kind=HOSTILE)
        if fields.get("fail"):
            raise ValueError(HOSTILE)
        return {HOSTILE: [HOSTILE] * 20}

    facts = {"version": HOSTILE, "session": HOSTILE, "tags": {HOSTILE: HOSTILE}}
    with backtrail.run(HOSTILE, **facts) as run, backtrail.step(HOSTILE):
        run.input = run.output = HOSTILE
        backtrail.note(**{HOSTILE: HOSTILE})
        backtrail.score(HOSTILE, 1)
        backtrail.prompt(HOSTILE, HOSTILE, text=HOSTILE)
        ask([{"role": "user", "content": HOSTILE}], f"{HOSTILE} It costs 1234 {HOSTILE}")
        for fields in ({HOSTILE: value}, {"refuse": True}, {"fail": True}):
            with suppress(Exception):
                write(**fields)
    return run


def record_history(server):
    good = [answer(f"How many orders do I have? ({n})") for n in range(55)]
    runs = SimpleNamespace(
        good=good[-1].id,
        mailed=answer(f"Mail my first order to {EMAIL}", session="chat-1").id,
        braked=answer("And the others?", session="chat-1", brake="turns").id,
        wrong=answer("How many orders do I have?", version="2").id,
        hostile_before=hostile_run(1).id,
        hostile=hostile_run(HOSTILE).id,
    )
    assert backtrail.flush(60)
    with server.workspace() as workspace:
        add_feedback(workspace, runs.wrong, comment="I have three orders.")
        add_feedback(workspace, runs.hostile, comment=HOSTILE)
        triage(workspace, runs.hostile, HOSTILE[:60])
        add_feedback(workspace, runs.hostile, comment=HOSTILE)
        keep_results(workspace, runs.wrong)
    return runs


def keep_results(workspace, run):
    for version, passes in (("1", [True, False, True]), (HOSTILE, [True, True, False])):
        cases = [
            CaseResult(name=name, passed=passed, why=[] if passed else [HOSTILE], run=run)
            for name, passed in zip(("greeting", "order-count", "refund"), passes, strict=True)
        ]
        changes = {"fixed": ["order-count"], "broke": ["refund"]} if version != "1" else {}
        result = EvalResult(
            passed=2, failed=1, cases=cases, id="e", at=now(), suite="evals", version=version, **changes
        )
        keep_eval_result(workspace, result)
