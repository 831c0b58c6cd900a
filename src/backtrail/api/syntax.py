"""Parses and writes the query syntax: `refund tool:refund_order cost>0.05 tag.plan:gold -stop:answered`."""

import re
from difflib import get_close_matches
from itertools import pairwise
from typing import NamedTuple

from backtrail.errors import BacktrailError
from backtrail.store.fields import FIELDS, Field, field_list, field_of
from backtrail.trace.values import printable

MAX_QUERY_CHARS = 1000

_QUOTED = r"""(?:"(?:\\.|[^"\\])*"|“[^”]*”|'[^']*'(?!\w))"""
_NAME = rf"""[A-Za-z_]\w*(?:\.(?:{_QUOTED}|[^\s:<>=!"]+))?"""
# `cost:>5` is `cost>5`, but `user:<user:7c02a91f3b>` holds a pseudonym.
_OPERATOR = r":[<>]=?(?=[-\d$.])|[<>!]=|[:<>=]"
_TERM = re.compile(
    rf"(?P<minus>-?)(?P<name>{_NAME})(?P<spaced>\s*(?P<operator>{_OPERATOR})\s*)(?P<value>{_QUOTED}|\S*)"
)
_WORD = re.compile(rf"(?P<minus>-(?=[^\s-]))?(?P<value>{_QUOTED}|\S+)")
_SPACE = re.compile(r"\s*")
# Text that has the shape of a term: a URL, an address with its label or name, or a pseudonym.
_NOT_A_TERM = re.compile(
    r"-?(?:\w+://|(?:mailto|tel):|(?:from|to|cc|email):.*@|[\w.]+<.*@|\w+:[0-9a-f]{10}\b)", re.IGNORECASE
)
_NEEDS_NO_QUOTES = re.compile(r"""[^\s"'“*\\<>=!:]+|<\w+:[0-9a-f]+>""").fullmatch
_CONNECTIVES = {
    "AND": "Leave it out: a run must fit every term.",
    "OR": "A run must fit every term, so ask for each in turn, or use a wildcard as in model:gpt-4*.",
    "NOT": "Put a minus before the term, as in -stop:answered.",
}


class Term(NamedTuple):
    field: str | None  # None for a word to search for
    operator: str  # one of : < <= > >=
    value: str
    negated: bool = False
    quoted: bool = False  # so a final * is part of the value

    def __str__(self) -> str:
        family, dot, member = (self.field or "").partition(".")
        name = family + dot + (member if not member or _NEEDS_NO_QUOTES(member) else _quoted(member))
        value = _quoted(self.value) if self.quoted else self.value
        return "-" * self.negated + (name + self.operator if self.field else "") + value


def term(field: str, value: object, *, negated: bool = False) -> str:
    """Write the term that finds the runs with exactly this value. None finds those that have no value."""
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return str(Term(field, ":", text, negated, quoted=not _NEEDS_NO_QUOTES(text)))


def parse_query(query: str) -> list[Term]:
    check_length(query)
    terms, place = [], 0
    while word := _WORD.match(query, space.end() if (space := _SPACE.match(query, place)) else place):
        if (match := _TERM.match(query, word.start())) and _is_term(match):
            terms.append(_term(match))
        else:
            match, value = word, _unquoted(word["value"])
            terms.append(Term(None, ":", value, bool(word["minus"]), quoted=value != word["value"]))
        place = match.end()
    _refuse_connectives(terms)
    return terms


def _refuse_connectives(terms: list[Term]) -> None:
    """Refuse `tool:a OR tool:b`, which would find the runs that have both tools and the word "or"."""
    for word, following in pairwise(terms):
        if following.field and (advice := _CONNECTIVES.get(str(word).upper())):
            raise BacktrailError(f'A query has no {word}. {advice} To search for the word, write "{word}".')


def may_be_personal(query: str) -> bool:
    """Return whether a query has words, or a field such as `user`, and so does not belong in a URL."""
    return any(not each.field or known_field(each.field)[1].personal for each in parse_query(query))


def check_length(query: str) -> None:
    if len(query) > MAX_QUERY_CHARS:
        raise BacktrailError(f"A query can have at most {MAX_QUERY_CHARS} characters. Use a part of it.")


def known_field(name: str, hint: str = "") -> tuple[str, Field]:
    """Return a field's proper name and its row, or raise an error that lists the fields."""
    family, dot, member = printable(name).strip().partition(".")
    proper = family.lower() + dot + _unquoted(member)
    if (field := field_of(proper)) and proper[-1] != ".":
        return proper, field
    close = get_close_matches(family.lower() + dot, FIELDS, 1, 0.7)
    guess = f" Did you mean {close[0]}{(member or 'NAME') * (close[0][-1] == '.')}?" if close else ""
    raise BacktrailError(f"Unknown field {name!r}.{guess} The fields are: {field_list()}.{hint}")


def _is_term(match: re.Match[str]) -> bool:
    """Tell a term, perhaps with a mistyped field, from words such as `Error: timeout` or `limit=1`."""
    family, dot, member = match["name"].partition(".")
    spaced = match["spaced"] != match["operator"]
    if field := field_of(family.lower() + dot + member):
        return not spaced or field.kind in ("number", "any") or match["operator"] == ":"
    return not (spaced or match["operator"] == "=" or not match["value"] or _NOT_A_TERM.match(match[0]))


def _term(match: re.Match[str]) -> Term:
    name, _ = known_field(match["name"], " To search for text that has a colon, put it in quotes.")
    value, operator = _unquoted(match["value"]), match["operator"].lstrip(":")
    if not match["value"]:
        raise BacktrailError(
            f'{name} needs a value. {name}:* finds runs that have one, and {name}:"" the rest.'
        )
    if value == match["value"] and value[0] in '"“':
        raise BacktrailError(f"The value of {name} has no closing quote. Add one.")
    negated = bool(match["minus"]) != (operator == "!=")
    return Term(
        name, ":" if operator in ("", "=", "!=") else operator, value, negated, value != match["value"]
    )


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def _unquoted(text: str) -> str:
    if not re.fullmatch(_QUOTED, text):
        return text
    return re.sub(r'\\(["\\])', r"\1", text[1:-1]) if text[0] == '"' else text[1:-1]
