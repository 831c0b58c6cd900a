"""Bringing background work to rest for a fork, outer layers first."""

import logging  # noqa: F401  Its own hook takes a lock that our threads may need, so ours must come before.
import os
from collections.abc import Callable
from typing import NamedTuple


class _Hooks(NamedTuple):
    before: Callable[[], None]
    in_parent: Callable[[], None]
    in_child: Callable[[], None]


_outer: list[_Hooks] = []
_inner: list[_Hooks] = []


def on_fork(
    before: Callable[[], None],
    in_parent: Callable[[], None],
    in_child: Callable[[], None],
    *,
    outer: bool = False,
) -> None:
    """`outer` hooks wait for work that takes the others' locks, and may even register them meanwhile."""
    (_outer if outer else _inner).append(_Hooks(before, in_parent, in_child))


def _run(stage: str) -> None:
    for layer in (_outer, _inner) if stage == "before" else (_inner, _outer):
        for hooks in layer:
            getattr(hooks, stage)()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _run("before"),
        after_in_parent=lambda: _run("in_parent"),
        after_in_child=lambda: _run("in_child"),
    )
