"""Turns stored text into HTML. Only this module marks anything safe, and it escapes all text first."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup, escape

from backtrail.llm.messages import parse_embedded_json
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.provenance.figures import ID_CHARS
from backtrail.render.formatting import quoted
from backtrail.trace.paths import leaves
from backtrail.trace.records import Value
from backtrail.trace.shortening import CUT
from backtrail.trace.summary import QUESTION_CHARS

_CODE = re.compile(r"`([^`]+)`")
_LONGEST_MARKDOWN = 100_000
_DEEPEST = 8
_NOTHING = Markup()
_LINK, _END = Markup('<a href="{0}" title="{0}" rel="noopener noreferrer nofollow">'), Markup("</a>")


class Highlight(NamedTuple):
    """Says how to mark one argument, or one figure in an answer."""

    wrong: bool = False
    about: str = ""  # where it came from
    href: str | None = None


Marks = Mapping[str, Highlight]


def text(stored: object) -> Markup:
    """Escape text, and set its pseudonyms apart from the words around them."""
    return _replaced(PSEUDONYM, str(stored), _pseudonym, escape)


def prose(message: str) -> Markup:
    """Format one of our own messages, with its commands between backticks as code."""
    return _replaced(_CODE, message, lambda match: Markup("<code>{}</code>").format(match[1]), text)


def fields_in(value: Value) -> list[tuple[str, Any]]:
    """Return a value's fields by path, if it is an object or a list of them."""
    return list(leaves(data)) if _is_records(data := value.data) else []


def _is_records(data: Any) -> bool:
    return bool(data) and (type(data) is dict or (type(data) is list and type(data[0]) in (dict, list)))


def brief(value: Value | str | None, marks: Marks | None = None) -> Markup:
    """Format a value on one line: an object as `name=value` pairs, and anything else as it is."""
    shown = Value(value or "", 0, None) if not isinstance(value, Value) else value
    if _is_records(data := shown.data):
        return _spelt_out(data, marks or {})
    return figures(shown.text, marks or {}) if shown.preview != "{}" else _NOTHING


def question(start: str) -> Markup:
    """Format the start of a run's input. If its only argument is a sentence, show just that."""
    if not _is_records(data := parse_embedded_json(start)):
        is_unmarked = len(start) == QUESTION_CHARS and not start.endswith(CUT)  # as in format 1
        return brief(start + CUT * is_unmarked)
    first, *others = (value for _, value in leaves(data))
    return text(first) if not others and type(first) is str and " " in first else _spelt_out(data, {})


def markdown(said: str, marks: Marks | None = None) -> Markup:
    """Render an answer. It can hold no HTML and no image, and links only to the web or to an address."""
    if _is_records(parse_embedded_json(said)):
        return Markup('<p class="data">{}</p>').format(brief(said, marks))
    if len(said) > _LONGEST_MARKDOWN:
        return Markup('<p class="plain">{}</p>').format(text(said))
    return Markup(_markdown().render(said, {"marks": marks or {}}))


class _Renderer(RendererHTML):
    """Adds our marks to text, and keeps an answer from styling the page or changing its outline."""

    def text(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        # As plain `str`, since adding `Markup` to the text before it would escape that text.
        return str(figures(tokens[idx].content, {} if env.get("in_link") else env["marks"]))

    def link_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        env["in_link"] = True
        return str(_LINK.format(tokens[idx].attrs["href"]))

    def link_close(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        env["in_link"] = False
        return "</a>"

    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        """Name an image and link to it, since loading it would contact another host."""
        label = text(f"[image: {tokens[idx].content}]" if tokens[idx].content else "[image]")
        return str(label if env.get("in_link") else _LINK.format(tokens[idx].attrs["src"]) + label + _END)

    def heading_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return '<p class="title">'

    def heading_close(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return "</p>"

    def th_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return (
            f"<{tokens[idx].tag}>"  # without the inline style for alignment, which the page's policy forbids
        )

    td_open = th_open


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("https://", "http://", "mailto:"))


@cache
def _markdown() -> MarkdownIt:
    # A pseudonym would read as an autolink, and an unused link definition would vanish.
    parser = _Markdown("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
    return parser.disable(["autolink", "reference"])


def _spelt_out(value: Any, marks: Marks, path: str = "", label: Markup = _NOTHING, depth: int = 0) -> Markup:
    """Format a value as in `order=7 items=[{name=tea count=2}]`, with marks by path."""
    if not (value and type(value) in (dict, list) and depth < _DEEPEST):
        mark = marks.get(path)
        field = Markup('<span class="field">{}{}</span>').format(label, linked(text(quoted(value)), mark))
        return _flagged(field, mark)
    if type(value) is list:
        items = (_spelt_out(item, marks, f"{path}[{at}]", depth=depth + 1) for at, item in enumerate(value))
        return label + _faint("[") + _faint(", ").join(items) + _faint("]")
    pairs = Markup(" ").join(
        _spelt_out(part, marks, f"{path}.{name}" if path else name, _faint(f"{name}="), depth + 1)
        for name, part in value.items()
    )
    return label + _faint("{") + pairs + _faint("}") if depth else pairs


def _faint(syntax: str) -> Markup:
    return Markup('<span class="key">{}</span>').format(text(syntax))


def figures(said: str, marks: Marks) -> Markup:
    """Format an answer, with each figure linked to its source."""
    if not (known := sorted(filter(None, marks), key=len, reverse=True)):
        return text(said)
    # A pseudonym comes first, so that no figure is found among its digits.
    figure = "|".join(map(re.escape, known))
    pattern = rf"{PSEUDONYM.pattern}|(?<![{ID_CHARS}])(?<!\d[.,:])(?:{figure})(?![{ID_CHARS}]|[.,:]\d)"

    def marked(match: re.Match[str]) -> Markup:
        mark = marks.get(match[0])
        return _flagged(linked(text(match[0]), mark), mark)

    return _replaced(re.compile(pattern), said, marked, escape)


def linked(shown: Markup, mark: Highlight | None) -> Markup:
    if mark and mark.href:
        return Markup('<a class="source" href="{}" title="{}">{}</a>').format(mark.href, mark.about, shown)
    return Markup('<span title="{}">{}</span>').format(mark.about, shown) if mark and mark.about else shown


def _flagged(shown: Markup, mark: Highlight | None) -> Markup:
    return Markup("<mark>{}</mark>").format(shown) if mark and mark.wrong else shown


def _pseudonym(match: re.Match[str]) -> Markup:
    return Markup('<span class="pseudonym">{}</span>').format(match[0])


def _replaced(
    pattern: re.Pattern[str],
    whole: str,
    found: Callable[[re.Match[str]], Markup],
    between: Callable[[str], Markup],
) -> Markup:
    parts, end = [], 0
    for match in pattern.finditer(whole):
        parts += [between(whole[end : match.start()]), found(match)]
        end = match.end()
    return _NOTHING.join([*parts, between(whole[end:])])
