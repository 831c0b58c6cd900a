"""Carries the current run into `multiprocessing` children and process pools, under any start method.

Outside the run, a child's calls would not be masked by what the run knows.
"""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from backtrail.sdk.guard import suppress_internal_errors
from backtrail.trace.records import RunInfo

patched = False
_FIRST_MODULES = ("multiprocessing", "concurrent.futures.process")
_WrapTask = Callable[[Callable[..., Any]], object]


class Link(NamedTuple):
    """What a child needs to record under a span of its parent."""

    run: str
    span: str
    info: RunInfo
    sensitive: list[str]
    settings: dict[str, Any]  # as given to `configure()`
    confidential: bool


class _Task(NamedTuple):
    """A function that can be pickled with the span that it is to run under."""

    function: Callable[..., Any]
    link: Link | None
    enter: Callable[[Link | None], object]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.enter(self.link)
        return self.function(*args, **kwargs)


class _ImportWatcher(NamedTuple):
    """Patches when a program first uses processes, so that all others are spared the import of wrapt."""

    patch_now: Callable[[], None]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _FIRST_MODULES or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        self.patch_now()
        return find_spec(name)


def patch(
    link: Callable[[], Link | None], enter: Callable[[Link | None], object], for_thread: _WrapTask
) -> None:
    """Wrap each way to start work in another process, unless that has been done."""
    global patched
    if patched:
        return
    patched = True
    if "multiprocessing" in sys.modules:
        _patch_on_import(link, enter, for_thread)
    else:
        sys.meta_path.insert(0, _ImportWatcher(lambda: _patch_on_import(link, enter, for_thread)))


def _patch_on_import(
    link: Callable[[], Link | None], enter: Callable[[Link | None], object], for_thread: _WrapTask
) -> None:
    from wrapt import register_post_import_hook

    def for_process(function: Callable[..., Any]) -> _Task:
        return _Task(function, link(), enter)

    @suppress_internal_errors
    def patch_pool(module: ModuleType) -> None:
        for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
            _wrap_tasks(module.ThreadPool, name, for_thread)  # first, as it inherits the method
            _wrap_tasks(module.Pool, name, for_process)

    @suppress_internal_errors
    def patch_executor(module: ModuleType) -> None:
        _wrap_tasks(module.ProcessPoolExecutor, "submit", for_process)

    @suppress_internal_errors
    def patch_process(module: ModuleType) -> None:
        start = module.BaseProcess.start

        @wraps(start)
        def start_with_link(process: Any) -> None:
            if "run" in vars(process) or (linked := link()) is None:
                return start(process)  # type: ignore[no-any-return]
            process.run = _Task(process.run, linked, enter)
            try:
                start(process)
            finally:
                del process.run

        module.BaseProcess.start = start_with_link

    register_post_import_hook(patch_process, "multiprocessing.process")
    register_post_import_hook(patch_pool, "multiprocessing.pool")
    register_post_import_hook(patch_executor, "concurrent.futures.process")


def _wrap_tasks(pool_class: type, method: str, wrap: _WrapTask) -> None:
    """Wrap each task, even one from outside any run, which would else join the run that started the pool."""
    submit = getattr(pool_class, method)

    @wraps(submit)
    def submit_wrapped(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (wrap(args[0]), *args[1:])
        elif "func" in kwargs:
            kwargs["func"] = wrap(kwargs["func"])
        return submit(pool, *args, **kwargs)

    setattr(pool_class, method, submit_wrapped)
