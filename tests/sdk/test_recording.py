"""What a decorated agent leaves in the store."""

import subprocess
import time

import pytest

import backtrail
from backtrail import Braked, Limits
from backtrail.errors import BacktrailError
from backtrail.trace.values import snapshot


@backtrail.model
def ask(messages, model="qwen3:4b", tokens=(100, 10), cost=None):
    backtrail.usage(input=tokens[0], output=tokens[1], cost=cost)
    return "Done."


@backtrail.tool(effect="read")
def order_status(order: str):
    raise backtrail.Rejected("no such order", kind="not_found")


@backtrail.tool(effect="read")
def find_orders(customer: str):
    return ["ZAM-1", "ZAM-2"]


def named(view, name):
    return [span for span in view.spans if span.name == name]


def test_a_run_of_three_turns(recorded, stored_bytes):
    @backtrail.tool(effect="read", name="find_orders")
    def flaky(customer):
        backtrail.retry("timeout")
        return []

    @backtrail.tool(effect="irreversible")
    def send_mail(adres, body):
        return "sent"

    with backtrail.run("support") as run:
        ask([], tokens=(1200, 40))
        with pytest.raises(backtrail.Rejected):
            order_status("ZAM-9999")
        ask([], tokens=(1800, 60))
        flaky("KL-0012")
        ask([], tokens=(2400, 80))
        send_mail(adres="kontakt@firma.pl", body="Hello")

    view = recorded(run.name)
    summary = view.run
    assert (summary.id, summary.name, summary.stop, summary.steps) == (run.id, run.name, "answered", 3)
    assert (summary.tokens_in, summary.tokens_out) == (5400, 180)
    assert (summary.rejections, summary.tool_errors, summary.retries, summary.irreversible) == (1, 0, 1, 1)
    assert [span.turn for span in view.spans if span.kind == "tool"] == [1, 2, 3]
    assert b"kontakt@firma.pl" not in stored_bytes()
    assert b"ZAM-9999" in stored_bytes()


def test_declared_steps_prompts_scores_and_notes(recorded, tmp_path):
    (tmp_path / "prompts/classify").mkdir(parents=True)
    (tmp_path / "prompts/classify/v6.txt").write_text("\ufeffSort these.")

    @backtrail.run("reconcile", trigger="schedule", tags={"bank": "mbank", "lines": [1]})
    def reconcile(day):
        with backtrail.step("classify"):
            ask([{"role": "user", "content": backtrail.prompt("classify", "v6")}])
            backtrail.score("correct", 11, of=13)
            backtrail.note(batch=7)
        with backtrail.step("summarise"):
            return ask([])

    assert reconcile("2026-09-20") == "Done."
    view = recorded()
    [classify], (first, second) = named(view, "classify"), named(view, "ask")
    assert (view.run.steps, view.run.trigger, view.run.prompts) == (2, "schedule", ["classify@v6"])
    assert view.run.tags == {"bank": "mbank", "lines": "[1]"}
    assert (classify.scores["correct"].value, classify.notes) == (11, {"batch": 7})
    assert (first.input.preview, first.prompt_version, second.prompt) == ("Sort these.", "v6", None)
    assert (view.spans[0].input.preview, view.spans[0].output.preview) == ('{"day":"2026-09-20"}', "Done.")


def test_a_missing_prompt_names_its_file():
    with pytest.raises(BacktrailError, match=r"classify.v9\.txt"):
        backtrail.prompt("classify", "v9")


def test_a_call_outside_any_run_is_a_run_of_its_own(recorded):
    find_orders("KL-1")
    run = recorded().run
    assert (run.agent, run.tool_calls, run.stop) == ("find_orders", 1, "answered")


def test_a_run_inside_a_run_is_a_step_and_a_parent_is_a_link(recorded):
    with backtrail.run("outer") as outer, backtrail.run("inner") as inner:
        find_orders("KL-1")
        assert inner.id == outer.id == backtrail.run_id() == backtrail.current().id
    with backtrail.run("next", parent=f"00-{outer.id}-{'1' * 16}-01") as linked:
        pass
    assert [span.kind for span in recorded(outer.id).spans] == ["run", "step", "tool"]
    assert recorded(linked.id).run.parent == outer.id != linked.id
    assert (backtrail.run_id(), backtrail.current()) == (None, None)


def test_the_handle_sets_input_output_user_and_session(recorded, stored_bytes):
    with backtrail.run("support") as run:
        run.input, run.output = "Where is it?", "Shipped."
        backtrail.current().user, backtrail.current().session = "customer-81234", "s-1"
    view = recorded()
    assert (view.run.question, view.spans[0].output.preview, view.run.session) == (
        "Where is it?",
        "Shipped.",
        "s-1",
    )
    assert view.run.user.startswith("<user:")
    assert b"customer-81234" not in stored_bytes()


def test_arguments_that_do_not_fit_are_a_rejection_but_the_tools_own_type_error_is_not(recorded):
    @backtrail.tool
    def broken():
        return len(5)

    with backtrail.run("support"):
        with pytest.raises(TypeError, match="unexpected keyword"):
            find_orders(client="KL-1")
        with pytest.raises(TypeError):
            broken()
        backtrail.reject("delete_all", '{"now": true}', "no such tool", "unknown_tool")
    view = recorded()
    assert [span.rejection.kind for span in view.spans if span.rejection] == [
        "invalid_arguments",
        "unknown_tool",
    ]
    assert (view.run.tool_calls, view.run.rejections, view.run.tool_errors) == (3, 2, 1)


def test_a_call_repeated_after_its_failure_is_a_retry(recorded):
    outcomes = iter([TimeoutError(), None])

    @backtrail.tool
    def fetch(page):
        if error := next(outcomes):
            raise error

    with backtrail.run("crawler"):
        with pytest.raises(TimeoutError):
            fetch(1)
        fetch(1)
    assert recorded().run.retries == 1


@pytest.mark.parametrize(
    ("limits", "stop", "turns"),
    [
        (Limits(turns=3), "turns", 3),
        (Limits(tokens=200), "budget", 2),
        (Limits(cost=0.025), "budget", 3),
        (Limits(repeats=2), "loop", 3),
        (Limits(seconds=0), "timeout", 0),
    ],
)
def test_a_limit_brakes_every_later_call(recorded, limits, stop, turns):
    with backtrail.run("looper", limits=limits):
        with pytest.raises(Braked):
            for _ in range(50):
                ask([], cost=0.01)
                find_orders("KL-1")
        with pytest.raises(Braked):
            find_orders("KL-2")
    run = recorded().run
    assert (run.stop, run.failed, run.turns, run.tool_errors) == (stop, True, turns, 0)


def test_the_loops_own_brake_is_recorded(recorded):
    with backtrail.run("looper"):
        assert backtrail.stop("max_iterations") is None
        ask([])
    assert recorded().run.stop == "turns"


def test_disabled_records_nothing_and_limits_still_hold(monkeypatch, data_dir):
    monkeypatch.setenv("BACKTRAIL_DISABLED", "on")

    @backtrail.tool(effect="irreversible")
    def send():
        return "sent"

    assert send() == "sent"
    with pytest.raises(Braked), backtrail.run("looper", limits=Limits(turns=1)):
        ask([])
        ask([])
    assert backtrail.flush()
    assert not data_dir.exists()


def test_an_error_ends_the_run_and_reaches_the_caller(recorded):
    error = KeyError("x")
    with pytest.raises(KeyError) as raised, backtrail.run("crasher"):
        raise error
    assert raised.value is error
    assert (recorded().run.stop, recorded().spans[0].error.type) == ("error", "KeyError")


def test_versions_come_from_the_source_and_from_git(recorded, tmp_path):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "x"], ["pack-refs", "--all"]):
        subprocess.run(git + command, check=True, cwd=tmp_path)
    commit = subprocess.run([*git, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    with backtrail.run("a"):
        find_orders("KL-1")
        with pytest.raises(backtrail.Rejected):
            order_status("ZAM-1")
    view = recorded()
    assert view.run.version == commit
    assert len({span.version for span in view.spans if span.kind == "tool"} - {None}) == 2


def test_a_wrong_settings_file_records_nothing_and_stops_only_writes(tmp_path, data_dir, script):
    (tmp_path / "backtrail.toml").write_text("[privacy]\nkyes = ['iban']\n")
    done = script(
        """
        import backtrail
        print(backtrail.tool(lambda: "read")(), backtrail.flush())
        try:
            backtrail.tool(lambda: print("wrote"), effect="write")()
        except backtrail.BacktrailError as error:
            print("kyes" in str(error))
        """
    )
    assert (done.stdout.split(), done.stderr.count("kyes")) == (["read", "False", "True"], 1)
    assert not data_dir.exists()


def test_configure_outranks_variables_and_refuses_unknown_settings(tmp_path):
    with pytest.raises(BacktrailError, match="dri"):
        backtrail.configure(dri=tmp_path)
    backtrail.configure(dir=tmp_path / "other", env="prod")
    find_orders("KL-1")
    assert backtrail.flush()
    with backtrail.connect() as connection:
        assert [run.env for run in connection.runs()] == ["prod"]
        assert connection.show("last").run.tool_calls == 1
    assert (tmp_path / "other/keys").is_dir()


def test_an_open_run_is_stored_while_it_runs(recorded):
    with backtrail.run("slow"):
        find_orders("KL-1")
        assert recorded().run.stop == "running"
        time.sleep(0.01)
    assert (recorded().run.stop, recorded().run.tool_calls) == ("answered", 1)


def test_a_configured_relative_folder_stays_put_when_the_agent_moves(tmp_path, monkeypatch):
    backtrail.configure(dir="traces")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    find_orders("KL-1")
    assert backtrail.flush()
    assert [folder.parent for folder in tmp_path.rglob("traces")] == [tmp_path]


def test_tools_and_models_take_a_name_as_steps_do(recorded):
    with backtrail.run("a"):
        assert backtrail.model("qwen")(lambda: backtrail.tool("look")(lambda: 1)())() == 1
    assert [span.name for span in recorded().spans if span.kind in ("model", "tool")] == ["qwen", "look"]


def test_an_exception_that_is_falsy_is_an_error_too(recorded):
    class Problems(Exception):
        def __len__(self):
            return 0

    with pytest.raises(Problems), backtrail.run("a"):
        raise Problems
    assert recorded().run.stop == "error"


def test_the_turn_that_asks_for_a_confidential_tool_hides_its_arguments(recorded, stored_bytes):
    backtrail.tool(name="contracts", confidential=True)(lambda query: None)
    asked = {"name": "contracts", "arguments": '{"query": "bluewhale merger terms"}'}
    backtrail.model(lambda: {"role": "assistant", "tool_calls": [{"function": asked}]})()
    (turn,) = named(recorded(), "<lambda>")[1:]
    assert turn.asks[0].input.preview.startswith('{"query":"<confidential:')
    assert b"bluewhale" not in stored_bytes()


def test_a_web_of_objects_is_visited_once_and_shared_parts_stay_whole(recorded):
    shared = [1]
    people = [{"shared": shared} for _ in range(30)]
    for person in people:
        person["knows"] = list(people)
    find_orders(people)
    assert 30 * 30 * len('"<cycle>"') * 2 > named(recorded(), "find_orders")[-1].input.size
    assert snapshot(people)[0].count(b'"shared":[1]') == 30


def test_a_score_that_is_not_a_number_gets_a_warning_that_says_so(data_dir, caplog):
    with backtrail.run("agent"):
        backtrail.score("tone", "polite")
    assert "it is a str. Give it as a number" in caplog.text
