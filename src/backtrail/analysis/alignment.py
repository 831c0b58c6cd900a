"""Pairs the spans of two trees, surviving an added, missing or repeated step."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from backtrail.trace.records import Span

Pair = tuple[Span | None, Span | None]
_MAX_PAIRS = 20_000  # above this many pairs of siblings, matching is greedy and so stays linear
_LOOK_AHEAD = 50


class _Tree:
    """Spans of kind `other` are left out, and their children moved up."""

    def __init__(self, tree: Sequence[Span]) -> None:
        self.children: defaultdict[str | None, list[Span]] = defaultdict(list)
        shown: dict[str | None, str | None] = {None: None}
        for span in tree:
            parent = shown.get(span.parent)
            shown[span.id] = parent if span.kind == "other" else span.id
            if span.kind != "other":
                self.children[parent].append(span)

    def exact(self, span: Span) -> Hashable:
        given = span.input.hash if span.kind == "tool" and span.input else None
        return (
            _plain(span),
            given,
            tuple((call.name, call.input and call.input.hash) for call in self._calls(span)),
        )

    def shape(self, span: Span) -> Hashable:
        return _plain(span), tuple(call.name for call in self._calls(span))

    def name(self, span: Span) -> Hashable:
        return _plain(span)

    def _calls(self, span: Span) -> list[Span]:
        return [child for child in self.children.get(span.id, ()) if child.kind == "tool"]


def _plain(span: Span) -> Hashable:
    """A model call is often named after its model, which may be the very thing that changed."""
    return span.kind, span.name if span.kind in ("step", "tool") else None


Likeness = Callable[[_Tree, Span], Hashable]


def align(left: Sequence[Span], right: Sequence[Span]) -> Iterator[tuple[Span | None, Span | None, int]]:
    """Pairs in tree order, with their depth."""
    trees = _Tree(left), _Tree(right)

    def children(pair: Pair) -> list[Pair]:
        old, new = (
            tree.children.get(span.id, []) if span else [] for tree, span in zip(trees, pair, strict=True)
        )
        return list(_pairs(old, new, trees, (_Tree.exact, _Tree.shape, _Tree.name)))

    stack: list[tuple[Pair, int]] = [((left[0], right[0]), 0)]
    while stack:
        pair, depth = stack.pop()
        yield *pair, depth
        stack += [(child, depth + 1) for child in reversed(children(pair))]


def _pairs(
    old: Sequence[Span], new: Sequence[Span], trees: tuple[_Tree, _Tree], likenesses: Sequence[Likeness]
) -> Iterator[Pair]:
    """Matches by the strictest likeness, and fills the gaps by the looser ones."""
    if not (old and new and likenesses):
        yield from ((span, None) for span in old)
        yield from ((None, span) for span in new)
        return
    likeness, *looser = likenesses
    matches = _matches([likeness(trees[0], span) for span in old], [likeness(trees[1], span) for span in new])
    next_old = next_new = 0
    for at_old, at_new in matches:
        if next_old < at_old or next_new < at_new:
            yield from _pairs(old[next_old:at_old], new[next_new:at_new], trees, looser)
        yield old[at_old], new[at_new]
        next_old, next_new = at_old + 1, at_new + 1
    yield from _pairs(old[next_old:], new[next_new:], trees, looser)


def _matches(old: list[Hashable], new: list[Hashable]) -> Iterator[tuple[int, int]]:
    # The common start comes first, so that of repeated calls it is the later ones that count as added.
    shorter = min(len(old), len(new))
    start = next((place for place in range(shorter) if old[place] != new[place]), shorter)
    yield from zip(range(start), range(start), strict=True)
    if start < shorter:
        match = _greedy_matches if (len(old) - start) * (len(new) - start) > _MAX_PAIRS else _best_matches
        yield from ((start + at_old, start + at_new) for at_old, at_new in match(old[start:], new[start:]))


def _best_matches(old: list[Hashable], new: list[Hashable]) -> Iterator[tuple[int, int]]:
    for at_old, at_new, size in SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks():
        yield from ((at_old + step, at_new + step) for step in range(size))


def _greedy_matches(old: list[Hashable], new: list[Hashable]) -> Iterator[tuple[int, int]]:
    places: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for place, item in enumerate(new):
        places[item].append(place)
    last_old = last_new = -1
    for at_old, item in enumerate(old):
        ahead = places[item]
        while ahead and ahead[0] <= last_new:
            ahead.popleft()
        if ahead and ahead[0] - last_new <= at_old - last_old + _LOOK_AHEAD:
            last_old, last_new = at_old, ahead.popleft()
            yield last_old, last_new
