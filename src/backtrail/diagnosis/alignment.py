"""Pairs the items of two sequences or trees, despite added, missing or repeated ones.

`compare`, `replay` and evals all use it, each with its own idea of equality.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from backtrail.render.outline import is_plumbing
from backtrail.trace.records import Span

Old = TypeVar("Old")
New = TypeVar("New")
Pair = tuple[Span | None, Span | None]
_MAX_PAIRS = 20_000  # above this many pairs of siblings, matching is greedy and so stays linear
_LOOK_AHEAD = 50


class _Node(NamedTuple):
    span: Span
    name: Hashable  # only spans of one name pair up
    calls: Hashable  # the tools that it calls, which is all that tells one implicit step from another
    exact: Hashable  # and their arguments


def pair_in_order(
    old: Sequence[Old], new: Sequence[New], likeness: Callable[[Old, New], int], best: int | None = None
) -> Iterator[tuple[Old | None, New | None]]:
    """Yield the alignment with the highest total likeness (Needleman and Wunsch). 0 means no pair.

    Leading pairs with the `best` possible likeness are taken at once, so equal sequences take linear time.
    """
    shorter = min(len(old), len(new))
    start = next((at for at in range(shorter) if likeness(old[at], new[at]) != best), shorter)
    yield from zip(old[:start], new[:start], strict=True)
    old, new = old[start:], new[start:]
    totals = [[0] * (len(new) + 1) for _ in range(len(old) + 1)]
    for i in reversed(range(len(old))):
        row, below = totals[i], totals[i + 1]
        for j in reversed(range(len(new))):
            row[j] = max(below[j + 1] + likeness(old[i], new[j]), below[j], row[j + 1])
    i = j = 0
    while i < len(old) and j < len(new):
        if (score := likeness(old[i], new[j])) and totals[i][j] == totals[i + 1][j + 1] + score:
            yield old[i], new[j]
            i, j = i + 1, j + 1
        elif totals[i][j] == totals[i + 1][j]:
            yield old[i], None
            i += 1
        else:
            yield None, new[j]
            j += 1
    yield from ((item, None) for item in old[i:])
    yield from ((None, item) for item in new[j:])


def pair_in_any_order(
    old: Sequence[Old],
    new: Sequence[New],
    *keys: Callable[[Any], Hashable],
    equal: Callable[[Old, New], bool] = lambda *_: True,
) -> list[tuple[Old | None, New | None]]:
    """Pair items that are `equal` and share a key, trying each key in turn. Unpaired old items come last."""
    partners: dict[int, Old] = {}
    left = dict(enumerate(old))
    for key in keys:
        waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for index, item in left.items():
            waiting[key(item)].append(index)
        for position, other in enumerate(new):
            candidates = deque() if position in partners else waiting[key(other)]
            if (found := next((each for each in candidates if equal(old[each], other)), None)) is not None:
                candidates.remove(found)
                partners[position] = left.pop(found)
    paired = [(partners.get(position), other) for position, other in enumerate(new)]
    return [*paired, *((item, None) for item in left.values())]


def align(left: Sequence[Span], right: Sequence[Span]) -> Iterator[tuple[Span | None, Span | None, int]]:
    """Yield the pairs of two trees' spans in tree order, with their depth."""
    old, new = _children(left), _children(right)
    stack: list[tuple[Span | None, Span | None, int]] = [(left[0], right[0], 0)]
    while stack:
        was, now, depth = row = stack.pop()
        yield row
        pairs = _pairs(old.get(was.id, []) if was else [], new.get(now.id, []) if now else [])
        stack += reversed([(*pair, depth + 1) for pair in pairs])


def _children(tree: Sequence[Span]) -> dict[str | None, list[_Node]]:
    """Return each span's children. Folded spans are left out, and their children move up."""
    children: defaultdict[str | None, list[Span]] = defaultdict(list)
    shown: dict[str | None, str | None] = {}
    for span in tree:
        parent = shown.get(span.parent)
        shown[span.id] = parent if is_plumbing(span) else span.id
        if not is_plumbing(span):
            children[parent].append(span)

    def node(span: Span) -> _Node:
        calls = [call for call in (span, *children.get(span.id, ())) if call.kind == "tool"]
        # A model call is often named after its model, which may be the very thing that changed.
        name = span.kind, None if span.kind == "model" else span.name
        given = tuple([call.input and call.input.hash for call in calls])
        return _Node(span, name, tuple([call.name for call in calls]), (name, given))

    return {parent: [node(span) for span in spans] for parent, spans in children.items()}


def _pairs(old: list[_Node], new: list[_Node], anchors: Sequence[str] = ("exact", "name")) -> Iterator[Pair]:
    # The common start comes first, so that of repeated calls it is the later ones that count as added.
    shorter = min(len(old), len(new))
    start = next((at for at in range(shorter) if old[at][2:] != new[at][2:]), shorter)
    yield from ((old[at].span, new[at].span) for at in range(start))
    old, new = old[start:], new[start:]
    if old and new and len(old) * len(new) <= _MAX_PAIRS:
        yield from ((was and was.span, now and now.span) for was, now in pair_in_order(old, new, _likeness))
    elif old and new and anchors:
        next_old = next_new = 0
        for at_old, at_new in _greedy_matches(
            *([getattr(node, anchors[0]) for node in side] for side in (old, new))
        ):
            yield from _pairs(old[next_old:at_old], new[next_new:at_new], anchors[1:])
            yield old[at_old].span, new[at_new].span
            next_old, next_new = at_old + 1, at_new + 1
        yield from _pairs(old[next_old:], new[next_new:], anchors[1:])
    else:
        yield from ((node.span, None) for node in old)
        yield from ((None, node.span) for node in new)


def _likeness(old: _Node, new: _Node) -> int:
    if old.name != new.name:
        return 0
    if old.calls != new.calls:
        return 1
    return 3 if not old.calls else 8 if old.exact == new.exact else 5


def _greedy_matches(old: list[Hashable], new: list[Hashable]) -> Iterator[tuple[int, int]]:
    positions: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for position, item in enumerate(new):
        positions[item].append(position)
    last_old = last_new = -1
    for at_old, item in enumerate(old):
        ahead = positions[item]
        while ahead and ahead[0] <= last_new:
            ahead.popleft()
        if ahead and ahead[0] - last_new <= at_old - last_old + _LOOK_AHEAD:
            last_old, last_new = at_old, ahead.popleft()
            yield last_old, last_new
