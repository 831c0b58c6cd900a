"""Teaches a run the private values in its spans.

Faults are suppressed here. Masking the same text meets the same fault, and withholds it.
"""

from collections.abc import Sequence
from contextlib import suppress

from backtrail.llm.messages import Message, read_reply
from backtrail.llm.pairing import pair_results
from backtrail.llm.providers import whole_response
from backtrail.privacy.masker import Masker
from backtrail.privacy.normalized_text import fold, viewed
from backtrail.privacy.patterns import FREE_TEXT
from backtrail.privacy.scan import Scan
from backtrail.processing.parsed_values import ParsedValue
from backtrail.processing.state import RunState
from backtrail.trace.raw import Snapshot
from backtrail.trace.values import encode, printable

_REPEATS = 100  # each run of a session tends to name the same few values again
_QUESTION_CHARS = 100
_ENDING_CHARS = 200


def learn_value(part: ParsedValue, masker: Masker, state: RunState) -> None:
    is_new = part.hash not in state.learnt
    for scan in part.scans:
        if is_new and (scan.matches or (scan.again and _has_free_text(scan))):
            with suppress(Exception):
                full = scan.again() if scan.again else scan
                masker.learn_partly_masked(full.view.text, full.matches, state.known)
        if scan.patterns:
            state.known.add(scan.patterns)
    state.learnt.add(part.hash)  # last, because another thread skips a message that is marked


def _has_free_text(scan: Scan) -> bool:
    return any(value.kind in FREE_TEXT for value in scan.patterns.values())


def learn_sensitive(values: Sequence[str], masker: Masker, state: RunState) -> None:
    added = [value for value in dict.fromkeys(values) if value not in state.sensitive]
    with suppress(Exception):
        state.known.add_sensitive(filter(None, [masker.partly_masked(value, state.known) for value in added]))
    state.known.add_sensitive(added)
    state.sensitive.update(added)
    state.private.extend([value for value in added if value not in state.private[-_REPEATS:]])


def learn_confidential(value: Snapshot, masker: Masker, state: RunState, *, arguments: bool) -> None:
    state.confidential = True
    with suppress(Exception):  # text that was stored earlier has pseudonyms in the middle of its quotations
        if (masked := masker.mask(masker.scan(value), state.known).json) != value:
            state.known.withhold(masked, only_phrases=True)
    state.known.withhold(value, arguments=arguments)


def learn_confidential_calls(
    messages: Sequence[Message], tools: Sequence[str], masker: Masker, state: RunState
) -> None:
    """Learn the arguments and replies of these tools from a model's messages.

    A turn may be stored before its tool is called, and a history may bring back a call from long ago.
    """
    names = {id(result): call.name for call, result in pair_results(messages)}
    for message in messages:
        for call in message.calls:
            if call.name in tools:
                learn_confidential(encode(call.arguments), masker, state, arguments=True)
        for result in message.results:
            if (result.name or names.get(id(result))) in tools:
                learn_confidential(encode(result.content), masker, state, arguments=False)


def learn_error(message: str, keys: tuple[str, ...], masker: Masker, state: RunState) -> None:
    """Learn an error's paths, hosts and `keys`, which must also be masked in the turn that reads it."""
    with suppress(Exception):
        state.known.learn(masker.scan_error(printable(message), keys))


def learn_broken_off(output: ParsedValue, state: RunState, *, is_from_model: bool) -> None:
    """Learn half a value at the end of a reply that was cut short. The run's answer may go on after it."""
    with suppress(Exception):
        end = read_reply(whole_response(output.value)).text[-_ENDING_CHARS:]
        state.known.learn_unfinished(fold(viewed(end)), shapes_too=is_from_model)


def learn_answer(question: Message, answer: Message, masker: Masker, state: RunState) -> None:
    """Scan a user's answer together with the question, which may be all that marks it as private."""
    if (question.role, answer.role) == ("assistant", "user"):
        asked = f" {question.text.rstrip()}"[-_QUESTION_CHARS:].partition(" ")[2]
        if asked.endswith("?"):
            with suppress(Exception):
                state.known.learn(masker.scan(encode(f"{asked} {answer.text}")))
