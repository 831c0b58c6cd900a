"""Formats values for a report, which goes to a terminal, a CI log and the store."""

import secrets
from functools import cached_property
from itertools import takewhile
from typing import Any

from backtrail.llm.messages import as_text
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker
from backtrail.privacy.normalized_text import quoted
from backtrail.render.formatting import clipped
from backtrail.settings import Privacy
from backtrail.trace.values import decode, encode

_CHARS, _LEAD_CHARS = 160, 40


class ReportMasker:
    """Masks and shortens values. What the case itself holds is already anonymized, and stays readable."""

    def __init__(self, case: object, privacy: Privacy) -> None:
        self._case = case
        self._privacy = privacy

    def value(self, value: Any) -> str:
        return clipped(self._masked(encode(value)), _CHARS)

    def text(self, text: str) -> str:
        return clipped(decode(self._masked(quoted(text), error=text)), 2 * _CHARS)

    def call(self, name: str, arguments: Any) -> str:
        return f"{self.text(name)}({self.value(arguments)})" if arguments else self.text(name)

    def apart(self, *values: Any) -> list[str]:
        """Format two values from shortly before their first difference."""
        texts = [self._masked(encode(value)) for value in values]
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(*texts, strict=False)))
        start = max(shared - _LEAD_CHARS, 0) if max(map(len, texts)) > _CHARS else 0
        return ["…" * bool(start) + clipped(text[start:], _CHARS) for text in texts]

    def _masked(self, value: bytes, error: str | None = None) -> str:
        scan, memory = self._masker.scan_error(error) if error else self._masker.scan(value), KnownValues()
        memory.learn(scan)
        return self._masker.substitute(
            scan, memory, lambda found: found.text if found.text in self._public else f"<{found.kind}>"
        ).decode()

    @cached_property
    def _masker(self) -> Masker:
        return Masker(secrets.token_bytes(), self._privacy)

    @cached_property
    def _public(self) -> str:
        return as_text(self._case)


class AlreadyMasked(ReportMasker):
    """Only shortens. It is for the text of stored runs, in which `forget` must find the same pseudonyms."""

    def __init__(self) -> None:
        super().__init__(None, Privacy())

    def _masked(self, value: bytes, error: str | None = None) -> str:
        return value.decode()
