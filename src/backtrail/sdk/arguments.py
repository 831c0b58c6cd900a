"""Maps a call's arguments to their names, at a fraction of the cost of `Signature.bind`."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from backtrail.trace.values import readable_bytes

# Arguments that a framework injects hold clients and whole histories, and no model chose them.
_INJECTED = re.compile(r"RunContext|ToolContext|ToolRuntime|RunnableConfig|Injected[A-Z]")
_Parameter = inspect.Parameter


class Arguments:
    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self._signature: inspect.Signature | None = inspect.signature(function)
        except (TypeError, ValueError):
            self._signature = None
        parameters = list(self._signature.parameters.values()) if self._signature else []
        self._positional = [each.name for each in parameters if each.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self._rest = next(
            (each.name for each in parameters if each.kind == _Parameter.VAR_POSITIONAL), "args"
        )
        self._left_out = [name for name in self._positional[:1] if name in ("self", "cls")]
        self._left_out += [each.name for each in parameters if _INJECTED.search(str(each.annotation))]
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments by name. Defaults are left out, so they equal what a model asked for."""
        named = dict(zip(self._positional, args)) if args else {}  # noqa: B905
        if len(args) > len(named):
            named[self._rest] = args[len(named) :]
        if kwargs:
            named.update(kwargs)
        for name in self._left_out:
            named.pop(name, None)
        for name, value in named.items():
            if type(value) is bytes:
                named[name] = readable_bytes(value)
        return named

    def binding_error(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Return why the function cannot be called with these arguments, or None if it can."""
        try:
            if self._signature:
                self._signature.bind(*args, **kwargs)
        except TypeError as error:
            return str(error)
        return None
