"""Explains a number that no page holds as a short calculation.

With enough operands some formula fits any number, so these are the few that people do in their heads.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate, islice

from backtrail.provenance.context_items import ContextItem
from backtrail.provenance.figures import readings
from backtrail.trace.paths import leaves, unindexed

_MOST_OPERANDS = 24
_LONGEST_SUM = 8
_TERM = r"[$€£₺]?([0-9][0-9,.]*[0-9]|[0-9])(?: \([^()=\n]{0,40}\))?"
_EQUATION = re.compile(rf"(?:^|[:=] ?)\** ?((?:{_TERM} [-+*x×] )+{_TERM}) = \**[$€£₺]?$", re.MULTILINE)
_STEP = re.compile(rf"(?:^| ([-+*x×]) ){_TERM}")


def _cents(number: float) -> int:
    return round(min(abs(number), 1e15) * 100)


def derive(number: float, operands: Sequence[float], factors: Sequence[float] = ()) -> str | None:
    """How `number` follows from the operands, in words that quote none of them."""
    target, parts = _cents(number), [_cents(operand) for operand in operands[-_MOST_OPERANDS:]]
    known = set(parts)
    sums = {total for start in range(len(parts)) for total in accumulate(parts[start : start + _LONGEST_SUM])}
    for factor in dict.fromkeys((1, *factors)):
        if not factor or (base := round(target / factor)) * factor != target:
            continue
        times = "" if factor == 1 else "a multiple of "
        if base in known:
            return f"{times}a known figure"
        if base in sums or any(base - part in known and base != 2 * part for part in known):
            return f"{times}a sum of known figures"
        if any(base + part in known for part in known):
            return f"{times}a difference of known figures"
    # A figure with cents seldom fits by chance, so any mix of additions and subtractions may explain it.
    if target % 100 and target in _reachable(
        [part for part in dict.fromkeys(parts) if part][-_LONGEST_SUM:], (1, -1)
    ):
        return "sums and differences of known figures"
    return _proportion(target, known, factors)


def _reachable(parts: Sequence[int], signs: Sequence[int]) -> set[int]:
    totals = {0}
    for part in parts:
        totals |= {total + sign * part for total in totals for sign in signs}
    return totals


def is_partial_sum(number: float, column: Sequence[float]) -> bool:
    return len(column) <= _LONGEST_SUM and _cents(number) in _reachable(list(map(_cents, column)), (1,))


def is_one_step_from(number: float, known: Collection[float]) -> bool:
    target, parts = _cents(number), set(map(_cents, known))
    return any(target - part in parts or target + part in parts for part in parts)


def _proportion(target: int, known: set[int], factors: Sequence[float]) -> str | None:
    for factor in filter(None, factors):
        for part in known:
            shares = (
                part / factor,
                part * factor / 100,
                part * (1 + factor / 100),
                part * (1 - factor / 100),
            )
            if any(abs(share - target) <= 0.5 for share in shares):
                return "a share of a known figure"
    return None


def is_percentage(number: float, decimals: int, operands: Sequence[float]) -> bool:
    some = operands[-_MOST_OPERANDS:]
    ratios = (100 * part / whole for part in some for whole in some if whole)
    return any(number in (round(ratio, decimals), round(abs(100 - ratio), decimals)) for ratio in ratios)


def columns_of(ids: Sequence[str], replies: Sequence[ContextItem]) -> list[list[float]]:
    """For each numeric field, its values in the records that have these ids."""
    columns: defaultdict[str, list[float]] = defaultdict(list)
    for name in ids:
        records = (record for page in replies if name.lower() in page.text for record in page.records)
        record = next((record for record in records if name in record.values()), None)
        for path, value in islice(leaves(record), _MOST_OPERANDS * 2):
            if type(value) in (int, float):
                columns[unindexed(path)].append(value)
    return list(columns.values())


def spelt_out_result(before: str) -> float | None:
    """Where the text before a figure ends in `12 + 30 = `, what that comes to."""
    equation = _EQUATION.search(before) if " = " in before[-8:] else None
    if not equation or equation.end() != len(before):
        return None
    terms: list[float] = []
    for sign, token in _STEP.findall(equation[1]):
        if len(numbers := readings(token)) != 1:
            return None
        if sign in ("", "+", "-"):
            terms.append(-numbers[0] if sign == "-" else numbers[0])
        else:
            terms[-1] *= numbers[0]
    return abs(round(sum(terms), 2))
