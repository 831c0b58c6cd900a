"""Keeps locks, sockets and threads usable across a fork."""

import logging  # noqa: F401  Its own hook takes a lock that our threads may need, so ours must come before.
import os
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class _Hooks(NamedTuple):
    before: Callable[[], object]
    in_parent: Callable[[], object]
    in_child: Callable[[], object]


_outer: list[_Hooks] = []
_inner: list[_Hooks] = []
_pid = os.getpid()


def on_fork(
    before: Callable[[], object] = lambda: None,
    in_parent: Callable[[], object] = lambda: None,
    in_child: Callable[[], object] = lambda: None,
    *,
    outer: bool = False,
) -> None:
    """Register hooks for each fork. `outer` ones go first, to wait for work that takes the others' locks."""
    (_outer if outer else _inner).append(_Hooks(before, in_parent, in_child))


def notice_fork() -> None:
    """Run the child's hooks after a fork that Python was not told about, such as uWSGI's."""
    if _pid != os.getpid():
        _run("in_child")


class PerProcess(Generic[T]):
    """Holds a value that a forked child must not share, such as a connection pool or a thread."""

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        self._values: dict[int, T] = {}  # a child keeps its parent's, since collecting one may close it

    def get(self) -> T:
        pid = os.getpid()
        return self._values[pid] if pid in self._values else self._values.setdefault(pid, self._create())

    def peek(self) -> T | None:
        """Return this process's value if it has been created."""
        return self._values.get(os.getpid())


def _run(stage: str) -> None:
    global _pid
    _pid = os.getpid()
    for layer in (_outer, _inner) if stage == "before" else (_inner, _outer):
        for hooks in layer:
            getattr(hooks, stage)()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _run("before"),
        after_in_parent=lambda: _run("in_parent"),
        after_in_child=lambda: _run("in_child"),
    )
