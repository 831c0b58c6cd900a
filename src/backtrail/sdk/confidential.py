"""A model's turn holds a confidential tool's arguments, and may be stored before that tool is called."""

from collections.abc import Iterable, Iterator

from backtrail.trace.raw import RawSpan
from backtrail.trace.values import encode

tools: set[str] = set()


def asked_for(spans: Iterable[RawSpan]) -> Iterator[RawSpan]:
    """The confidential calls that these turns ask for, for the masking to learn from."""
    from backtrail.llm.messages import parse_embedded_json, read_reply

    for turn in spans if tools else ():
        if turn.kind == "model" and isinstance(turn.output, bytes):
            for call in read_reply(parse_embedded_json(turn.output.decode(errors="replace"))).calls:
                if call.name in tools:
                    yield RawSpan(
                        run=turn.run,
                        id=turn.id,
                        kind="tool",
                        name=call.name,
                        input=encode(call.arguments),
                        confidential=True,
                        info=turn.info,
                    )
