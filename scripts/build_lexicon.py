"""Builds the word list that tells names from other capitalised words.

    apt-get install wamerican wamerican-large wpolish && pip install faker mimesis tzdata
    python scripts/build_lexicon.py

The sources and their licences are in src/backtrail/privacy/detect/lexicon.NOTICE.
"""

import gzip
import json
import pkgutil
import re
import zoneinfo
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module, resources
from pathlib import Path

import faker.providers.person
from anyascii import anyascii
from faker.providers.address import en_US, pl_PL

from backtrail.privacy.detect.inflection import declensions
from backtrail.privacy.detect.lexicon import FILE, GIVEN_NAMES_FILE, STEM_LENGTH, WordClass
from backtrail.privacy.normalized_text import fold

DICTIONARIES = Path("/usr/share/dict")
HOME_LOCALES = {"en_US", "en_GB", "pl_PL", "tr_TR", "pl", "tr"}
WIDESPREAD = 5  # lists that a name must be on to count as common without being on a home list
# Words that look like names and, standing alone, more often mean something else.
MOSTLY_NOT_PEOPLE = """
    january february march april may june july august september october november december
    monday tuesday wednesday thursday friday saturday sunday
    alexandria augusta aurora austin boston carolina charlotte dallas florence geneva houston lincoln
    madison milan orlando salvador santiago savannah siena valencia venice verona victoria
    alexa claude cassandra django gemma java jenkins kafka mercedes siri tesla
    africa america asia europe english french german latin polish turkish
    anthropic github gmail kubernetes linkedin mistral nvidia ollama paypal postgres redis whatsapp
"""
# Dictionary words that, with a capital, nearly always mean a person.
MOSTLY_PEOPLE = "john maria peter jack tom harry sally robin carol josh jimmy billy mike ken laura smith"
POLISH_PET_NAMES = """
    ania asia basia gosia kasia krysia magda marysia ola zosia zuzia ula iza ela aga
    bartek darek franek grzesiek janek jarek jurek krzysiek kuba maciek mirek piotrek przemek
    romek sławek staszek tomek wojtek zbyszek
"""


def words(entries: Iterable[str]) -> set[str]:
    """Folded, one by one. Scripts without capitals are left out: no rule could use them."""
    parts = {part for entry in entries for part in re.split(r"[\s'’-]+", entry)}
    spellings = {spelling.lower() for part in parts for spelling in (fold(part), latin(part))}
    return {word for word in spellings if len(word) > 1 and word.isascii() and word.isalpha()}


def latin(word: str) -> str:
    """How a Cyrillic or Greek name is written in an English text."""
    return anyascii(word) if word[:1].isupper() else ""


def name_lists() -> Iterator[tuple[str, set[str], set[str]]]:
    """Each locale of Faker and of Mimesis, with its given names and its surnames."""
    for locale in pkgutil.iter_modules(faker.providers.person.__path__):
        lists = vars(import_module(f"faker.providers.person.{locale.name}").Provider)
        given, family = (
            words(name for key, names in lists.items() if re.search(title, key) for name in strings(names))
            for title in ("first_.*names", "last_.*names")
        )
        yield locale.name, given, family
    for folder in (resources.files("mimesis") / "datasets").iterdir():
        if (file := folder / "person.json").is_file():
            lists = json.loads(file.read_bytes())
            yield folder.name, words(strings(lists.get("names"))), words(strings(lists.get("surnames")))


def strings(names: object) -> Iterator[str]:
    if isinstance(names, str):
        yield names
    elif isinstance(names, dict) and not set(names) <= {"female", "male"}:
        yield from names  # weighted
    elif isinstance(names, dict | list | tuple):
        for part in names.values() if isinstance(names, dict) else names:
            yield from strings(part)


def names() -> Iterator[tuple[WordClass, set[str]]]:
    given_lists: Counter[str] = Counter()
    family_lists: Counter[str] = Counter()
    polish: set[str] = set()
    for locale, given, family in name_lists():
        given_lists.update(given)
        family_lists.update(family)
        if locale.startswith("pl"):
            given |= words(POLISH_PET_NAMES.split())
            yield WordClass.GIVEN | WordClass.COMMON_GIVEN, given | declined(given)
            yield WordClass.SURNAME, declined(family)
            polish |= given | family
        if locale in HOME_LOCALES:
            yield WordClass.COMMON_GIVEN, given
            yield WordClass.COMMON_SURNAME, family
    yield WordClass.GIVEN, set(given_lists)
    yield WordClass.SURNAME, set(family_lists)
    widespread = {name for name, lists in given_lists.items() if lists >= WIDESPREAD}
    yield WordClass.COMMON_GIVEN, widespread
    yield (
        WordClass.DECLINED,
        declined(polish) - polish - {name for name in widespread if given_lists[name] > 8},
    )


def declined(names: set[str]) -> set[str]:
    return {form for name in names for form in declensions(name)} - dictionary_words(str.islower)


def dictionary_words(has_case: Callable[[str], bool], file: str = "american-english") -> set[str]:
    english = (DICTIONARIES / file).read_text().split()
    return words(word for word in english if word.isalpha() and has_case(word))


def other_words() -> Iterator[tuple[WordClass, set[str]]]:
    yield WordClass.ENGLISH, dictionary_words(str.islower)
    yield WordClass.PROPER, dictionary_words(lambda word: not word.islower())
    places = [zone.rpartition("/")[2] for zone in zoneinfo.available_timezones()]
    for provider in (en_US.Provider, pl_PL.Provider):
        places += [place for key in ("countries", "states", "cities") for place in getattr(provider, key, ())]
    yield WordClass.PLACE, words([place for place in places if place.isalpha()] + MOSTLY_NOT_PEOPLE.split())


def write_given_names(lexicon: dict[str, WordClass]) -> None:
    doubts = WordClass.ENGLISH | WordClass.POLISH | WordClass.PLACE | WordClass.DECLINED
    common = (
        word for word, flags in lexicon.items() if WordClass.COMMON_GIVEN in flags and not flags & doubts
    )
    GIVEN_NAMES_FILE.write_text("".join(f"{word}\n" for word in sorted(common) if len(word) > 2))


def main() -> None:
    lexicon: defaultdict[str, WordClass] = defaultdict(lambda: WordClass(0))
    for flag, entries in (*names(), *other_words()):
        for word in entries:
            lexicon[word] |= flag
    # A rare English word casts no doubt on a listed name.
    for word in dictionary_words(str.islower, "american-english-large").difference(lexicon):
        lexicon[word] = WordClass.ENGLISH
    # Polish has four million forms. Listed words are marked exactly, and the rest are known by their start.
    polish = (DICTIONARIES / "polish").read_text()
    forms = {word for word in fold(polish).split() if word.islower() and word.isalpha()}
    for word in forms.intersection(lexicon):
        lexicon[word] |= WordClass.POLISH
    for locale, given, _ in name_lists():
        for word in given if locale.startswith("pl") else ():
            lexicon[word] &= ~WordClass.POLISH
    for word in MOSTLY_PEOPLE.split():
        lexicon[word] &= ~(WordClass.ENGLISH | WordClass.POLISH)
    for stem in {form[:STEM_LENGTH] for form in forms}:
        lexicon[stem] |= WordClass.POLISH_STEM
    lines = "".join(f"{word} {flags.value}\n" for word, flags in sorted(lexicon.items()))
    FILE.write_bytes(gzip.compress(f"\n{lines}".encode(), mtime=0))
    write_given_names(lexicon)
    for flag in WordClass:
        print(f"{flag.name:15} {sum(flag in flags for flags in lexicon.values()):7,}")


if __name__ == "__main__":
    main()
