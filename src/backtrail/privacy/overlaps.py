"""Turns findings that overlap or belong together into the stretches that are replaced."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter

from backtrail.privacy.detect.match import Match
from backtrail.privacy.normalized_text import NormalizedText

_VAGUE = ("private", "address", "host", "path")
_EXACT = ("iban", "card", "tax_id", "national_id")
_FARTHEST_PART = 160  # between a first name and its surname
_start = attrgetter("start")


def resolve_overlaps(findings: list[Match], plain: str) -> list[Match]:
    """In order and apart. The longer finding wins, then the one that knows best what it found."""
    if len(findings) < 2:
        return findings
    # A cue takes in any digits that follow, where a checksum says exactly how far the number goes.
    checked = {(f.start, f.kind) for f in findings if f.by_shape and f.kind in _EXACT}
    findings = [f for f in findings if f.by_shape or (f.start, f.kind) not in checked]
    kept: list[Match] = []
    for finding in sorted(findings, key=lambda f: (f.start, -f.end, not f.by_shape, f.kind in _VAGUE)):
        last = kept[-1] if kept else None
        if last is None or finding.start > last.end + 1:
            kept.append(finding)
        elif finding.end <= last.end:
            continue
        elif last.kind == finding.kind and (finding.start < last.end or _is_one_name(last, finding, plain)):
            kept[-1] = Match(last.start, finding.end, last.kind)
        else:
            kept.append(finding if finding.start >= last.end else Match(last.end, finding.end, finding.kind))
    return kept


def _is_one_name(first: Match, second: Match, plain: str) -> bool:
    return first.kind == "name" and plain[first.end : second.start] in (" ", "-", "+")


def outside(findings: list[Match], covers: list[Match]) -> list[Match]:
    """The findings that lie within none of `covers`."""
    covers = sorted(covers, key=_start)
    starts = list(map(_start, covers))
    reach = [0, *accumulate((cover.end for cover in covers), max)]
    return [finding for finding in findings if finding.end > reach[bisect_right(starts, finding.start)]]


def split_names(findings: list[Match], view: NormalizedText) -> Iterator[str]:
    """Whole names whose first name and surname stand under two keys of one record."""
    parts = {finding.start: finding for finding in findings if finding.part}
    waiting: Match | None = None
    for _, part in sorted(parts.items()):
        close = waiting and part.start - waiting.end < _FARTHEST_PART
        if (
            waiting
            and close
            and waiting.part != part.part
            and "}" not in view.plain[waiting.end : part.start]
        ):
            pair = (waiting, part) if part.part == "last" else (part, waiting)
            yield " ".join(view.text[half.start : half.end][:100] for half in pair)
            waiting = None
        else:
            waiting = part
