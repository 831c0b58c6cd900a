"""Limits that an agent's author sets, and the meter that holds a run to them."""

import time
from collections.abc import Callable

from msgspec import Struct

from backtrail.sdk.exceptions import Braked
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Brake


class Limits(Struct, frozen=True):
    """No limit holds unless set. `repeats` is how often one tool may be called with the same arguments."""

    turns: int | None = None
    tokens: int | None = None
    cost: float | None = None
    seconds: float | None = None
    repeats: int | None = None


class Meter:
    def __init__(self, limits: Limits, run: RawSpan) -> None:
        self._limits = limits
        self._run = run
        self._started = time.monotonic()
        self._turns = 0
        self._tokens = 0
        self._cost = 0.0
        self._calls: dict[int, int] = {}
        self._hit: tuple[Brake, str] | None = None

    def admit(self, call: RawSpan) -> None:
        """Counts a call that is about to start, or raises `Braked`."""
        self._hit = self._hit or self._spent() or self._count(call)
        if self._hit:
            self._run.brake = self._hit[0]
            raise Braked(*self._hit)

    def charge(self, call: RawSpan, price: Callable[[RawSpan], None]) -> None:
        self._tokens += (call.tokens_in or 0) + (call.tokens_out or 0)
        if self._limits.cost is not None:
            price(call)
            self._cost += call.cost or 0

    def _spent(self) -> tuple[Brake, str] | None:
        limits = self._limits
        if limits.seconds is not None and time.monotonic() - self._started >= limits.seconds:
            return "timeout", f"the limit is {limits.seconds} s"
        if limits.tokens is not None and self._tokens >= limits.tokens:
            return "budget", f"{self._tokens} tokens used, and the limit is {limits.tokens}"
        if limits.cost is not None and self._cost >= limits.cost:
            return "budget", f"${self._cost:.4f} spent, and the limit is ${limits.cost}"
        return None

    def _count(self, call: RawSpan) -> tuple[Brake, str] | None:
        limits = self._limits
        if call.kind == "model":
            self._turns += 1
            if limits.turns is not None and self._turns > limits.turns:
                return "turns", f"the limit is {limits.turns} turns"
        elif limits.repeats is not None:
            key = hash((call.name, call.input))
            self._calls[key] = count = self._calls.get(key, 0) + 1
            if count > limits.repeats:
                return "loop", f"{call.name} was already called {limits.repeats} times with these arguments"
        return None
