"""Drafts a case from a run whose code cannot be replayed: a conversation of what its model was told."""

from collections.abc import Iterator
from typing import Any

from msgspec import UNSET

from backtrail.evals.anonymize.anonymizer import Anonymizer
from backtrail.evals.case import CaseReply, Round
from backtrail.evals.drafting import Draft, bare_case, reply_of
from backtrail.evals.tool_loop import arguments_of
from backtrail.llm.messages import Message, MessageCall, read_reply
from backtrail.llm.requests import Object, chat_message
from backtrail.replay.original import Original
from backtrail.replay.recording import RecordedCall
from backtrail.replay.turns import RecordedTurn, recorded_turns
from backtrail.trace.pairing import pair_up
from backtrail.trace.records import Span
from backtrail.trace.values import encode


def draft_without_code(original: Original, anonymizer: Anonymizer) -> Draft:
    def given(value: Any) -> Any:
        return anonymizer.given(encode(value))

    case, result = bare_case(original, anonymizer), UNSET
    turns, _ = recorded_turns(original)
    answers = _tool_spans(original, turns)
    for each, own in _rounds(turns):
        each.messages, each.parameters = given(each.messages), given(each.parameters)
        each.prompt, each.not_kept = given(each.prompt), given(each.not_kept)
        each.turns = len(own) if own[-1].reply.calls else None
        case.conversation.append(each)
        for turn in own:
            said, model = given(chat_message(turn.reply)), turn.span.requested_model or turn.span.model
            case.model.append(CaseReply(name=anonymizer.text(model or "model"), reply=said))
            result = said["content"] or result
            for call in turn.reply.calls:
                reply = reply_of(_answered(original, call, answers.get(id(call))), anonymizer)
                asked = read_reply(given(chat_message(Message("assistant", calls=[call]))))
                reply.arguments = arguments_of(asked.calls[0])
                case.tools.append(reply)
    return Draft(case, result)


def _rounds(turns: list[RecordedTurn]) -> list[tuple[Round, list[RecordedTurn]]]:
    """Start a round wherever something other than the tool loop changed the request."""
    rounds: list[tuple[Round, list[RecordedTurn]]] = []
    before: list[Object] = []
    usual: Object = {}
    for turn in turns:
        parameters = dict(turn.body)
        messages = parameters.pop("messages")
        goes_on = bool(before) and len(messages) > len(before) and messages[: len(before)] == before
        new = _from_outside(messages[len(before) :]) if goes_on else messages
        if new or not rounds or not rounds[-1][1][-1].reply.calls or parameters != usual:
            each = Round(messages=new, fresh=bool(before) and not goes_on)
            each.parameters, usual = None if parameters == usual else parameters, parameters
            if not goes_on:
                name, version, each.has_data = turn.prompt
                each.prompt = name and f"{name}/{version}"
            rounds.append((each, []))
        each, own = rounds[-1]
        each.not_kept = list(dict.fromkeys([*each.not_kept, *turn.lost]))
        own.append(turn)
        before = messages
    return rounds


def _from_outside(added: list[Object]) -> list[Object]:
    """Leave out the model's last reply and its tools' replies, which playing the case makes again."""
    return [message for message in added if message.get("role") not in ("assistant", "tool")]


def _tool_spans(original: Original, turns: list[RecordedTurn]) -> dict[int, Span]:
    """Return the span that answered each requested call, by the `id()` of the call."""
    turn_of = {id(call): turn.span.turn for turn in turns for call in turn.reply.calls}
    calls = [call for turn in reversed(turns) for call in reversed(turn.reply.calls)]

    def evidence(event: MessageCall | Span) -> tuple[object, ...]:
        if isinstance(event, Span):
            return event.name, event.turn, event.call_id
        return event.name, turn_of[id(event)], event.id

    keys = (evidence, lambda event: evidence(event)[:2], lambda event: event.name)
    pairs: Iterator[tuple[MessageCall, Span]]
    pairs = pair_up([*calls, *(span for span in original.tree if span.kind == "tool")], MessageCall, keys)
    return {id(call): span for call, span in pairs}


def _answered(original: Original, asked: MessageCall, span: Span | None) -> RecordedCall:
    call = RecordedCall(kind="tool", name=asked.name)
    if span:
        call.output, call.error, call.rejection = original.whole(span.output), span.error, span.rejection
        call.not_kept = original.why_missing(span.output)
    return call
