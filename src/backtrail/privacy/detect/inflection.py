"""Inflects names in Polish and Turkish. All words here are folded and in lower case."""

import re

# An ending of the nominative, and what takes its place in the genitive, dative, accusative,
# instrumental, locative and vocative. The longest that fits is used.
_POLISH = {
    "(?<=[scz]k)i": "iego iemu iego im im i",
    "(?<=[scz]k)a": "iej iej a a iej a",
    "(?<=[scz])ia": "i i ie ia i iu",
    "ia": "ii ii ie ia ii io",
    "(?<![scz])ka": "ki ce ke ka ce ko",
    "ga": "gi dze ge ga dze go",
    "ra": "ry rze re ra rze ro",
    "ta": "ty cie te ta cie to",
    "da": "dy dzie de da dzie do",
    "(?<=[lj])a": "i i e a i o",
    "a": "y ie e a ie o",
    "ek": "ka kowi ka kiem ku ku",
    "ec": "ca cowi ca cem cu cu",
    "(?<=[bw])el": "la lowi la lem le le",
    "(?<=[dp])er": "ra rowi ra rem rze rze",
    "(?<=[kg])": "a owi a iem u u",
    "r": "ra rowi ra rem rze rze",
    "t": "ta towi ta tem cie cie",
    "d": "da dowi da dem dzie dzie",
    "(?<=[bfmnpsw])": "a owi a em ie ie",
    "(?<=[chjlz])": "a owi a em u u",
    "y": "ego emu ego ym ym y",
    "i": "iego iemu iego im im i",
}
_ENDING = re.compile("|".join(f"({ending})$" for ending in _POLISH)).search
_FORMS = [forms.split() for forms in _POLISH.values()]
# Case endings as people type them, without the apostrophe, and Polish plurals.
SUFFIX = re.compile(r"|y?[aeiu]|n?[iu]n|[dt][ae]n?|y?l[ae]|l[ae]r(?:[aei]|in)?|owie|ow|ami|s")
CASES = 6


def declensions(word: str) -> list[str]:
    """Return the word in each Polish case but the nominative."""
    found = _ENDING(word, len(word) - 2) if len(word) > 2 else None
    if not found or not found.lastindex:
        return [word] * CASES
    return [word[: found.start()] + form for form in _FORMS[found.lastindex - 1]]
