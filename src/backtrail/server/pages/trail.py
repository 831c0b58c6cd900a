"""Links each value on a page to the span that it came from."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence

from backtrail.diagnosis.suspects import Suspect
from backtrail.server.pages.markup import Highlight
from backtrail.trace.records import Source, Span

_ORIGINS = {
    "user": "from the user",
    "prompt": "from the prompt",
    "code": "set by code",
    "nowhere": "no source found",
}
_SEARCHED = 100


class Trail:
    """Finds the sources of values in a run. `page` is a span's URL without the span's id."""

    def __init__(self, tree: Sequence[Span], suspects: Sequence[Suspect], page: str) -> None:
        self.tree, self._page = tree, page
        self.places = {span.id: place for place, span in enumerate(tree)}
        self.suspects = {suspect.span: suspect for suspect in suspects if suspect.run == tree[0].run}
        self._turns = [place for place, span in enumerate(tree) if span.kind == "model"]
        self.errors = [place for place, span in enumerate(tree) if span.status in ("error", "rejected")]
        # By name and by call id.
        self._calls: defaultdict[str | None, list[int]] = defaultdict(list)
        for place, span in enumerate(tree):
            if span.kind == "tool":
                self._calls[span.name].append(place)
                self._calls[span.call_id or span.id].append(place)

    def span(self, span_id: str | None) -> Span | None:
        return self.tree[self.places[span_id]] if span_id in self.places else None

    def href(self, span: Span) -> str:
        return f"{self._page}{span.id}#s-{span.id}"

    def errors_around(self, span: Span) -> tuple[Span | None, Span | None]:
        """Return the errors or rejections just before and just after a span."""
        here = self.places[span.id]
        before, after = bisect_left(self.errors, here), bisect_right(self.errors, here)
        return (
            self.tree[self.errors[before - 1]] if before else None,
            self.tree[self.errors[after]] if after < len(self.errors) else None,
        )

    def marks(self, span: Span) -> dict[str, Highlight]:
        """Return a span's highlights, by an argument's path or by a figure in an answer."""
        marks: dict[str, Highlight] = {}
        for source in span.sources or ():
            marks.setdefault(source.argument or source.value, self.mark(span, source))
        if (suspect := self.suspects.get(span.id)) and (argument := suspect.argument):
            marks[argument] = marks.get(argument, Highlight())._replace(wrong=True)
        return marks

    def mark(self, span: Span, source: Source) -> Highlight:
        origin = self._origin(span, source)
        about = _ORIGINS.get(source.origin) or f"from {source.tool or 'a tool'}"
        if source.document:
            about += f", document {source.document}"
        elif origin and origin.turn and source.origin in ("user", "tool"):
            about += f", turn {origin.turn}"
        return Highlight(
            False,
            f"{about}: {source.detail}" if source.detail else about,
            self.href(origin) if origin else None,
        )

    def _origin(self, span: Span, source: Source) -> Span | None:
        here = self.places[span.id]
        if source.origin == "tool":
            return self.span(source.call) or self._replier(source, here)
        if source.origin == "code":
            return self.span(span.parent)
        turns = self._before(self._turns, here + 1)
        if source.origin == "user":
            value = source.value.lower()
            said = (
                turn
                for turn in turns
                if turn.input and any(value in message.text.lower() for message in turn.input.messages or ())
            )
            return next(said, self.tree[0])
        return turns[-1] if source.origin == "prompt" and turns and turns[-1] is not span else None

    def _replier(self, source: Source, here: int) -> Span | None:
        """Find the call whose reply held a value. Some models reuse call ids, even for another tool."""

        def likeness(call: Span) -> tuple[bool, bool]:
            return call.call_id == source.call, bool(call.output and source.value in call.output.preview)

        calls = self._calls.get(source.tool) or self._calls.get(source.call, [])
        return max(reversed(self._before(calls, here)), key=likeness, default=None)

    def _before(self, places: list[int], here: int) -> list[Span]:
        end = bisect_left(places, here)
        return [self.tree[place] for place in places[max(end - _SEARCHED, 0) : end]]
