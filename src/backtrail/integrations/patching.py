"""Wraps the functions and methods of other libraries."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import FunctionType
from typing import Any, TypeVar

T = TypeVar("T")
Around = Callable[..., Any]
"""Takes the original function and then its arguments. For an async original, it returns an awaitable."""

_MARK = "_backtrail_wrapped"
_observing: ContextVar[bool] = ContextVar("backtrail.observing", default=False)


def is_wrapped(function: object) -> bool:
    return hasattr(function, _MARK)


def wrap_function(original: Callable[..., Any], around: Around) -> Any:
    """Return a function that calls `around`, with the signature and kind (plain or async) of the original."""
    if is_wrapped(original):
        return original

    def call(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await around(original, *args, **kwargs)

    wrapper = wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)
    setattr(wrapper, _MARK, True)
    return wrapper


def patch(owner: Any, name: str, around: Around) -> None:
    """Wrap a method of a class or a function of a module. Doing it again changes nothing."""
    original = inspect.getattr_static(owner, name)
    if isinstance(original, classmethod):
        setattr(owner, name, classmethod(wrap_function(original.__func__, around)))
    else:
        setattr(owner, name, wrap_function(original, around))


def patch_methods(cls: type, methods: Mapping[str, Around]) -> None:
    """Wrap those of the methods that a class has, including the ones it inherits."""
    for name, around in methods.items():
        if isinstance(inspect.getattr_static(cls, name, None), FunctionType | classmethod):
            patch(cls, name, around)


def patch_subclasses(base: Any, methods: Mapping[str, Around]) -> None:
    """Wrap every override of these methods, in the subclasses that exist and in those defined later.

    The base's own versions are left alone, since libraries compare with them to detect an override.
    """

    def patch_class(cls: Any) -> None:
        inherited = {name for name in methods if getattr(cls, name, None) is getattr(base, name, None)}
        patch_methods(cls, {name: around for name, around in methods.items() if name not in inherited})
        for subclass in cls.__subclasses__():
            patch_class(subclass)

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(**kwargs)
        patch_class(cls)

    own = vars(base).get("__init_subclass__")
    base.__init_subclass__ = classmethod(init_subclass)
    patch_class(base)


def patch_everywhere(module: Any, name: str, around: Around) -> None:
    """Wrap a module's function, also in each module that has already imported it by that name."""
    original = getattr(module, name)
    wrapper = wrap_function(original, around)
    for loaded in sys.modules.copy().values():
        if type(loaded) is type(sys) and vars(loaded).get(name) is original:
            setattr(loaded, name, wrapper)


def as_result_of(original: Callable[..., Any], value: Any) -> Any:
    """Return a value in place of the original's result, as an awaitable if the original is async."""

    async def result() -> Any:
        return value

    return result() if inspect.iscoroutinefunction(original) else value


def then(receive: Callable[[Any], None], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the original, plain or async, and show its result to `receive`."""

    async def call_async() -> Any:
        receive(result := await original(*args, **kwargs))
        return result

    if inspect.iscoroutinefunction(original):
        return call_async()
    receive(result := original(*args, **kwargs))
    return result


def observe(
    receive: Callable[[Any], None], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Do as `then`, but only for the outermost call: a storage class often passes a read on to another."""

    async def call_async() -> Any:
        with setting(_observing, True):
            return await original(*args, **kwargs)

    def call() -> Any:
        with setting(_observing, True):
            return original(*args, **kwargs)

    if _observing.get():
        return original(*args, **kwargs)
    return then(receive, call_async if inspect.iscoroutinefunction(original) else call)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    outer = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(outer)  # not a reset: a coroutine that is collected closes in another context
