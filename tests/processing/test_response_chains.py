"""Chats that are continued by a response's id, with no session."""

from itertools import chain, product

import openai
import pytest

import backtrail
from backtrail.trace.values import encode
from tests.model_server import Say, model_server  # noqa: F401
from tests.processing.test_remasking import (
    FIRST,
    FOURTH,
    NAME,
    PASSWORD,
    SECOND,
    THIRD,
    detection,
    leaks,
    mention,
    span,
    vault,
    write,
)

RUNS = [FIRST, SECOND, THIRD, FOURTH]


def turn(run, earlier=None, session=None, **request):
    request |= {"previous_response_id": f"resp_{earlier}"} if earlier else {}
    return span(run, [], session, kind="model", response_id=f"resp_{run}", request=encode(request))


@pytest.mark.parametrize("finder", RUNS, ids=lambda run: run[0])
@pytest.mark.parametrize("together", [False, True])
def test_what_one_run_finds_is_masked_in_the_whole_chat(workspace, finder, together):
    batches = [
        [turn(run, earlier), detection(run) if run == finder else mention(run)]
        for earlier, run in zip([None, *RUNS], RUNS, strict=False)
    ]
    for batch in [list(chain(*batches))] if together else batches:
        write(*batch)
    for run in RUNS:
        assert not leaks(workspace.store.spans(run))
        assert leaks(vault(workspace.store, workspace.settings.keys, run)) == NAME.split()


@pytest.mark.parametrize("sessions", list(product([None, "a", "b"], repeat=3)), ids=str)
@pytest.mark.parametrize("finder", [FIRST, THIRD], ids=["early", "late"])
def test_the_runs_of_a_chat_may_differ_in_their_sessions(workspace, sessions, finder):
    for earlier, run, session in zip([None, *RUNS], RUNS, sessions, strict=False):
        write(turn(run, earlier, session), (detection if run == finder else mention)(run, session))
    assert not leaks([workspace.store.spans(run) for run in RUNS])


def test_a_run_may_continue_two_chats(workspace):
    write(turn(FIRST))
    write(turn(SECOND), mention(SECOND))
    other = turn(THIRD, SECOND)
    other.response_id = "resp_other"
    write(turn(THIRD, FIRST), other)
    write(turn(FOURTH, "other"), detection(FOURTH))
    assert not leaks(workspace.store.spans(SECOND))


def test_a_chat_goes_on_withholding_the_password_of_a_forgotten_run(workspace, cli):
    write(turn(FIRST), detection(FIRST))
    cli("forget", NAME, "--yes")
    write(turn(SECOND, FIRST), mention(SECOND))
    assert leaks(workspace.store.spans(SECOND)) == NAME.split()


def test_a_turn_that_finds_nothing_leaves_the_earlier_ones_alone(workspace, monkeypatch):
    write(turn(FIRST), detection(FIRST))
    write(turn(SECOND, FIRST))
    edited = set()
    monkeypatch.setattr(type(workspace.store.known), "rewrite", lambda _, editors: edited.update(editors))
    write(turn(THIRD, SECOND), mention(THIRD))
    assert edited <= {THIRD} and not leaks(workspace.store.spans(THIRD))


def test_the_next_run_is_masked_before_it_is_stored(workspace):
    write(turn(FIRST), detection(FIRST))
    assert not leaks(workspace.pipeline.write([turn(SECOND, FIRST), mention(SECOND)]))


def test_an_earlier_response_may_be_stored_while_the_next_run_goes_on(workspace):
    workspace.pipeline.write([turn(SECOND, FIRST), mention(SECOND)])
    write(turn(FIRST), detection(FIRST))
    workspace.pipeline.write([span(SECOND, {})])
    workspace.remasker.catch_up()
    assert not leaks(workspace.store.spans(SECOND))


@pytest.mark.parametrize("conversation", ["conv_1", {"id": "conv_1"}])
def test_runs_of_one_conversation_share_their_values(workspace, conversation):
    write(turn(FIRST, conversation=conversation), mention(FIRST))
    write(turn(SECOND, conversation=conversation), detection(SECOND))
    assert not leaks(workspace.store.spans(FIRST))


def test_another_chat_is_left_alone(workspace):
    write(turn(FIRST), mention(FIRST))
    write(turn(SECOND))
    write(turn(THIRD, SECOND), detection(THIRD))
    assert leaks(workspace.store.spans(FIRST))


def test_a_chat_through_the_openai_client(model_server, stored_bytes):  # noqa: F811
    client = backtrail.wrap(openai.OpenAI(base_url=model_server.url, api_key="none"))
    sign_in = backtrail.tool(lambda password: "ok", name="sign_in", effect="read")
    model_server.script = [Say("Noted."), Say("One moment."), Say(f"{PASSWORD} works.")]
    earlier = openai.omit
    for number, said in enumerate([f"Try {PASSWORD} for me", "Go on", "And?"]):
        with backtrail.run("chat"):
            earlier = client.responses.create(model="m", input=said, previous_response_id=earlier).id
            if number == 1:
                sign_in(PASSWORD)
        assert backtrail.flush()
    assert PASSWORD.encode() not in stored_bytes()


def test_a_response_id_that_every_run_gets_leaves_one_record(workspace):
    for run in RUNS:
        workspace.pipeline.write([span(run, [], kind="model", response_id="resp_1")])
    assert sum(record.run not in RUNS for page in workspace.store.known.pages() for record in page) == 1
