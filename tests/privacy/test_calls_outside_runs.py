"""A queue's consumer belongs to no run, but is given the data of any."""

import contextvars
import json

import pytest

import backtrail
from backtrail.privacy.known_values import KnownValues
from backtrail.processing import recent_values
from backtrail.processing.recent_values import RecentValues
from tests.disk import readable_bytes

MEMO = "the merger with the glassworks closes on Friday"
FINDS = {
    "password": ("wren-Quartz-77", lambda value: backtrail.tool("log_in")(lambda password: None)(value)),
    "odd password": ('wr"enq\\Quartz', lambda value: backtrail.tool("log_in")(lambda password: None)(value)),
    "name": ("Quokkalin", lambda value: backtrail.tool("find")(lambda first_name: None)(value)),
    "chinese name": ("欧阳雪", lambda value: backtrail.tool("find")(lambda first_name: None)(value)),
    "sensitive": ("bluebird", backtrail.sensitive),
    "confidential": (MEMO, lambda value: backtrail.tool("memo", confidential=True)(lambda: value)()),
}


def telling(value):
    """Return the part of a value that no escaping changes."""
    return value.rpartition("\\")[2].encode()


def consume(text, effect="read"):
    contextvars.Context().run(backtrail.tool("notify", effect=effect)(lambda text: "sent"), f"job: {text} .")


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize("has_ended", [False, True], ids=["open", "ended"])
@pytest.mark.parametrize("kind", FINDS)
def test_a_call_outside_any_run_is_masked_by_an_earlier_run(data_dir, kind, has_ended, effect):
    value, find = FINDS[kind]
    with backtrail.run("producer"):
        find(value)
        contextvars.Context().run(backtrail.run("newer")(lambda: None))
        if not has_ended:
            consume(value, effect)
    if has_ended:
        assert backtrail.flush()
        consume(value, effect)
    assert backtrail.flush()
    content = readable_bytes(data_dir)
    assert b"job: <" in content and telling(value) not in content


def test_a_borrowed_password_reaches_neither_the_vault_nor_the_audit_log(cli):
    with backtrail.run("producer") as run:
        run.input = {"password": "wren-Quartz-77"}
        contextvars.Context().run(backtrail.run("newer")(lambda: None))
        consume("wren-Quartz-77", "write")
    assert backtrail.flush()
    call = cli("runs", "--agent", "notify", "--json")[0]["id"]
    for shown in (cli("reveal", call, "--json"), cli("audit", "show", call, "--json")):
        assert "job: <secret:" in json.dumps(shown) and "Quartz" not in json.dumps(shown)


def test_a_call_borrows_what_another_process_found_in_the_session(script, data_dir):
    script("""
        import backtrail
        with backtrail.run("first", session="s"):
            backtrail.sensitive("bluebird")
    """)
    with backtrail.run("second", session="s"):
        pass
    consume("bluebird")
    assert backtrail.flush()
    assert b"bluebird" not in readable_bytes(data_dir)


def test_the_pool_lets_go_of_runs_that_are_not_recent(monkeypatch):
    monkeypatch.setattr(recent_values, "RECENT_RUNS", 10)
    monkeypatch.setattr(recent_values, "_SPARE_BYTES", 1000)
    known = {f"value-{number:04}": KnownValues() for number in range(500)}
    recent = RecentValues(known.get)
    for run, own in known.items():
        own.add_sensitive([run])
        recent.note(run)
        assert recent.pool().find(f'"{run}"')
    held = [run for run in known if recent.pool().find(f'"{run}"')]
    assert held[-10:] == list(known)[-10:] and len(held) < 30


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize("kind", FINDS)
def test_a_call_outside_any_run_is_masked_by_what_a_run_finds_later(data_dir, kind, effect):
    value, find = FINDS[kind]
    with backtrail.run("producer"):
        contextvars.Context().run(backtrail.run("newer")(lambda: None))
        consume(value, effect)
        assert backtrail.flush()
        assert telling(value) in readable_bytes(data_dir)
        find(value)
    assert backtrail.flush()
    assert telling(value) not in readable_bytes(data_dir)


def test_a_call_just_before_its_run_is_masked_by_it(data_dir):
    with backtrail.run("earlier"):
        pass
    consume("bluebird")
    assert backtrail.flush()
    with backtrail.run("chat"):
        backtrail.sensitive("bluebird")
    assert backtrail.flush()
    assert b"bluebird" not in readable_bytes(data_dir)


def test_a_comment_masks_calls_outside_its_run_before_and_after_it(data_dir):
    with backtrail.run("chat") as run:
        consume("wren-Quartz-77")
    backtrail.feedback(run.id, comment="My password: wren-Quartz-77")
    assert backtrail.flush()
    consume("wren-Quartz-77")
    assert backtrail.flush()
    assert b"Quartz" not in readable_bytes(data_dir)


def test_a_queued_call_is_masked_by_what_the_next_request_of_its_session_finds(data_dir):
    with backtrail.run("first", session="s"):
        consume("bluebird")
    assert backtrail.flush()
    with backtrail.run("second", session="s"):
        backtrail.sensitive("bluebird")
    assert backtrail.flush()
    assert b"bluebird" not in readable_bytes(data_dir)


@pytest.mark.parametrize("kind", FINDS)
def test_a_task_that_outlives_its_run_is_masked_by_other_runs(data_dir, kind):
    value, find = FINDS[kind]
    with backtrail.run("starts the consumer", session="one"):
        task = contextvars.copy_context()
    with backtrail.run("producer", session="other"):
        find(value)
        task.run(backtrail.tool("notify", effect="write")(lambda text: "sent"), f"job: {value} .")
    assert backtrail.flush()
    content = readable_bytes(data_dir)
    assert b"job: <" in content and telling(value) not in content


def test_a_background_task_of_a_traced_request_is_masked_by_the_session(script, data_dir):
    script("""
        import backtrail
        from opentelemetry import trace
        backtrail.instrument()
        tracer = trace.get_tracer("web")
        with backtrail.run("chat", session="s"):
            backtrail.sensitive("bluebird", "redwing")
        with tracer.start_as_current_span("POST /chat", kind=trace.SpanKind.SERVER):
            with backtrail.run("chat", session="s"):
                pass
            backtrail.tool("notify", effect="write")(lambda text: "sent")("job: bluebird")
        call = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.arguments": '{"q": "a redwing"}'}
        tracer.start_span("execute_tool notify", attributes=call).end()
    """)
    content = readable_bytes(data_dir)
    assert b"job: <private" in content and b"a <private" in content
    assert b"bluebird" not in content and b"redwing" not in content


@pytest.mark.parametrize("is_found_first", [False, True])
def test_a_background_task_is_masked_by_what_its_session_finds_on_another_worker(
    script, data_dir, is_found_first
):
    request = """
        import backtrail
        from opentelemetry import trace
        backtrail.instrument()
        with trace.get_tracer("web").start_as_current_span("POST /chat", kind=trace.SpanKind.SERVER):
            with backtrail.run("chat", session="s"):
                backtrail.flush()
                {inside}
            {after}
    """
    task = 'backtrail.tool("notify", effect="write")(lambda text: "sent")("job: bluebird")'
    requests = [{"inside": "", "after": task}, {"inside": 'backtrail.sensitive("bluebird")', "after": ""}]
    for parts in reversed(requests) if is_found_first else requests:
        script(request.format(**parts))
    content = readable_bytes(data_dir)
    assert b"job: <private" in content and b"bluebird" not in content


@pytest.mark.parametrize("is_late", [False, True], ids=["found first", "found late"])
@pytest.mark.parametrize("kind", ["password", "confidential"])
def test_calls_share_what_they_withhold_in_a_process_that_has_no_run(data_dir, kind, is_late):
    value, find = FINDS[kind]
    for step in (consume, find) if is_late else (find, consume):
        step(value)
        assert backtrail.flush()
    content = readable_bytes(data_dir)
    assert b"job: <" in content and telling(value) not in content


def test_a_call_before_the_first_run_is_masked_by_it(data_dir):
    value, find = FINDS["name"]
    consume(value)
    assert backtrail.flush()
    backtrail.run("first")(find)(value)
    assert backtrail.flush()
    assert telling(value) not in readable_bytes(data_dir)
