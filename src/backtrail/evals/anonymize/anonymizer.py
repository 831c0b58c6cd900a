"""Replaces the personal values of one run with consistent stand-ins. The key that picks them stays here."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import msgspec

from backtrail.evals.anonymize.generators import NO_SHAPE, Generators
from backtrail.evals.anonymize.names import folded
from backtrail.evals.anonymize.shapes import LAST, WORD, Edit, scrambled
from backtrail.evals.case import BLANK, DIGEST_KEY, blank
from backtrail.privacy.canonical import spelling
from backtrail.privacy.detect.names import name_like
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker
from backtrail.privacy.normalized_text import JSON_ESCAPE, NormalizedText, quoted
from backtrail.privacy.pseudonyms import PSEUDONYM, keyed_hash
from backtrail.privacy.scan import DetectedValue, Scan
from backtrail.privacy.splice import splice
from backtrail.replay.histories import HistoryHasher
from backtrail.replay.recording import RecordedCall
from backtrail.trace.values import decode, encode

_JOINED_WORDS = re.compile(r"(?<![^\W\d_])[^\W\d_]{2,}(?:[._-][^\W\d_]{2,})+")
_LAST_DIGITS = re.compile(r"(?i)(?:[*•]|xx|\.\.\.|…|\bend|last|końc|konc|sonu)\D{0,20}(\d{4})(?![\w-]|\.\d)")
_BARE = re.compile(r"-?[1-9]\d*(?:\.\d+)?|\d\.\d+|(?:null|None) ?")
_FLAGS = {"true": "null", "false": "null ", "True": "None", "False": "None "}  # each keeps its length
_ENCODED_OR_WORD = re.compile(rf"([A-Za-z0-9+/]{{400,}})|{WORD.pattern}")
# Masking leaves a confidential text's outer punctuation, which the blank that replaces its reply lacks.
_PUNCTUATED = re.compile(r"[$€£(]?(<confidential:any>)[.!?)%]*")
_HISTORY = (b'[{"role"', b'[{"content"')
_ENDED_IN_DIGITS = ("card", "iban")


class Anonymizer:
    """Takes values in the order of the run: a value that the agent was not given comes from its own code."""

    def __init__(
        self,
        masker: Masker,
        secret: bytes,
        run: str,
        keys: tuple[str, ...] = (),
        known: KnownValues | None = None,
        public: str = "",
    ) -> None:
        """`keys` are further fields whose values are private, and `known` is what the session has learnt."""
        self._keys = keys
        self._public = public  # values in this text are left as they are
        self._hasher = HistoryHasher(DIGEST_KEY)
        self._has_blank = cache(lambda part: bool(BLANK.search(part)))
        self._masker = masker
        self._known = known or KnownValues()
        self._scans: dict[bytes, Scan] = {}
        handle = keyed_hash(secret)
        self._seed = lambda text: handle(f"stand-in {run} {text}")  # no two cases can be linked
        self._given: set[str] = set()  # pseudonyms, and the words of names
        self._constants: set[str] = set()  # the same, of what the code had first
        self._given_words: set[str] = set()
        self._replaced_words: set[str] = set()
        self._invented: set[str] = set()
        self._made: dict[bytes, bytes] = {}
        self._by_pseudonym: dict[str, DetectedValue] = {}

    def learn(self, value: bytes | None) -> None:
        for part in _parts(value) if value else ():
            if part not in self._scans:
                self._scans[part] = self._masker.scan(part, self._keys)
                self._known.learn(self._scans[part])

    def learn_confidential(self, arguments: bytes | None, reply: bytes | None) -> None:
        """Blank a confidential call's text wherever it recurs. A stored run has lost that text already."""
        if arguments:
            self._known.withhold(arguments, arguments=True)
        if reply:
            self._known.withhold(reply)

    def learn_error(self, text: str) -> None:
        self._scans[quoted(text)] = scan = self._masker.scan_error(text)
        self._known.learn(scan)

    def finish_learning(self, sensitive: Iterable[str], hidden: Iterable[str], names: Sequence[str]) -> None:
        """Choose the stand-ins. `hidden` were masked in the trace, and `names` are to be replaced too."""
        self._known.add_sensitive(sensitive)
        for name in names:
            self.learn(encode({"full_name": name}))
        known = {each.text for each in self._all_found()}
        self._known.add_sensitive(
            text for text in (*hidden, *names) if text not in known and not PSEUDONYM.search(text)
        )
        found = [each for each in self._all_found() if each.text not in self._public]
        self._generators = Generators(found, self._seed)
        self._by_pseudonym = {each.pseudonym: each for each in reversed(found)}
        self._last_digits = {spelling(f.kind, f.text)[-LAST:] for f in found if f.kind in _ENDED_IN_DIGITS}
        self._replaced_words |= self._last_digits

    def given(self, value: bytes) -> Any:
        """Anonymize a value that the agent receives: its input, or a reply."""
        parts = [self._anonymized(part, given=True) for part in _parts(value)]
        for part in parts:
            self._given_words.update(word[0] for word in _words(NormalizedText(part).text))
        return _joined(value, parts)

    def made(self, value: bytes) -> Any:
        """Anonymize a value that the agent's code makes. The code's own constants become blanks."""
        return _joined(value, list(map(self._made_part, _parts(value))))

    def digest(self, call: RecordedCall) -> str | None:
        """Hash a model's request as the case's code will send it, or return None if a part is blank."""
        messages = list(map(self._made_part, call.messages or ()))
        rest = call.envelope[0] if call.envelope else call.input
        made = self._made_part(rest) if rest else b""
        if not (made or messages) or any(map(self._has_blank, (made, *messages))):
            return None
        if call.envelope:
            return self._hasher.hash_in_envelope(made, call.envelope[1], messages)
        return self._hasher.hash(made or messages)

    def _made_part(self, part: bytes) -> bytes:
        if part not in self._made:
            self._made[part] = self._without_remnants(self._anonymized(part, given=False))
        return self._made[part]

    def typed(self, text: str) -> str:
        """Anonymize text that the user expects, which may hold raw values or pseudonyms from a trace."""

        def raw(shown: re.Match[str]) -> str:
            return self._by_pseudonym[shown[0]].text if shown[0] in self._by_pseudonym else shown[0]

        return self.text(PSEUDONYM.sub(raw, text))

    def text(self, text: str) -> str:
        return str(self.given(quoted(text)))

    def remaining_names(self, texts: Iterable[str]) -> list[str]:
        runs = {run for text in texts for run in name_like(text)}
        real = (
            WORD.sub(lambda word: "" if folded(word[0]) in self._invented else word[0], run) for run in runs
        )
        return sorted({name for run in real for name in name_like(run)})

    def _all_found(self) -> list[DetectedValue]:
        scans = (self._masker.joined(scan, self._known) for scan in self._scans.values())
        return [each for scan in scans for each in self._masker.found(scan, self._known)]

    def _anonymized(self, value: bytes, *, given: bool) -> bytes:
        scan = self._masker.joined(
            self._scans.get(value) or self._masker.scan(value, self._keys), self._known
        )
        raw = scan.view.raw
        numbers: list[Edit] = []
        texts: list[Edit] = []
        for each in self._masker.found(scan, self._known):
            new = self._stand_in(each, raw[each.start : each.end], given)
            is_number = len(new) == each.end - each.start and _BARE.fullmatch(new)
            (numbers if is_number else texts).append((each.start, each.end, new))
        # `splice` would put quotes around a number, and the agent would get it as text.
        made = self._with_partial_values_replaced(splice(_replaced(raw, numbers), texts))
        return _PUNCTUATED.sub(r"\1", PSEUDONYM.sub(lambda shown: blank(shown[1]), made)).encode()

    def _stand_in(self, found: DetectedValue, raw: str, given: bool) -> str:
        if found.text in self._public:
            return raw
        if raw in _FLAGS:
            return _FLAGS[raw]
        words = WORD.findall(found.text)
        marks = set(map(folded, words)) if found.kind in ("name", "address") else {found.pseudonym}
        if given:
            self._given |= marks
        else:
            self._constants |= marks - self._given
        is_constant = not (given or marks.isdisjoint(self._constants))
        view = NormalizedText(raw.encode())
        spans_strings = '"' in JSON_ESCAPE.sub("", raw)
        if found.kind in NO_SHAPE or is_constant or spans_strings or len(view.text) != len(found.text):
            return blank(found.kind)
        edits = self._generators.edits(found)
        self._invented.update(folded(new) for _, _, new in edits)
        if found.kind != "email":
            self._replaced_words.update(
                found.text[start:end] for start, end, _ in edits if end - start >= LAST
            )
        return _edited(view, edits)

    def _with_partial_values_replaced(self, raw: str) -> str:
        """Replace what a trace leaves readable but git must not hold: mia_li_3668, "ending 4242"."""
        view = NormalizedText(raw.encode())
        return _edited(view, sorted([*self._names_in_ids(view.text), *self._card_endings(view.text)]))

    def _names_in_ids(self, text: str) -> Iterator[Edit]:
        names = self._generators.names
        for joined in _JOINED_WORDS.finditer(text) if names else ():
            words = [word for word in WORD.finditer(text, *joined.span()) if word[0] in names]
            if len(words) > 1:
                yield from ((*word.span(), names.of(word[0])) for word in words)

    def _card_endings(self, text: str) -> Iterator[Edit]:
        for ending in _LAST_DIGITS.finditer(text) if self._last_digits else ():
            if ending[1] in self._last_digits:
                yield *ending.span(1), scrambled(ending[1], self._generators.chance)

    def _without_remnants(self, value: bytes) -> bytes:
        """Blank the words that the code cut out of a replaced value, such as the town of an address."""
        view = NormalizedText(value)
        words = (word for word in _words(view.text) if self._is_remnant(word[0]))
        edits = [(view.in_raw(word.start()), view.in_raw(word.end()), blank("private")) for word in words]
        return splice(view.raw, edits).encode() if edits else value

    def _is_remnant(self, word: str) -> bool:
        if word.islower() or len(word) < 2 or word in self._given_words:
            return False
        return word in self._replaced_words or word in self._generators.names


def _words(text: str) -> Iterator[re.Match[str]]:
    """Yield the words outside encoded data, such as a picture, which would add millions of them."""
    return (word for word in _ENCODED_OR_WORD.finditer(text) if word.lastindex is None)


def _edited(view: NormalizedText, edits: Iterable[Edit]) -> str:
    return _replaced(view.raw, ((view.in_raw(start), view.in_raw(end), new) for start, end, new in edits))


def _replaced(text: str, edits: Iterable[Edit]) -> str:
    pieces: list[str] = []
    done = 0
    for start, end, new in edits:
        pieces += text[done:start], new
        done = end
    return "".join([*pieces, text[done:]])


def _parts(value: bytes) -> list[bytes]:
    """Split a history into messages, since each turn sends most of it again."""
    if value.startswith(_HISTORY):
        return list(map(bytes, msgspec.json.decode(value, type=list[msgspec.Raw])))
    return [value]


def _joined(value: bytes, parts: list[bytes]) -> Any:
    return list(map(decode, parts)) if value.startswith(_HISTORY) else decode(parts[0])
