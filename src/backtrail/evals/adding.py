"""`eval add`: turns a stored run into the text of a case."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from backtrail.api.known_values import known_to
from backtrail.errors import BacktrailError
from backtrail.evals.anonymize.anonymizer import Anonymizer
from backtrail.evals.case import BLANK, Case, blank
from backtrail.evals.checks import contains
from backtrail.evals.drafting import Draft, draft_with_code, expectation
from backtrail.evals.earlier_runs import StoredEarlierRun, load_earlier_runs
from backtrail.evals.files import format_case, parse_case
from backtrail.evals.transcribing import draft_without_code
from backtrail.processing.vault import why_handle
from backtrail.replay.original import Original, load_original
from backtrail.trace.values import decode, encode
from backtrail.workspace import Workspace

_HEADING = "A Backtrail eval case. Personal values in it are stand-ins, and <kind:any> fits any text."
_NOTHING_EXPECTED = "The run is not a good example, so nothing is expected yet and the case fails."
_BINARY = re.compile(r"[A-Za-z0-9+/]{400}")
_LONGEST_SLUG = 60


class NewCase(Struct):
    run: str
    file: str
    name_like: list[str]  # text that may be a name, though nothing detected it
    warnings: list[str]


class Prepared(Struct):
    summary: NewCase
    text: str


def prepare(
    workspace: Workspace,
    run: str,
    folder: Path,
    *,
    expect: Sequence[str] = (),
    mask: Sequence[str] = (),
    force: bool = False,
) -> Prepared:
    """Build the case without writing it, so that a person can first check the names that remain."""
    original = load_original(workspace, run, "eval")
    has_code = original.tree[0].is_from_sdk and not original.uninterceptable()
    earlier = load_earlier_runs(workspace, original) if has_code else []
    anonymizer = _anonymizer(workspace, original, earlier, expect, mask)
    draft = (draft_with_code if has_code else draft_without_code)(original, anonymizer)
    draft.case.earlier = [each.anonymized(anonymizer) for each in earlier]
    file = folder / _file_name(draft.case)
    texts = list(map(anonymizer.typed, expect))
    was_edited = file.exists() and _old_text(file) != _text(original, draft, anonymizer, [])
    text = _text(original, draft, anonymizer, texts)
    if was_edited and not force and _old_text(file) != text:
        raise BacktrailError(f"{file} exists, and holds something else. --force replaces it.")
    parse_case(text.encode(), f"The case of {original.run.name}")  # within the limits that a reader sets
    names = anonymizer.remaining_names(set(_strings(msgspec.to_builtins(draft.case))))
    return Prepared(
        NewCase(original.run.id, str(file), names, list(_warnings(original, draft, texts, text))), text
    )


def write(file: Path, text: str) -> None:
    draft = file.with_name(f".{file.name}.part")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(text.encode())
        draft.replace(file)
    except OSError as error:
        raise BacktrailError(
            f"Cannot write {file}: {error.strerror}. Check its folder's permissions."
        ) from error


def _anonymizer(
    workspace: Workspace,
    original: Original,
    earlier: list[StoredEarlierRun],
    expect: Sequence[str],
    mask: Sequence[str],
) -> Anonymizer:
    keys = tuple(dict.fromkeys(chain(original.private("keys"), *(each.keys for each in earlier))))
    anonymizer = Anonymizer(
        workspace.masker,
        workspace.keys.hash_secret,
        original.run.id,
        keys,
        known_to(workspace, original.run.id),
    )
    for span in original.tree:
        messages = original.messages(span.input) if span.kind == "model" else None
        for value in (None if messages else span.input, span.output, span.request):
            for part in original.values.parts(handle) if (handle := original.handle(value)) else ():
                anonymizer.learn(part)
        for message in messages or ():
            anonymizer.learn(message)
        if why := original.values.get(why_handle(span.id)):
            anonymizer.learn_error(decode(why))
    for text in expect:
        anonymizer.learn(encode(text))
    sensitive, hidden = original.private("values"), list(original.masked_values())
    for each in earlier:
        each.learn(anonymizer)
        sensitive, hidden = sensitive + each.sensitive, hidden + each.hidden
    anonymizer.finish_learning(sensitive, hidden, mask)
    return anonymizer


def _text(original: Original, draft: Draft, anonymizer: Anonymizer, texts: Sequence[str]) -> str:
    expect = draft.case.expect = expectation(original, draft, anonymizer, texts)
    return format_case(draft.case, [_HEADING, *([_NOTHING_EXPECTED] if expect.is_empty else [])])


def _old_text(file: Path) -> str | None:
    try:
        return file.read_text(encoding="utf-8")
    except (OSError, UnicodeError):
        return None


def _file_name(case: Case) -> str:
    agent = BLANK.sub(b"", case.agent.encode()).decode()
    slug = re.sub(r"\W+", "-", agent)[:_LONGEST_SLUG].strip("-") or "agent"
    return "-".join(filter(None, (slug, (case.at or "")[:10], (case.run or "")[:8]))) + ".yaml"


def _warnings(original: Original, draft: Draft, texts: Sequence[str], text: str) -> Iterator[str]:
    case = draft.case
    if case.expect and case.expect.is_empty:
        yield f"{_NOTHING_EXPECTED} Add it again with --expect TEXT, or fill in `expect`."
    elif original.run.failed and not texts:
        yield "The run failed, so the case expects only that the agent answers. --expect TEXT says what."
    elif (
        original.run.failed
        and draft.result is not UNSET
        and all(contains(draft.result, each) for each in texts)
    ):
        yield "The failed run's answer holds the expected text too, so the case cannot tell them apart."
    if case.input is not UNSET and BLANK.search(encode(case.input)):
        yield "A part of the input is a credential or confidential, and is blank. Fill in one that will do."
    for reply in (*case.tools, *case.model):
        if reply.missing and not case.conversation:
            yield f"The reply of {reply.name} was not kept ({reply.missing}). Write one under `reply`."
        elif reply.reply == blank("confidential"):
            yield f"The reply of {reply.name} is confidential and blank. Fill it in if the agent reads it."
    if _BINARY.search(text):
        yield "It holds encoded data, such as a picture, which masking cannot read. Look it over."


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = [part for key, part in value.items() if key != "types"]  # which holds class names
    if isinstance(value, list):
        for part in value:
            yield from _strings(part)
    elif isinstance(value, str):
        yield value
