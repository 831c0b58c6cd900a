"""Merges matches that overlap or belong together into the ranges that are replaced."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter

from backtrail.privacy.detect.match import Match
from backtrail.privacy.normalized_text import NormalizedText

_VAGUE = ("private", "address", "host", "path")
_EXACT = ("iban", "card", "tax_id", "national_id")
_FARTHEST_PART = 160  # between a first name and its surname
_BETWEEN_ITEMS = re.compile(r"""\\*+["'], ?(?:\\*+"?\d++\\*+"?: ?)?\\*+["']""").fullmatch
_start = attrgetter("start")


def resolve_overlaps(matches: list[Match], plain: str) -> list[Match]:
    """Return sorted matches that do not overlap. The longer match wins, then the more specific one."""
    if len(matches) < 2:
        return matches
    # A cue takes in any digits that follow, where a checksum says exactly how far the number goes.
    if checked := {(f.start, f.kind) for f in matches if f.by_shape and f.kind in _EXACT}:
        matches = [f for f in matches if f.by_shape or (f.start, f.kind) not in checked]
    kept: list[Match] = []
    for match in sorted(matches, key=lambda f: (f.start, -f.end, not f.by_shape, f.kind in _VAGUE)):
        last = kept[-1] if kept else None
        if last is None or match.start > last.end + 1:
            kept.append(match)
        elif match.end <= last.end:
            continue
        elif last.kind == match.kind and (match.start < last.end or _is_one_name(last, match, plain)):
            kept[-1] = Match(last.start, match.end, last.kind)
        else:
            kept.append(match if match.start >= last.end else Match(last.end, match.end, match.kind))
    return kept


def _is_one_name(first: Match, second: Match, plain: str) -> bool:
    return first.kind == "name" and plain[first.end : second.start] in (" ", "-", "+", "_")


def outside(matches: list[Match], covers: list[Match]) -> list[Match]:
    """Return the matches that lie within none of `covers`."""
    covers = sorted(covers, key=_start)
    starts = list(map(_start, covers))
    reach = [0, *accumulate((cover.end for cover in covers), max)]
    return [match for match in matches if match.end > reach[bisect_right(starts, match.start)]]


def split_names(matches: list[Match], view: NormalizedText) -> Iterator[str]:
    """Yield full names whose first name and surname are under two keys of one record."""
    waiting: list[Match] = []
    for column in _columns(matches, view.plain):
        close = waiting and column[0].start - waiting[-1].end < _FARTHEST_PART
        if (
            close
            and waiting[0].part != column[0].part
            and (len(column) == len(waiting) > 1 or "}" not in view.plain[waiting[-1].end : column[0].start])
        ):
            if len(column) != len(waiting):
                waiting, column = waiting[-1:], column[:1]
            firsts, lasts = (waiting, column) if column[0].part == "last" else (column, waiting)
            for pair in zip(firsts, lasts, strict=True):
                yield " ".join(view.text[half.start : half.end][:100] for half in pair)
            waiting = []
        else:
            waiting = column


def _columns(matches: list[Match], plain: str) -> list[list[Match]]:
    """Group the first names and surnames that are items of one list, as in a table stored by column."""
    columns: list[list[Match]] = []
    for _, half in sorted({match.start: match for match in matches if match.part}.items()):
        before = columns[-1][-1] if columns else None
        if before and before.part == half.part and _BETWEEN_ITEMS(plain, before.end, half.start):
            columns[-1].append(half)
        else:
            columns.append([half])
    return columns
