"""Removes a private value from a summary whose spans are gone, so that it cannot be computed again."""

from collections.abc import Callable

from msgspec import structs

from backtrail.trace.records import Summary
from backtrail.trace.symptoms import without_text


def personal_fields(summary: Summary) -> list[object]:
    return [summary.user, summary.session, summary.tags, summary.documents, summary.tools, summary.scores]


def scrubbed(summary: Summary, is_private: Callable[[object], bool]) -> Summary:
    """Return the summary without each field, tag or name that is private."""
    if summary.symptoms and is_private([[each.name, each.place] for each in summary.symptoms]):
        summary = structs.replace(summary, symptoms=without_text(summary.symptoms))
    if not is_private(personal_fields(summary)):
        return summary
    return structs.replace(
        summary,
        user=None if is_private(summary.user) else summary.user,
        session=None if is_private(summary.session) else summary.session,
        tags={name: tag for name, tag in summary.tags.items() if not is_private([name, tag])},
        documents=[name for name in summary.documents if not is_private(name)],
        tools=[name for name in summary.tools if not is_private(name)],
        scores={name: score for name, score in summary.scores.items() if not is_private(name)},
    )
