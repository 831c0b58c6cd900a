"""Lists every operation and its parameters, for the server to offer them over HTTP."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, get_type_hints

import msgspec

import backtrail.api
from backtrail.api.registry import OPERATIONS, Operation


@cache
def all_operations() -> Mapping[str, Operation]:
    for module in pkgutil.iter_modules(backtrail.api.__path__, "backtrail.api."):
        importlib.import_module(module.name)
    return OPERATIONS


@cache
def parameters_of(function: Callable[..., Any]) -> type[msgspec.Struct]:
    hints = get_type_hints(function, include_extras=True)
    _, *parameters = inspect.signature(function).parameters.values()
    fields = [
        (each.name, hints[each.name], msgspec.NODEFAULT if each.default is each.empty else each.default)
        for each in parameters
    ]
    return msgspec.defstruct(function.__name__, fields, kw_only=True, forbid_unknown_fields=True)
