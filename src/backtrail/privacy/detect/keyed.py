"""Finds values by what stands before them: a key in JSON, a repr or `Key: value` text, or a cue word."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

from backtrail.privacy.detect.aligned_tables import beside_key, column_by_position, column_flush_right
from backtrail.privacy.detect.code import is_code, opens_a_block
from backtrail.privacy.detect.containers import contained, end_of_string
from backtrail.privacy.detect.credentials import spoken_secret
from backtrail.privacy.detect.labels import CUED, NEAR, ROWS, Label, Labels
from backtrail.privacy.detect.lexicon import WordClass, look_up
from backtrail.privacy.detect.markup import marked_up
from backtrail.privacy.detect.match import ALLOWED, SECRET, Detector, Match, Pattern, split
from backtrail.privacy.detect.names import RUN, is_person
from backtrail.privacy.detect.numbers import RECORD_WORDS
from backtrail.privacy.detect.passphrases import passphrase
from backtrail.privacy.detect.sql import bound, copied, inserted
from backtrail.privacy.detect.tables import (
    SEPARATORS,
    column_in_lists,
    column_under,
    in_next_cell,
)
from backtrail.privacy.detect.validation_errors import listed_input, printed_input
from backtrail.privacy.detect.values import LONGEST_DOUBTFUL, value_of
from backtrail.privacy.detect.weights import weigh
from backtrail.privacy.normalized_text import NormalizedText

# From inside a key to its value: the rest of the key, its closing quote, and the sign between the two.
_REST_OF_KEY = re.compile(
    r"""([\w.-]{0,40}+(?> [A-Za-z(][A-Za-z.()/]{0,19}+){0,3}+)(\\*+["'])?[*\]`]{0,2}+"""
    r"""(?: *+(?=[|:=\n])| {0,8}+)"""  # a table pads its keys to the widest cell
    r"""(: (?:str|string|String) =|:=?|=>?|, ?\\*+["'][A-Za-z]{0,9}[Vv]alue\\*+["']:|\n {1,40}+value:"""
    r"""|[>|,;\t\n])\*{0,2}+[ \t]*+""",
    re.ASCII,
).match
_KEY_BACKWARDS = re.compile(r"[\w.-]*+(?: [A-Za-z]{1,20}+){0,2}", re.ASCII).match
_OPENING = re.compile(r"""[bu]?(\\*+"|')|([\[{]|\((?=')|[A-Z]\w{1,30}\((?=\w*[='])) ?""").match
_NUMBER = re.compile(r"(?:-?\d[\d.eE+-]*+|[Tt]rue|[Ff]alse)(?= ?[,}\])]|\s|$)").match
_UP_TO_NEXT_FIELD = (
    r"(?:(?![,.]? [\w-]{1,40} ?[:=]|(?:(?<=\w{5})|(?<=\d\w\w))\. [A-Z])"  # or the next sentence
    r"""[^\n\t"\\;|&<>{}\[\]\x01]){1,160}(?<![\s,.')])"""
)
_UNQUOTED = {
    SECRET: Pattern(
        r"""(?:[\w.-]{1,64}+=[^\s;"\\\x01]*+; )+[^\s;"\\\x01]++"""  # cookies
        r"""|(?:Digest|OAuth|Signature|Hawk|AWS4-[\w-]++) (?>\w++=(?:\\++"[^"]*+"|[^\s,"\\]++)(?:, ?)?)++"""
        r"""|[!#-%(-\[\]-~]{4,}+(?=[\x80-\xff])"""  # Chinese goes on without a space
        r"""|(?:(?i:bearer|basic|token|digest) +)?(?>[^\s"'\\&;<\x01]++|[&;](?![\w ]{1,30}=))++"""
    ),
    "name": Pattern(
        rf"[A-Z][a-z]++, [A-Z][a-z]++(?=\s*[\n\"])|(?:[A-Z]\. ?)*{RUN}"
        r"|[\x80-\xff]{1,4}+(?: [\x80-\xff]{1,3}+)?(?![\x80-\xff])|[a-z]++(?:[ +][a-z]++)?(?= *[\n,;&\"<|])"
    ),
    "address": Pattern(_UP_TO_NEXT_FIELD),
    "private": Pattern(rf"(?=[^,]){_UP_TO_NEXT_FIELD}"),
    ALLOWED: Pattern(r'[^\s",;&\\]+'),
}
# A string that may hold several people or numbers is searched for each, so that each can be found again.
_ONE_VALUE = {"name": Pattern(r"[A-Z][a-z]++(?: [A-Z][a-z]++)?"), "phone": NEAR["phone"]}
# A question's cue reaches into its answer: "What is your phone number? It's 510070905".
_OPENS_AN_ANSWER = r"(?i:(?:yes|sure|ok)[,.]? )?(?i:it'?s |it is )?$"
_ENDS_A_CUE = Pattern(
    rf'["\x01]|\d{{3}}|[a-z]{{4}}(?:[.!]\s|\?\s++(?!{_OPENS_AN_ANSWER}))|\n\s*\n|\b(?i:{RECORD_WORDS})'
)
_OR = re.compile(r",? (?:or|and|lub|albo|i|oraz|veya|/) ").match
_IN_BRACES = Pattern(r"""\{([^\s"'{}]{1,128}+)\}""")  # as ODBC quotes a password
_BELOW = re.compile(r"(?P<block>[|>][+-]? ++)?\n(?P<indent> *+)").match
_ITEM = Pattern(
    r"""( *+- )?(?:\\++"|['`])?((?>[^\n"'`\\:]|:(?!\s)){1,4096}+)(?:\\++"|['`])? *+(?:\n|(?=\\*+"))"""
)
_FIRST_OF_PAIR = Pattern(r"""(?:["'](--)|[(\[]b?\\*+["'])([\w.-]++)\\*+["'], ?$""")
_SECOND_OF_PAIR = Pattern(r"""b?\\*+["']([^"'\\\n]{4,4096}+)\\*+["']([)\]])?""")
_NUMBER_OF_PAIR = Pattern(r"(-?[\d.]++)([)\]])")
_IS_FIELD = re.compile(r"[A-Za-z_. -]*+\d?|[a-z]++(?>_[a-z]++|_\d)++").fullmatch
# A field of a JSON schema, as in a tool's definition, describes a private value and holds none.
_IS_A_SCHEMA = Pattern(
    r"""\{ ?(?=\\*+["'](?:type|title|description|(?:any|one|all)Of|\$ref|enum|default|items|max|min))"""
    r"""[^}]{0,2000}?["'](?:\$ref\\*+["']:"""
    r"""|type\\*+["']: ?\[?\\*+["'](?:string|integer|number|boolean|array|object|null)\b)"""
)
_IS_REQUIRED = Pattern(r"""required\\*+["']: ?\[[^][]*$""")
_GOES_ON = re.compile(
    r" (?:[^\W\d_]|(?:-?>|~) [A-Z]|\d\d? [a-z])"
).match  # also a menu's path, or "minimum 8 letters"
_CHANGED_TO = re.compile(r' -> (\\++")').match  # in a plan of Terraform
_CUE_REACH = 48


def detectors(labels: Labels) -> Iterator[Detector]:
    def detector(trigger: str, cue: str) -> Detector:
        def detect(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
            plain = view.plain
            if plain[end : end + 1] not in '"\\:=' and (column := column_flush_right(view, at, labels)):
                return column
            rest = _REST_OF_KEY(plain, end)
            tagged = marked_up(view, at, labels) if view.has_tags else None
            found = _keyed(view, at, rest, labels) if rest and not (tagged and rest[3] == ">") else None
            if tagged is not None:
                found = [*(found or ()), *tagged]
            if found is None and plain[end : end + 2] == "  ":
                found = beside_key(view, at, labels) or column_by_position(view, at, labels)
            return found if found is not None else _cued(cue, view, at, end) if cue in CUED else ()

        return Detector([trigger], detect)

    for trigger, label in labels.triggers().items():
        yield detector(trigger, label.kind)
    yield Detector([" insert into "], partial(inserted, labels))
    yield Detector([" copy "], partial(copied, labels))
    yield Detector([" sql  "], partial(bound, labels))
    yield Detector([" input value"], partial(printed_input, labels))
    yield Detector([" loc  "], partial(listed_input, labels))
    for row in ROWS:
        if row.cues:
            yield Detector(split(row.cues), partial(_cued, row.label.kind))


def _keyed(view: NormalizedText, at: int, rest: re.Match[str], labels: Labels) -> list[Match] | None:
    """Return the values under the key at `at`, or None if that word may be part of a sentence."""
    plain, sign = view.plain, rest[3]
    if plain.startswith("://", rest.start(3)):
        return None
    if sign in SEPARATORS:
        in_list = None
        if rest[2] and sign == ",":
            in_list = _in_list(view, at, rest.end(), labels)
        column = in_list or column_under(view, at, sign, labels)
        if column is None and sign == "\n" and plain.find("  ", max(at - 24, 0), at) >= 0:
            column = column_by_position(view, at, labels)
        if beside := in_next_cell(view, at, labels):
            return (column or []) + beside
        if column is not None or sign != "|":
            return column
    elif sign == ":" and plain.startswith("|", rest.end()) and (beside := in_next_cell(view, at, labels)):
        return beside
    before = _KEY_BACKWARDS(plain[max(at - 48, 0) : at][::-1])
    label = labels.of(plain[at - (before.end() if before else 0) : rest.end(1)])
    found = _assigned(view, rest, label, labels) if label else []
    return found if found or rest[2] or not label else None


def _assigned(view: NormalizedText, key: re.Match[str], label: Label, labels: Labels) -> list[Match]:
    plain, at, key_quote = view.plain, key.end(), key[2]
    opening = _OPENING(plain, at)
    if opening and (quote := opening[1]):
        start = opening.end()
        # After a bare key, as in `"Your name:"`, the quote may well close the string that holds it.
        if not key_quote and (quote == '"' or plain[start : start + 1] in ",}]"):
            return []
        end, after = end_of_string(plain, start, quote)
        found = value_of(label, plain, start, end)
        if changed := _CHANGED_TO(plain, after):
            found += value_of(label, plain, changed.end(), end_of_string(plain, changed.end(), changed[1])[0])
        if found and label.kind in _ONE_VALUE and _ONE_VALUE[label.kind].regex.fullmatch(plain, start, end):
            view.labelled.append((start, end, label.kind))
        return found
    if opening and label.kind == SECRET and key[3] == "=" and (braced := _IN_BRACES.regex.match(plain, at)):
        may_be_a_variable = braced[1].replace(".", "").isidentifier()
        return value_of(label.doubted() if may_be_a_variable else label, plain, *braced.span(1))
    if opening and label.kind == "private" and _IS_A_SCHEMA.regex.match(plain, at):
        return []
    if opening:
        depth = len(key_quote) if key_quote and key_quote != "'" else 2
        unread = at >= view.reached.get(label, 0)
        return list(contained(view, at, label, labels, depth)) if unread else []
    if key_quote:
        number = _NUMBER(plain, at)
        return value_of(label, plain, *number.span()) if number else []
    if key[3] == ":" and (below := _BELOW(plain, at)):
        return [] if opens_a_block(plain, at) else _on_lines_below(view, below, label)
    if label.kind != SECRET:
        return _unquoted(view, at, label, in_prose=key[3] != "=")
    if is_code(plain, at, assigned=key[3] == "="):
        return []
    # The first word is a match of its own, in case it is the whole password and turns up again.
    return _unquoted(view, at, label, in_prose=key[3] != "=") + passphrase(plain, at)


def _in_list(view: NormalizedText, at: int, after: int, labels: Labels) -> list[Match] | None:
    """Match the values of a key that is an item of a list: the next item, or the column below."""
    if _IS_REQUIRED.regex.search(view.plain, max(at - 400, 0), at):  # a schema's list of fields
        return []
    pair = _second_of_pair(view.plain, at, after, labels)
    if pair and pair[0].kind != "private":
        return pair
    column = column_in_lists(view, at, labels)  # a private value has no shape to tell a pair from a header
    return pair + (column or []) if pair else column


def _second_of_pair(plain: str, at: int, after: int, labels: Labels) -> list[Match]:
    """Match `("password", "…")` or `["--token", "…"]`. It may be a list of fields, so the value must show."""
    second = _SECOND_OF_PAIR.regex.match(plain, after) or _NUMBER_OF_PAIR.regex.match(plain, after)
    first = second and _FIRST_OF_PAIR.regex.search(plain, max(at - 48, 0), after)
    if not (second and first and (label := labels.of(first[2])) and label.sure):
        return []
    if not (first[1] or second[2]):
        return []
    if label.kind == "private":
        return value_of(label, plain, *second.span(1))
    if _IS_FIELD(second[1]):
        return []
    return value_of(label if label.kind == SECRET else label.doubted(), plain, *second.span(1))


def _on_lines_below(view: NormalizedText, below: re.Match[str], label: Label) -> list[Match]:
    """Match a YAML block, the items of a list, or a value that is alone on the next line."""
    plain, at = view.plain, below.end()
    if below["block"]:
        if at < view.reached.get((label, _BELOW), 0):
            return []
        lines = re.compile(rf'(?>{below["indent"]}[^\n"]*+\n?)++').match(plain, below.start("indent"))
        if not (lines and below["indent"]):
            return []
        view.reached[label, _BELOW] = lines.end()
        return value_of(label, plain, at, at + len(plain[at : lines.end()].rstrip("\\")))
    found: list[Match] = []
    while item := _ITEM.regex.match(plain, at):
        found += value_of(
            label if item[1] and label.kind == "private" else label.doubted(), plain, *item.span(2)
        )
        if not item[1]:
            break
        at = item.end()
    return found


def _unquoted(view: NormalizedText, at: int, label: Label, *, in_prose: bool) -> list[Match]:
    plain = view.plain
    lazy = _UNQUOTED.get(label.kind) or NEAR.get(label.kind)
    if not lazy or at < view.reached.get(lazy, 0):
        return []
    # Minified code has many keys and no spaces, so read no further than a doubtful value can go.
    if not (found := lazy.regex.match(plain, at, len(plain) if label.sure else at + 2 * LONGEST_DOUBTFUL)):
        return []
    text = found[0].rstrip(",;.)") if label.kind == SECRET else found[0]
    if not _is_plausible(label.kind, text, plain[found.end() : found.end() + 8], in_prose=in_prose):
        return []
    matches = value_of(label, plain, at, at + len(text))
    view.reached[lazy] = at + len(text) if matches else 0
    return matches


def _is_plausible(kind: str, text: str, following: str, *, in_prose: bool) -> bool:
    """Return whether unquoted text after a key is its value, and not more of the sentence."""
    starts_a_sentence = in_prose and bool(_GOES_ON(following))
    if kind == SECRET:
        is_word = (
            starts_a_sentence
            and text.isalpha()
            and look_up(text.lower()) & (WordClass.ENGLISH | WordClass.POLISH)
        )
        return not (is_word or (in_prose and not text[:1].isascii() and not text[-1:].isascii()))
    if kind == "address":
        return any(map(str.isdigit, text)) or (text.istitle() and text.count(" ") < 3)
    if kind != "name":
        return True
    if starts_a_sentence and " " not in text and weigh(text).ordinary:
        return False
    return is_person(text.replace("+", " "), expected=True)


def _cued(kind: str, view: NormalizedText, at: int, end: int) -> list[Match]:
    """Match a value of the right shape a few words after a cue: "my phone number is 510070905"."""
    plain = view.plain
    if kind == SECRET:
        return spoken_secret(plain, at, end)
    if (plain[at - 1].isalpha() and plain[at - 1].isascii()) or plain[end : end + 1] == "_":
        return []
    found = NEAR[kind].regex.search(plain, end, end + _CUE_REACH + 48)
    if not found or found.start() > end + _CUE_REACH or _ENDS_A_CUE.regex.search(plain, end, found.start()):
        return []
    link = _OR(plain, found.end())
    second = link and NEAR[kind].regex.match(plain, link.end())
    return [Match(*value.span(), kind) for value in (found, second) if value]
