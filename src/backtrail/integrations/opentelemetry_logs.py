"""Reads log records, in which some instrumentations send a model call's messages."""

from functools import cache
from typing import Any

from opentelemetry import logs
from opentelemetry.sdk.logs import LoggerProvider, LogRecordProcessor, ReadWriteLogRecord

from backtrail.integrations.opentelemetry import add_log
from backtrail.sdk import guard


class _LogProcessor(LogRecordProcessor):
    @guard.suppress_internal_errors
    def on_emit(self, log_record: ReadWriteLogRecord) -> None:
        record = log_record.log_record
        add_log(record.span_id or 0, record.event_name or "", record.attributes, record.body)

    def shutdown(self, timeout_millis: float = 30000, **_: object) -> None:
        """Do nothing: the SDK flushes by itself at exit."""

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True


@cache
def listen_to_logs() -> None:
    if not hasattr(logs.get_logger_provider(), "add_log_record_processor"):
        logs.set_logger_provider(LoggerProvider())
    provider: Any = logs.get_logger_provider()
    provider.add_log_record_processor(_LogProcessor())
