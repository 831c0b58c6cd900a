"""Turns the filters that a user gave into a store's query."""

import math
import re
import sys
from collections.abc import Iterator, Mapping
from itertools import combinations_with_replacement, islice
from typing import Any, cast

from backtrail.api.filters import FILTERS
from backtrail.api.syntax import Term, check_length, known_field, parse_query
from backtrail.errors import BacktrailError
from backtrail.store.fields import FIELDS, Field
from backtrail.store.groups import ORDERS
from backtrail.store.query import Filter, NumberFilter, RunQuery, Sort, TextFilter
from backtrail.trace.times import parse_time
from backtrail.trace.values import printable
from backtrail.workspace import Workspace

_NUMBER = re.compile(r"\$?([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)([a-z]*)").fullmatch
_PSEUDONYM_DIGITS = re.compile("[0-9a-f]{10}").fullmatch
_MOST_WORDS = 8  # of a session's id, among which its user is looked for
_TIME_FIELDS = ("time", "started", "started_at")
_SUMMARY_NAMES = {"duration_s": "duration", "tool_calls": "calls", "tool_errors": "errors"}


def run_query(workspace: Workspace, filters: Mapping[str, Any]) -> RunQuery:
    """Return the query for some of `FILTERS`. An empty `env` asks for the runs that have none."""
    check_names(filters, FILTERS)
    given = {
        name: printable(value).strip() if isinstance(value, str) else value
        for name, value in filters.items()
        if value is not None and (value != "" or name == "env")
    }
    since, until = (parse_time(given[name]) if name in given else None for name in ("since", "until"))
    if since and until and since > until:
        raise BacktrailError("The time range starts after it ends. Swap the two times.")
    terms = parse_query(given.get("where", ""))
    terms += [Term(name, ":", str(value), quoted=True) for name, value in given.items() if name in FIELDS]
    found = [_field_filter(workspace, term) for term in terms if term.field]
    found += _searches(workspace, [term for term in terms if not term.field], given.get("search", ""))
    return RunQuery(filters=found, since=since, until=until, replay_of=given.get("replay_of"))


def check_names(given: Mapping[str, Any], known: Mapping[str, Any] | tuple[str, ...]) -> None:
    """Refuse a parameter that is not known, since ignoring it would list the wrong runs."""
    for name in given.keys() - known:
        is_field = name.partition(".")[0] + "." * ("." in name) in FIELDS and "where" in known
        choices = f"Use: {', '.join(known)}." if known else "Leave it out, as none is taken here."
        hint = f"Put it in a query: where={name}:VALUE." if is_field else choices
        raise BacktrailError(f"Unknown parameter {name[:60]!r}. {hint}")


def run_sort(text: str) -> Sort | None:
    """Read an order such as `-cost`. Newest first is None, which is the stores' own order."""
    name, descending = _direction(text)
    if name.lower() in _TIME_FIELDS:
        return None if descending else Sort("time")
    name, field = known_field(_SUMMARY_NAMES.get(name, name), " Runs can also be sorted by time.")
    if field.kind == "list":
        raise BacktrailError(
            f"Runs cannot be sorted by {name}, as a run may have several. Group by it instead."
        )
    return Sort(name, descending)


def group_sort(text: str, field: str) -> Sort:
    name, descending = _direction(text)
    name = {field: "key", "duration": "duration_p95"}.get(name, name) if name not in ORDERS else name
    if name not in ORDERS:
        raise BacktrailError(f"Groups cannot be sorted by {name!r}. Use one of: {', '.join(ORDERS)}.")
    return Sort(name, descending)


def _direction(text: str) -> tuple[str, bool]:
    return text.strip().lstrip("+-"), text.strip().startswith("-")


def _searches(workspace: Workspace, words: list[Term], search: str) -> Iterator[Filter]:
    if not (words or search):
        return
    from backtrail.api.search import excluding, search_filters  # loads the detectors, which takes a while

    check_length(search)
    for text in filter(None, (search, " ".join(str(word) for word in words if not word.negated))):
        yield from search_filters(workspace, text)
    yield from (excluding(workspace, word.value) for word in words if word.negated)


def _field_filter(workspace: Workspace, term: Term) -> Filter:
    name, field = known_field(term.field or "")
    wildcard = term.value.endswith("*") and not term.quoted
    if term.operator == ":" and (not term.value or (wildcard and term.value == "*")):
        negated = term.negated != (not term.value)
        if field.kind == "number":
            return NumberFilter(name, ">=", -sys.float_info.max, negated)
        return TextFilter(name, prefixes=("",), negated=negated)
    if field.kind == "number" or (field.kind == "any" and term.operator != ":"):
        operator = cast(Any, term.operator.replace(":", "="))
        return NumberFilter(name, operator, _number(name, field, term.value), term.negated)
    if term.operator != ":":
        raise BacktrailError(
            f"{name} is text, so it cannot be compared with {term.operator}. Use {name}:VALUE."
        )
    fold = str if field.exact else str.lower
    if wildcard:
        return TextFilter(name, prefixes=(fold(term.value[:-1]),), negated=term.negated)
    if field.choices and fold(term.value) not in field.choices:
        raise BacktrailError(f"{term.value!r} is not a valid {name}. Use one of: {', '.join(field.choices)}.")
    values, suffixes = _as_stored(workspace, name, term.value) if field.personal else (term.value, ())
    prefixes = (fold(term.value) + field.versioned,) if field.versioned else ()
    return TextFilter(name, tuple(map(fold, re.split(r"\r?\n", values))), prefixes, suffixes, term.negated)


def _as_stored(workspace: Workspace, name: str, value: str) -> tuple[str, tuple[str, ...]]:
    """Return the value as masking would store it, and the endings of the pseudonyms that it may have."""
    from backtrail.privacy.known_values import KnownValues
    from backtrail.privacy.pseudonyms import SHOWN

    allowed = name.rpartition(".")[2].lower() in map(str.lower, workspace.settings.privacy.allow_keys)
    handles = [*workspace.handles(value), *([value] if _PSEUDONYM_DIGITS(value) else [])]
    stored = value if allowed else workspace.masker.text(value, KnownValues())[0]
    stored = "\n".join([stored, *_with_a_user_masked(workspace, value)]) if name == "session" else stored
    return stored, tuple({f":{handle[:SHOWN]}>" for handle in handles})


def _with_a_user_masked(workspace: Workspace, session: str) -> Iterator[str]:
    """Yield each way that a session's id is stored if a part of it is its user, as in "jdoe-17"."""
    from backtrail.privacy.patterns import is_username
    from backtrail.privacy.pseudonyms import pseudonym

    words = list(islice(re.finditer(r"[^\W_]+", session), _MOST_WORDS))
    for first, last in combinations_with_replacement(words, 2):
        if is_username(user := session[first.start() : last.end()]):
            yield from (session.replace(user, pseudonym("user", each)) for each in workspace.handles(user))


def _number(name: str, field: Field, text: str) -> float:
    units = {"": 1, **field.units}
    found = _NUMBER(text.lower())
    if not (found and found[2] in units and math.isfinite(number := float(found[1]) * units[found[2]])):
        allowed = f" A unit may follow: {', '.join(field.units)}." if field.units else ""
        raise BacktrailError(f"{name} takes a number, as in {name}>0.5, but got {text!r}.{allowed}")
    return round(number, 12) if found[2] else number
