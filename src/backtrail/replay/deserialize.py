"""Turns recorded JSON into the types that the code's annotations name, and failures into exceptions.

Stored data never decides what is imported or constructed: only classes that the agent has loaded are used.
"""

import ast
import builtins
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from importlib.util import find_spec
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec

from backtrail.replay.validation_errors import TITLE, is_validation_error, rebuild_validation_error
from backtrail.trace.records import Failure
from backtrail.trace.values import TEXT_BYTES, decode, encode, snapshot


def innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function inside any decorators, partials and callable objects."""
    function = inspect.unwrap(getattr(function, "func", function))
    return function if inspect.isroutine(function) else type(function).__call__


def annotation(function: Callable[..., Any], name: str) -> Any:
    """Return one resolved annotation, or `Any`.

    They are resolved one at a time, because another may use a name that only type checkers import.
    """
    function = innermost(function)
    try:
        holder = SimpleNamespace(__annotations__={name: function.__annotations__[name]})
        return get_type_hints(holder, function.__globals__)[name]
    except Exception:
        return Any


def deserialize(value: Any, kind: Any) -> Any:
    """Convert a JSON value to `kind`. Raises `ValueError` if it does not fit."""
    if type(value) is dict and value.keys() == {TEXT_BYTES}:
        return value[TEXT_BYTES].encode()
    if kind is Any or value is None:
        return value
    try:
        typed = _converted(encode(value), kind)
    except Exception as error:
        raise ValueError(getattr(kind, "__name__", None) or str(kind)) from error
    # Plain data stays as recorded: converting drops a TypedDict's extra keys, and makes 5 into 5.0.
    return value if repr(decode(snapshot(typed)[0])) == repr(typed) else typed


def deserialize_masked(value: Any, kind: Any) -> Any:
    """Do as `deserialize`, but keep a pseudonym or a null where masking has replaced another type."""
    try:
        return deserialize(value, kind)
    except ValueError:
        if type(value) is str and value.startswith(("<secret:", "<confidential:")):
            return value
        with suppress(Exception):
            return _by_parts(value, kind)
        raise


def _by_parts(value: Any, kind: Any) -> Any:
    origin, members = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        (only,) = set(members) - {NoneType}
        return deserialize_masked(value, only)
    if origin is list and type(value) is list:
        return [deserialize_masked(item, members[0]) for item in value]
    if is_dataclass(kind) and isinstance(kind, type):
        hints = get_type_hints(kind)
        return kind(**{name: deserialize_masked(part, hints[name]) for name, part in value.items()})
    hints = {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    parts = {name: deserialize_masked(part, hints.get(name, Any)) for name, part in value.items()}
    return kind.model_construct(**parts)


def _converted(data: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kind, dec_hook=_custom)
    except TypeError:  # such as a union of several models or dataclasses
        if not find_spec("pydantic"):
            raise
        from pydantic import TypeAdapter

        return TypeAdapter(kind).validate_json(data)


def _custom(kind: Any, value: Any) -> Any:
    if hasattr(kind, "model_validate_json"):
        try:
            return kind.model_validate_json(encode(value))
        except ValueError:
            with suppress(Exception):
                return _by_parts(value, kind)
            return kind.model_construct(**value)  # as a provider's client builds its own, unchecked
    return value if isinstance(value, kind) else kind(value)


def rebuild_exception(failure: Failure, function: Callable[..., Any]) -> Exception:
    """Build an exception with the recorded class and message, so that the agent's `except` catches it."""
    kind, message = _class_of(failure, function), failure.message
    with suppress(Exception):
        error = kind(ast.literal_eval(message) if issubclass(kind, KeyError) else message)
        if str(error) == message:
            return error
    try:
        like: type[Exception] = type(kind.__name__, (kind,), {"__str__": lambda _: message})
        if is_validation_error(kind):
            return rebuild_validation_error(like, message)
        return like.__new__(like, message)
    except TypeError:  # a class written in C or Rust that takes no subclass
        base = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        return type(kind.__name__, (base,), {})(message)  # type: ignore[no-any-return]


def _class_of(failure: Failure, function: Callable[..., Any]) -> type[Exception]:
    raised_in = failure.frames[-1].partition(":")[0].partition(".")[0] if failure.frames else ""
    known = getattr(innermost(function), "__globals__", {}).get(failure.type)

    def likelihood(kind: type[Exception]) -> tuple[bool, ...]:
        is_from_there = kind.__module__.partition(".")[0] == raised_in
        is_pydantics = bool(TITLE(failure.message)) and is_validation_error(kind)
        return is_pydantics, is_from_there, kind is known, kind in vars(builtins).values()

    named = [kind for kind in _subclasses(Exception) if kind.__name__ == failure.type]
    return max(named, key=likelihood) if named else type(failure.type, (Exception,), {})


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _subclasses(child)
