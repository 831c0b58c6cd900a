"""Looks for the operands of a calculated number, from the nearest to the most far-fetched."""

from backtrail.provenance.arithmetic import columns_of, derive, is_one_step_from, is_partial_sum
from backtrail.provenance.context import ModelContext

LOOSELY = "perhaps calculated from earlier figures"
_REPLIES = 8
_RECORDS = 12
_SHORT_REPLY = 200  # characters, as from a calculator or in a refusal


def calculation_of(
    number: float, operands: list[float], factors: list[float], named: list[str], context: ModelContext
) -> str | None:
    """`operands` and `factors` are the figures beside it, and `named` the ids."""
    return (
        derive(number, operands, factors)
        or _from_replies(number, factors, named, context)
        or (LOOSELY if _is_plausible(number, operands, factors, context) else None)
    )


def _from_replies(number: float, factors: list[float], named: list[str], context: ModelContext) -> str | None:
    has_cents = bool(number % 1)
    for page in context.replies[:_REPLIES]:
        for field, column in page.columns:
            if abs(round(sum(column), 2)) == number or (has_cents and is_partial_sum(number, column)):
                return f"a sum of {field} from {page.tool or 'a tool'}"
        if has_cents and round(number * 100) in page.numbers:
            return f"given in cents by {page.tool or 'a tool'}"
    if any(derive(number, column, factors) for column in columns_of(named[-_RECORDS:], context.replies)):
        return "from the figures of the records named"
    return None


def _is_plausible(number: float, operands: list[float], factors: list[float], context: ModelContext) -> bool:
    replies = context.replies[:_REPLIES]
    spoken = [
        one.numbers[0] for page in context.said(4)[::-1] for one in page.figures if one.kind == "amount"
    ]
    short = [page for page in context.fresh_replies if len(page.text) < _SHORT_REPLY]
    results = [one.numbers[0] for page in short for one in page.figures if one.numbers]
    totals = [sum(column) for page in replies for _, column in page.columns][:4]
    sizes = [len(found.items) for page in replies[:2] for found in page.collections[:4]]
    if derive(number, spoken + results + totals + operands, factors + sizes):
        return True
    with_cents = [known for page in replies for known in page.numbers if known % 1] if number % 1 else []
    return bool(with_cents) and is_one_step_from(number, with_cents + spoken + operands)
