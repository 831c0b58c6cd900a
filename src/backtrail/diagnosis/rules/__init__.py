"""Lists the rules that name suspects. A rule takes a `RuleContext` and yields `Evidence`."""

from backtrail.diagnosis.rules import (
    arguments,
    baseline,
    calls,
    changes,
    documents,
    guesses,
    replies,
    statements,
    writes,
)
from backtrail.diagnosis.rules.context import Rule

RULES: tuple[Rule, ...] = (
    baseline.unusual_argument,
    arguments.doubtful_argument,
    statements.doubtful_figure,
    statements.reported_otherwise,
    statements.claimed_action,
    statements.low_score,
    statements.incomplete_reply,
    replies.empty_reply,
    replies.unusual_reply,
    replies.reply_about_another,
    calls.fatal_error,
    calls.failure_passed,
    calls.repeated_call,
    calls.repeated_write,
    writes.earlier_write,
    writes.skipped_write,
    documents.doubtful_document,
    changes.changed_version,
    guesses.writes,
    guesses.picked_record,
    guesses.last_word,
)
