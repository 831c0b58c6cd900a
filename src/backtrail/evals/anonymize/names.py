"""Makes stand-ins for the words of names. An inflected word's stand-in is inflected the same way."""

from collections.abc import Iterable
from itertools import count

from backtrail.evals.anonymize.shapes import Chance, cased_like
from backtrail.privacy.canonical import words_of
from backtrail.privacy.detect.inflection import SUFFIX, declensions
from backtrail.privacy.detect.lexicon import WordClass, look_up
from backtrail.privacy.detect.weights import SURELY_GIVEN, weigh

_WOMEN = "alina berta celina delfina edyta felina greta halina karina lidia malvina nadia odeta renata"
_OTHERS = "adrian albin bastian conrad damian dorian fabian florian gustav kilian lucian marlon robin"
_STEMS = "ash bram cald dun els farn gold har kest lind mar nor pem red stan thorn wen whit"
_ENDINGS = "brook combe dale field ford holt leigh mont stead wick wood worth"
_POLISH_STEMS = "borow brzezin debow grabow jasin klonow lesniew lipin olszan sosnow topol wrzesin zalew"
_PICKS = 30  # before a list counts as used up
_SHORTEST_STEM = 3


def folded(word: str) -> str:
    return "".join(words_of(word)) or word


class Names:
    def __init__(self, words: Iterable[str], chance: Chance) -> None:
        """`words` are those of all the real names, folded. No stand-in is one of them, or holds one."""
        self._real = set(words)
        self._chance = chance
        self._made: dict[str, str] = {}
        self._taken: set[str] = set()
        self._inflected: dict[str, tuple[str, int]] = {}
        for base in sorted(
            self._real, key=lambda word: (WordClass.DECLINED in look_up(word), len(word), word)
        ):
            if base not in self._inflected and base not in self._made:
                self._add(base)

    def __bool__(self) -> bool:
        return bool(self._real)

    def __contains__(self, word: str) -> bool:
        return folded(word) in self._real

    def of(self, word: str) -> str:
        plain = folded(word)
        if len(plain) == 1 and plain.isascii():
            return cased_like(word, self._initial(plain))
        return cased_like(word, self._form(plain))

    def _form(self, word: str) -> str:
        if word in self._inflected:
            base, case = self._inflected[word]
            return declensions(self._made[base])[case]
        if word not in self._made:
            self._add(word)
        return self._made[word]

    def _initial(self, letter: str) -> str:
        word = next((word for word in self._made if len(word) > 1 and word[0] == letter), None)
        return self._made[word][0] if word else self._chance(letter).choice("bcdfghklmnprst")

    def _add(self, word: str) -> None:
        stems = (word[:end] for end in range(_SHORTEST_STEM, min(len(word), 30)))
        stem = next(
            (each for each in stems if each in self._made and SUFFIX.fullmatch(word[len(each) :])), None
        )
        made = self._made[word] = (
            self._made[stem] + word[len(stem) :] if stem and not _is_common(word) else self._new(word)
        )
        self._taken.add(made)
        for case, form in enumerate(declensions(word)):
            if form not in self._made and not _is_common(form):
                self._inflected.setdefault(form, (word, case))

    def _new(self, word: str) -> str:
        draw = self._chance(f"name {word}")
        for picks in count():
            longer = "".join(draw.choice("bdklmnrtv") + draw.choice("aeio") for _ in range(picks // _PICKS))
            made = longer + "".join(draw.choice(part.split()) for part in _parts(word))
            if made not in self._taken and not self._holds_a_name(made):
                break
        return made

    def _holds_a_name(self, made: str) -> bool:
        pieces = (made[start:end] for start in range(len(made)) for end in range(start + 4, len(made) + 1))
        return made[:2] in self._real or made[:3] in self._real or not self._real.isdisjoint(pieces)


def _is_common(word: str) -> bool:
    """Return whether this is a name of its own that looks like an inflection: Anne is not Anna."""
    flags = look_up(word)
    return WordClass.DECLINED not in flags and bool(
        flags & (WordClass.COMMON_GIVEN | WordClass.COMMON_SURNAME)
    )


def _parts(word: str) -> tuple[str, ...]:
    if word.endswith(("ski", "cki", "ska", "cka")):
        return _POLISH_STEMS, f"sk{word[-1]}"
    flags = look_up(word)
    if weigh(word.capitalize()).first >= SURELY_GIVEN or (
        WordClass.GIVEN in flags and WordClass.SURNAME not in flags
    ):
        return (_WOMEN if word.endswith("a") else _OTHERS,)
    return _STEMS, _ENDINGS
