"""Defines the limits that an agent's author can set on a run, and enforces them."""

import math
import time

from msgspec import Struct
from msgspec.structs import replace

from backtrail.sdk import interceptor, runtime
from backtrail.sdk.exceptions import Braked
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Brake

# In USD, above any listed price: for a million tokens, and for a request.
_HIGHEST_RATE = 1000
_HIGHEST_FEE = 0.05


class Limits(Struct, frozen=True):
    """No limit applies unless set. `repeats` is how often one tool may be called with the same arguments."""

    turns: int | None = None
    tokens: int | None = None
    cost: float | None = None
    seconds: float | None = None
    repeats: int | None = None


class Meter:
    """Holds one run to its limits."""

    def __init__(self, limits: Limits, run: RawSpan) -> None:
        self._limits = limits
        self._run = run
        self._started = time.monotonic()
        self._turns = 0
        self._tokens = 0
        self._cost = 0.0
        self._unpriced: list[RawSpan] = []
        self._unpriced_at_most = 0.0
        self._calls: dict[int, int] = {}
        self._hit: tuple[Brake, str] | None = None
        if limits.cost is not None and _has_worker():
            runtime.get().preload_prices()

    def admit(self, call: RawSpan) -> None:
        """Count a call that is about to start, or raise `Braked`."""
        self._hit = self._hit or self._spent() or self._count(call)
        if self._hit:
            self._run.brake = self._hit[0]
            raise Braked(*self._hit)

    def charge(self, call: RawSpan) -> None:
        """Count a model call that has ended."""
        tokens = (call.tokens_in or 0) + (call.tokens_out or 0)
        self._tokens += tokens
        if call.cost is not None:
            self._cost += call.cost
        elif self._limits.cost is not None and call.tokens_in is not None:
            bare = replace(call, input=None, output=None, request=None, notes=None, sensitive=None)
            self._unpriced.append(bare)
            self._unpriced_at_most += math.inf if call.billing else _HIGHEST_FEE + tokens * _highest_rate()

    def _cost_reaches(self, limit: float) -> bool:
        """Price calls only once they could reach the limit, since that means a request to the worker."""
        if self._unpriced and self._cost + self._unpriced_at_most >= limit:
            calls, self._unpriced, self._unpriced_at_most = self._unpriced, [], 0.0
            cost = runtime.get().cost_of(calls, locally=not _has_worker())
            self._cost += cost
        return self._cost >= limit

    def _spent(self) -> tuple[Brake, str] | None:
        limits = self._limits
        if limits.seconds is not None and time.monotonic() - self._started >= limits.seconds:
            return "timeout", f"the limit is {limits.seconds} s"
        if limits.tokens is not None and self._tokens >= limits.tokens:
            return "budget", f"{self._tokens} tokens used, and the limit is {limits.tokens}"
        if limits.cost is not None and self._cost_reaches(limits.cost):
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


def _has_worker() -> bool:
    return runtime.get().recording and not interceptor.active


def _highest_rate() -> float:
    """Return the most that one token can cost."""
    prices = runtime.get().settings.prices.values()
    own = (max(price.input, price.output, price.cached or 0, price.cache_write or 0) for price in prices)
    return max([_HIGHEST_RATE, *own]) / 1e6
