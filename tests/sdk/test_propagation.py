import contextlib
import logging

import backtrail
from backtrail.api.why import why


def test_headers_carry_the_run_to_another_agent_and_back_to_their_call(workspace, recorded):
    call = backtrail.tool(lambda: backtrail.headers(), name="call", effect="write")
    with backtrail.run("caller") as caller:
        sent = call()
    with backtrail.run("callee", parent=sent["traceparent"]) as callee:
        pass
    span = recorded(caller.id).spans[-1].id
    assert sent == {"traceparent": f"00-{caller.id}-{span}-01", "x-run-id": caller.id}
    assert (recorded(callee.id).run.parent, backtrail.headers()) == (caller.id, {})
    assert [cause.span for text in sent.values() for cause in why(workspace, text)] == [span, span]


def test_a_key_is_the_same_for_retries_and_differs_for_a_second_call():
    keys = []

    @backtrail.tool(effect="irreversible")
    def pay(amount):
        keys.append(backtrail.idempotency_key())
        backtrail.retry("timeout")
        assert backtrail.idempotency_key() == keys[-1]
        if len(keys) == 1:
            raise TimeoutError

    with backtrail.run("billing") as run:
        for _ in range(3):
            with contextlib.suppress(TimeoutError):
                pay(10)
        keys += [backtrail.idempotency_key(), backtrail.idempotency_key()]
    assert keys[0] == keys[1] and len(set(keys)) == 4
    assert all(key.startswith(run.id) for key in keys)


def test_the_key_of_a_tool_with_no_declared_effect_is_found_in_its_trace(workspace):
    key = backtrail.tool(lambda: backtrail.idempotency_key(), name="notify")()
    assert backtrail.flush(30)
    assert [cause.tool for cause in why(workspace, key)] == ["notify"]


def test_log_records_get_the_runs_id(caplog):
    caplog.handler.addFilter(backtrail.RunFilter())
    with backtrail.run("support") as run:
        logging.warning("inside")
    logging.warning("outside")
    assert [record.run_id for record in caplog.records] == [run.id, "-"]
