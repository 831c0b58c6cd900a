"""Finds each model's tariff: in `[prices]`, else in the maintained table."""

import os
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from hashlib import blake2s
from importlib.util import find_spec
from pathlib import Path

import msgspec

from backtrail.processing.model_price import ModelPrice, PricePeriod, undated
from backtrail.settings import Settings
from backtrail.trace.records import SpanFields

_LONGEST_NAME = 200
_MOST_NOTED = 1000


class Pricing:
    def __init__(self, settings: Settings) -> None:
        self._own = settings.prices
        self._notes = settings.dir / "prices.json"
        self._tariff = lru_cache(1024)(self._find)

    def price(self, call: SpanFields) -> None:
        """Fills in the cost, unless the source gave one, and the context window."""
        if call.tokens_in is not None and (call.model or call.requested_model):
            tariff = self._tariff(call.model, call.requested_model)
            call.context_window = call.context_window or tariff.context_window
            if call.cost is None:
                call.cost = tariff.cost(call)

    def _find(self, answered: str | None, requested: str | None) -> ModelPrice:
        model = (answered or requested or "")[:_LONGEST_NAME]
        fitting = (pattern for pattern in self._own if fnmatchcase(model, pattern))
        for name in (model, undated(model), *fitting, requested):
            if name and (price := self._own.get(name)):
                return ModelPrice([PricePeriod([(0, price)])], price.context_window)
        return self._from_table(model)

    def _from_table(self, model: str) -> ModelPrice:
        """Answers are noted in the data folder, so that later processes never load the table."""
        key = blake2s(f"{_table_edition()} {model}".encode(errors="replace"), digest_size=12).hexdigest()
        noted: dict[str, ModelPrice] = {}
        with suppress(OSError, msgspec.DecodeError):
            noted = msgspec.json.decode(self._notes.read_bytes(), type=dict[str, ModelPrice])
        if key not in noted:
            from backtrail.processing.price_table import look_up

            noted[key] = look_up(model)
            draft = self._notes.with_suffix(f".{os.getpid()}")
            with suppress(OSError):
                self._notes.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft.write_bytes(msgspec.json.encode(dict(list(noted.items())[-_MOST_NOTED:])))
                draft.replace(self._notes)
        return noted[key]


def _table_edition() -> float:
    spec = find_spec("genai_prices")
    return Path(spec.origin).with_name("data.py").stat().st_mtime if spec and spec.origin else 0
