"""A run whose code cannot be replayed, as a conversation: what its model was told, turn by turn."""

from collections.abc import Iterator
from typing import Any

from msgspec import UNSET

from backtrail.errors import BacktrailError
from backtrail.evals.anonymize.anonymizer import Anonymizer
from backtrail.evals.case import CaseReply, Round
from backtrail.evals.drafting import Draft, bare_case, reply_of
from backtrail.evals.tool_loop import arguments_of, chat_message
from backtrail.llm.messages import Message, read_reply
from backtrail.llm.messages import MessageCall as Asked
from backtrail.llm.requests import Object, chat_body
from backtrail.replay.original import Original
from backtrail.replay.recording import RecordedCall
from backtrail.trace.records import Span, Value
from backtrail.trace.values import decode, encode


def draft_without_code(original: Original, anonymizer: Anonymizer) -> Draft:
    return _Transcriber(original, anonymizer).draft()


class _Transcriber:
    def __init__(self, original: Original, anonymizer: Anonymizer) -> None:
        self._original = original
        self._anonymizer = anonymizer
        self._case = bare_case(original, anonymizer)
        self._tools = [span for span in original.tree if span.kind == "tool"]
        turns = (span for span in original.tree if span.kind == "model" and span.status == "ok")
        kept = (span for span in turns if self._value(span.input) and self._value(span.output))
        self._turns = [
            (span, read_reply(self._value(span.output))) for span in sorted(kept, key=lambda s: s.turn or 0)
        ]
        if not self._turns:
            raise BacktrailError(
                f"{original.run.name} has no turn whose messages and reply were recorded. "
                "Turn on the capture of content in its instrumentation."
            )

    def draft(self) -> Draft:
        case, result = self._case, UNSET
        for given, turns in self._rounds():
            case.conversation.append(given)
            for span, reply in turns:
                said = self._given(chat_message(reply))
                case.model.append(
                    CaseReply(
                        name=self._anonymizer.text(span.requested_model or span.model or "model"), reply=said
                    )
                )
                case.tools += [self._tool(span, call) for call in reply.calls]
                result = said["content"] or result
            given.turns = len(turns) if turns[-1][1].calls else None
        return Draft(case, result)

    def _rounds(self) -> list[tuple[Round, list[tuple[Span, Message]]]]:
        rounds: list[tuple[Round, list[tuple[Span, Message]]]] = []
        before: list[Object] = []
        usual: Object = {}
        for span, reply, body in self._requests():
            messages = body.pop("messages")
            goes_on = bool(before) and len(messages) > len(before) and messages[: len(before)] == before
            new = _from_outside(messages[len(before) :]) if goes_on else messages
            if new or not rounds or not rounds[-1][1][-1][1].calls:
                given = Round(messages=self._given(new), fresh=bool(before) and not goes_on)
                given.parameters, usual = None if body == usual else self._given(body), body
                rounds.append((given, []))
            rounds[-1][1].append((span, reply))
            before = messages
        return rounds

    def _requests(self) -> Iterator[tuple[Span, Message, Object]]:
        calls = [call for _, reply in self._turns for call in reply.calls]
        for span, reply in self._turns:
            yield span, reply, chat_body(self._value(span.input), self._value(span.request), calls)

    def _tool(self, turn: Span, asked: Asked) -> CaseReply:
        named = (span for span in self._tools if span.name == asked.name)
        span = min(named, key=lambda each: (each.turn != turn.turn, each.call_id != asked.id), default=None)
        call = RecordedCall(kind="tool", name=asked.name)
        if span:
            self._tools.remove(span)
            call.output, call.error, call.rejection = (
                self._original.whole(span.output),
                span.error,
                span.rejection,
            )
            call.not_kept = self._original.why_missing(span.output)
        reply = reply_of(call, self._anonymizer)
        reply.arguments = arguments_of(
            read_reply(self._given(chat_message(Message("assistant", calls=[asked])))).calls[0]
        )
        return reply

    def _given(self, value: Any) -> Any:
        return self._anonymizer.given(encode(value))

    def _value(self, value: Value | None) -> Any:
        return decode(self._original.whole(value) or b"null")


def _from_outside(added: list[Object]) -> list[Object]:
    """Without the model's last reply and its tools' replies, which playing the case makes anew."""
    return [message for message in added if message.get("role") not in ("assistant", "tool")]
