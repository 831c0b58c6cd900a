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


class Link(NamedTuple):
    """What a child needs to record under a span of its parent."""

    run: str
    span: str
    info: RunInfo
    sensitive: list[str]
    settings: dict[str, Any]  # as given to `configure()`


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


def patch(link: Callable[[], Link | None], enter: Callable[[Link | None], object]) -> None:
    """Wrap each way to start work in another process, unless that has been done."""
    global patched
    if patched:
        return
    patched = True
    if "multiprocessing" in sys.modules:
        _patch_on_import(link, enter)
    else:
        sys.meta_path.insert(0, _ImportWatcher(lambda: _patch_on_import(link, enter)))


def _patch_on_import(link: Callable[[], Link | None], enter: Callable[[Link | None], object]) -> None:
    from wrapt import register_post_import_hook

    def carry(cls: type, name: str, keyword: str | None, threads: type | tuple[()] = ()) -> None:
        submit = getattr(cls, name)

        @wraps(submit)
        def submit_with_link(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A task from outside any run is wrapped too, or it would join the run that started the pool.
            if not isinstance(pool, threads):
                if args:
                    args = (_Task(args[0], link(), enter), *args[1:])
                elif keyword in kwargs:
                    kwargs[keyword] = _Task(kwargs[keyword], link(), enter)
            return submit(pool, *args, **kwargs)

        setattr(cls, name, submit_with_link)

    @suppress_internal_errors
    def patch_pool(module: ModuleType) -> None:
        for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
            carry(module.Pool, name, "func", module.ThreadPool)

    @suppress_internal_errors
    def patch_executor(module: ModuleType) -> None:
        carry(module.ProcessPoolExecutor, "submit", None)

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
