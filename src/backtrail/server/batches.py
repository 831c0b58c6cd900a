"""Receives the batches and audit entries that agents have masked and sealed themselves."""

import hashlib
import io
import threading
from collections.abc import Iterable
from typing import TypeVar

import msgspec
from msgspec import structs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from backtrail.audit.entries import ChainEntry
from backtrail.errors import Denied, TooLarge
from backtrail.remote.wire import (
    AUDIT_PATH,
    BATCHES_PATH,
    RECORD_KEY_HEADER,
    Acknowledgement,
    UploadBatch,
    line_ids,
)
from backtrail.sdk.feedback import new_score
from backtrail.server.auth import caller_of, needs, workspace_of
from backtrail.server.backpressure import UploadRoute, limiter_of
from backtrail.server.batch_validation import (
    check_batch,
    is_record_key,
    is_valid_entry,
    is_valid_report,
    refusal,
    require,
)
from backtrail.server.errors import ApiResponse
from backtrail.store.interface import Batch, RunPart, Store
from backtrail.trace.records import Feedback

T = TypeVar("T")

MAX_VALUES = 500_000  # more than a chunk of an outbox can hold
_NAMESPACE, _REPORTS_REMEMBERED = "loss_reports", 1000
_counting = threading.Lock()


@needs("writer", "reader")
async def receive_batches(request: Request) -> Response:
    store, caller = workspace_of(request).store, caller_of(request)

    def keep(upload: io.BytesIO) -> Response:
        body = upload.getvalue()
        uploads = _decode(body, UploadBatch)
        batch = _joined(uploads)
        check_batch(batch)
        require(all(map(is_valid_report, uploads)), "a report of losses is malformed")
        if caller and not caller.may("writer") and not _is_of_replays(batch, store):
            raise Denied("A reader's token stores only replays. Give the agent a writer's token.")
        batch.feedback = list(_new_reports(batch.feedback, store))
        if record_key := request.headers.get(RECORD_KEY_HEADER):
            require(bool(is_record_key(record_key)), "the key to its known values is malformed")
            workspace_of(request).remasker.write_under(bytes.fromhex(record_key), batch)
        else:
            workspace_of(request).remasker.write(batch)
        _count_once([upload for upload in uploads if upload.losses], store)
        return ApiResponse(Acknowledgement(line_ids(body)))

    return await limiter_of(request).take(request, keep)


@needs("writer")
async def receive_audit(request: Request) -> Response:
    def keep(upload: io.BytesIO) -> Response:
        body = upload.getvalue()
        entries = _decode(body, ChainEntry)
        require(
            all(map(is_valid_entry, entries)), "an audit entry is altered, or agents write none of its kind"
        )
        workspace_of(request).store.audit.receive(entries)
        return ApiResponse(Acknowledgement(line_ids(body)))

    return await limiter_of(request).take(request, keep)


def _decode(body: bytes, kind: type[T]) -> list[T]:
    if body.count(b",") + body.count(b"{") > MAX_VALUES:
        raise TooLarge(f"The request has over {MAX_VALUES:,} JSON values. Send smaller batches.")
    try:
        return msgspec.json.Decoder(kind).decode_lines(body)
    except (ValueError, RecursionError) as error:
        raise refusal(str(error)) from None


def _joined(batches: list[UploadBatch]) -> Batch:
    """Join a request's batches into one write, leaving out their losses."""
    parts: dict[str, RunPart] = {}
    for batch in batches:
        for part in batch.runs:
            if (first := parts.setdefault(part.id, part)) is not part:
                first.spans += part.spans
                first.sealed += part.sealed
                first.mentions = list({*first.mentions, *part.mentions})
    feedback = [report for batch in batches for report in batch.feedback]
    key_ids = sorted({key for batch in batches for key in batch.key_ids})
    known = [record for batch in batches for record in batch.known]
    resealed = [entry for batch in batches for entry in batch.resealed]
    return Batch(list(parts.values()), feedback, key_ids=key_ids, known=known, resealed=resealed)


def _count_once(reports: list[UploadBatch], store: Store) -> None:
    """Store each report of losses once, since an agent resends whatever was not acknowledged."""
    for upload in reports:
        with _counting:
            counted = store.kv_items(_NAMESPACE).get("counted", b"").decode().split()
            if upload.report not in counted:
                store.write(Batch(losses=upload.losses))
                latest = [*counted[-_REPORTS_REMEMBERED:], str(upload.report)]
                store.kv_put(_NAMESPACE, "counted", " ".join(latest).encode())


def _is_of_replays(batch: Batch, store: Store) -> bool:
    commented = {report.run for report in batch.feedback if report.comment}  # a comment has its known values
    others = {record.run for record in batch.known} - commented | {entry.run for entry in batch.resealed}
    parts = {run: RunPart(run, []) for run in others} | {part.id: part for part in batch.runs}
    return all(_is_replay(part, store) for part in parts.values())


def _is_replay(part: RunPart, store: Store) -> bool:
    if known := store.run(part.id):
        return known.summary.replay_of is not None
    return any(span.info and span.info.replay_of for span in part.spans)


def _new_reports(reports: Iterable[Feedback], store: Store) -> Iterable[Feedback]:
    """Yield only new feedback, so that a writer can neither triage a report nor undo a triage."""
    for report in reports:
        if report.assessment or report.verdict not in ("wrong", "right"):
            yield from _new_score(report, store)
            continue
        own_id = hashlib.sha256(f"{report.run}{report.id}".encode()).hexdigest()[:16]
        if all(known.id != own_id for known in store.feedback(report.run)):
            yield Feedback(
                id=own_id, run=report.run, verdict=report.verdict, comment=report.comment, at=report.at
            )


def _new_score(sent: Feedback, store: Store) -> Iterable[Feedback]:
    """Yield a score unless a later one is stored. Results of checks and suspects are the server's own."""
    given = sent.assessment
    if sent.verdict != "score" or not given or given.value is None:
        raise refusal("an agent may send only reports and scores")
    score = structs.replace(new_score(sent.run, given.name, given.value, given.of), at=sent.at).keyed()
    if all(
        known.id != score.id or known.at < score.at for known in store.feedback(sent.run, assessments=True)
    ):
        yield score


ROUTES: list[Route] = [UploadRoute(BATCHES_PATH, receive_batches), UploadRoute(AUDIT_PATH, receive_audit)]
