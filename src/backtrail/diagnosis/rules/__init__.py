"""Lists the rules that name suspects. A rule takes a `RuleContext` and yields `Evidence`."""

from backtrail.diagnosis.rules import arguments, baseline, calls, changes, guesses, replies, statements
from backtrail.diagnosis.rules.context import Rule

RULES: tuple[Rule, ...] = (
    baseline.unusual_argument,
    arguments.doubtful_argument,
    arguments.same_value_twice,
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
    calls.unconfirmed_write,
    changes.changed_version,
    guesses.writes,
    guesses.picked_record,
    guesses.handed_off,
    guesses.refused_request,
    guesses.agreed_but_undone,
    guesses.last_word,
)
