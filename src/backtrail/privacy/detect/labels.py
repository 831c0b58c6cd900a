"""Classifies a key, a column header or a cue word by the kind of value that follows it."""

import re
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Literal

from msgspec import Struct, structs

from backtrail.privacy.detect.context import PEOPLE
from backtrail.privacy.detect.dates import DATE
from backtrail.privacy.detect.match import ALLOWED, SECRET, Pattern, split, word_set
from backtrail.privacy.detect.numbers import END, EXTENSION
from backtrail.privacy.normalized_text import fold


class Label(Struct, frozen=True):
    kind: str
    sure: bool = True  # any value is of this kind; otherwise only one that looks it
    about_person: bool = False  # for a name: "customer", as against a bare "name"
    part: Literal["first", "last"] | None = None
    is_ambiguous: bool = False  # for a credential: the word has an everyday meaning too

    def doubted(self) -> "Label":
        """Return the label for a place that may not be a key, so that a value must look the part."""
        return structs.replace(self, sure=False, about_person=self.sure)


class LabelRow(Struct):
    """The keys of one label, where * ends a stem. A hint labels only a value that has the right shape."""

    label: Label
    keys: str
    hints: str = ""
    near: str | None = None  # a value like this counts even a few words after the key, in a sentence
    cues: str = ""  # triggers that lead to such a value too, but are no keys


def _number(fewest: int, most: int) -> str:
    return rf"\d(?:[ -]?\d){{{fewest - 1},{most - 1}}}{END}"


_CODE = (
    f"(?!{DATE})"
    r"(?=[A-Z]{0,6}[ -]?\d|[a-z]{1,3}\d)(?=(?:[ /-]?[A-Za-z]{0,6}[ /-]?\d){5})"
    r"[A-Za-z0-9]{1,20}+(?:[ /-](?:[A-Z]{0,3}\d[A-Z\d]*+|[A-Z]\b)){0,6}"
)
_PHONE = rf"(?!{DATE})\(?\+?\(?\d(?:[ ().-]{{0,3}}\d){{6,14}}{EXTENSION}?{END}"
_PASSWORDS = (  # the credentials that a person makes up
    "password|passwd|pwd|pw|passphrase|passcode|psk|security answer|seed phrase|recovery phrase|hasło|hasła|"
    "şifre*|parola*|passwort|kennwort|contraseña|mot de passe|senha|wachtwoord|lösenord|пароль|密码|密碼|"
    "パスワード|비밀번호"
)
ROWS = [
    LabelRow(
        Label(SECRET),
        f"{_PASSWORDS}|secret|secret key|api key|access key|private key|account key|"
        "signing key|encryption key|license key|subscription key|cookie|pin|"
        "pin code|cvv|cvc|otp|klucz api|api anahtari|密钥|验证码|暗証番号|master key|"
        "app key|client key data|recovery code|backup code|verification code|one time code|security code|"
        "jsessionid|phpsessid",
        "auth|pass",
    ),
    LabelRow(Label(SECRET, is_ambiguous=True), "token|authorization|credential"),
    LabelRow(Label("email"), "email|e mail|e posta*|adres e mail|mail address|email address", "mail"),
    LabelRow(
        Label("phone"),
        "phone|telephone|tel|fax|msisdn|cell phone|telefon*|komork*|gsm|电话|手机号|電話番号|전화번호",
        "mobile|cell|cep|whatsapp|contact number|callback number|kontakt*",
        _PHONE,
        " call | called | ring | dial | reach |reached at| text me | txt me | sms |my number|"
        " dzwon| zadzwon| oddzwon|numaram|moj numer|pod numer| pod nr ",
    ),
    LabelRow(Label("pesel"), "pesel*", near=_number(11, 11)),
    LabelRow(Label("tckn"), "tckn|kimlik|tc kimlik|kimlik no|kimlik numara*|tc no", "tc", _number(11, 11)),
    LabelRow(Label("ssn"), "ssn|social security", near=_number(9, 9), cues=" my social "),
    LabelRow(
        Label("tax_id"),
        "nip|regon|tax id|tax number|taxpayer id|itin|vergi no|vergi numara*|vkn|steuer id|steuernummer",
        near=rf"(?:[A-Z]{{2}} ?)?{_number(9, 14)}",
    ),
    LabelRow(Label("passport"), "passport|paszport*|pasaport*|reisepass", near=_CODE),
    LabelRow(
        Label("national_id"),
        "national id|identity card|id card|identity number|national insurance|nino|dowod osobisty|nr dowodu|"
        "numer dowodu|personalausweis*|codice fiscale|bsn|securite sociale|"
        "driver license|drivers license|driver s license|driving licence|driving license|prawo jazdy|"
        "prawa jazdy|ehliyet*",
        "dowod*|nif|nir|id number",
        _CODE,
    ),
    LabelRow(Label("vin"), "vin", near=r"(?=\w{0,9}\d)\w(?:[ -]?\w){16}\b"),
    LabelRow(
        Label("plate"),
        "license plate|licence plate|number plate|numer rejestracyjny|nr rej|nr rejestracyjny|plaka|plakasi",
        near=_CODE,
    ),
    LabelRow(
        Label("iban"),
        "iban|nrb|bank account|numer konta|nr konta|numer rachunku|nr rachunku|hesap no|hesap numara*",
        "account number|account no|rachun*|konto",
        rf"(?:[A-Za-z]{{2}} ?)?{_number(8, 32)}",
    ),
    LabelRow(
        Label("card"),
        "card number|card no|cc number|credit card|debit card|karta|numer karty|nr karty|kart no|"
        "kart numara*|kredi karti",
        "card|karty|kart",
        _number(13, 19),
    ),
    LabelRow(
        Label("birth_date"),
        "dob|birth date|date of birth|dates of birth|birthday|data urodzenia|data ur|dogum tarihi*|"
        "geburtsdatum|出生日期|生年月日|생년월일",
        "born|birth|dogum*",
        DATE,
        "urodz| ur ",
    ),
    LabelRow(
        Label("address"),
        "address|addresses|street|address line|zip|zip code|postcode|postal code|adres*|ulica|kod pocztowy|"
        "miejsce zamieszkania|place of birth|birth place|miejsce urodzenia|sokak|cadde|mahalle|posta kodu",
        "addr",
    ),
    LabelRow(
        Label("name", part="first"),
        "first name|given name|forename|fname|imie|imiona|vorname|prenom",
    ),
    LabelRow(
        Label("name", part="last"),
        "last name|family name|surname|lname|nazwisk*|soyad*|soy ad*|soyisim|nachname",
    ),
    LabelRow(
        Label("name"),
        "full name|middle name|maiden name|legal name|real name|name on card|imie i nazwisko|imie nazwisko|"
        "nazwisko i imie|ad soyad*|adi soyadi|isim soyisim|姓名|氏名|성명|"
        + "|".join(f"{person} name" for person in split(PEOPLE) if "*" not in person),
    ),
    LabelRow(Label("name", sure=False, about_person=True, part="first"), "ad|adi|isim"),
    LabelRow(Label("name", sure=False, about_person=True), f"{PEOPLE}|user name|nick name"),
    LabelRow(Label("name", sure=False), "name|nazwa"),
]
NEAR = {row.label.kind: Pattern(rf"(?<![\w/+-])(?<!\d\.)(?:{row.near})") for row in ROWS if row.near}
CUED = {SECRET, *NEAR}

# Words that make a key about something else: `token_count`, `max_token`, `ip_address`, `tool_name`.
NEUTRAL_WORDS = word_set("""
    id ids count type types kind status state verified valid enabled required format length size limit
    usage url uri endpoint provider template subject body title description label policy method brand
    model role at expires expiry ttl time ms index path file field country province currency source typ
    sayisi default enum pattern ref amount minlength maxlength
""")
_NOT_AFTER = {
    SECRET: word_set("max min num per total first last next page continuation stop eos bos pad idempotency"),
    "address": word_set(
        "ip mac server host peer net memory contract wallet base bind listen web remote local"
    ),
    "card": word_set("gift graphics model"),
    "name": word_set("""
        tool function model product item file span service agent table column class package step event host
        city country airport company brand hotel project
    """),
}
_ONLY_A_SUFFIX = word_set("""
    number numbers no nr num value values list line raw hash text plain str string home work is s zamieszkania
    numarasi zameldowania dostawy korespondencyjny kontaktowy kontaktowego klienta odbiorcy
""")
_GLUED_BEFORE = "user|customer|client|contact|home|work|billing|shipping|access|auth|refresh|session|db|pg|nr"
_GLUED_AFTER = "s|number|no|nr|address"
IS_PASSWORD = f"(?i:{fold(_PASSWORDS).replace('*', '[a-z]{0,4}').replace(' ', '.?')})"
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[\x80-\xff]+")


def _words(key: str) -> str:
    return " ".join(word.lower() if word.isascii() else word for word in _WORDS.findall(key))


class Labels:
    """The built-in keys, with those that a user adds or excepts."""

    def __init__(self, added: Iterable[str], allowed: Iterable[str]) -> None:
        self._own = {_words(fold(key)): Label("private") for key in added}
        self._own |= {_words(fold(key)): Label(ALLOWED) for key in allowed}
        self._own.pop("", None)
        self._phrases = {
            fold(phrase): row.label if sure else structs.replace(row.label, sure=False)
            for row in ROWS
            for phrases, sure in ((row.hints, False), (row.keys, True))
            for phrase in split(phrases)
            if phrase
        }
        self._glued = {phrase.replace(" ", ""): label for phrase, label in self._phrases.items()}
        self._own_glued = {phrase.replace(" ", ""): label for phrase, label in self._own.items()}
        self._stems = [(stem[:-1], label) for stem, label in self._glued.items() if stem.endswith("*")]
        self.of = lru_cache(maxsize=4096)(self._classify)

    def triggers(self) -> dict[str, Label]:
        triggers: dict[str, Label] = {}
        for phrase, label in (self._phrases | self._own).items():
            stem = re.sub(r"\d", "0", phrase.removesuffix("*"))
            if len(stem) > 3 or phrase in self._own or not stem.isascii():
                spellings = [stem, stem.replace(" ", ""), stem.replace(" 0", "0")]
            else:  # too short to look for inside words
                spellings = [f" {stem} "] if len(stem) == 2 else [f"{stem} ", f"{stem}0", f" {stem}n"]
            triggers |= dict.fromkeys(spellings, label)
        # A longer trigger that holds a shorter one adds nothing, unless it is also a cue.
        return {
            trigger: label
            for trigger, label in triggers.items()
            if label.kind in CUED or not _holds_another(trigger, triggers)
        }

    def _classify(self, key: str) -> Label | None:
        """Classify a key by the longest known phrase in it, and the words on either side."""
        words = _words(key).split()
        spans = [
            (start, start + length)
            for length in range(min(len(words), 6), 0, -1)
            for start in range(len(words) - length, -1, -1)
        ]
        for start, end in spans:
            own = self._own_glued.get("".join(words[start:end]))
            if own and (own.kind != ALLOWED or end - start == len(words)):
                return own
        labels = [
            _in_context(label, words[:start], words[end:])
            for start, end in spans
            if (label := self._known(words[start:end]))
        ]
        if labels and labels[0] is None:
            return None
        return max(filter(None, labels), key=lambda label: (label.sure, label.about_person), default=None)

    def _known(self, words: list[str]) -> Label | None:
        glued = "".join(words)
        if label := self._glued.get(glued):
            return label
        for stem, label in self._stems:
            if glued.startswith(stem) and len(glued) - len(stem) < min(len(words[-1]), 5):
                return label
        if glued.endswith("tokens"):  # a count
            return None
        if len(words) > 1:
            return self._glued.get(glued.removesuffix("s")) if words[-1] != "s" else None
        bare = re.sub(f"^(?:{_GLUED_BEFORE})", "", glued)
        return self._glued.get(bare) or self._glued.get(re.sub(f"(?:{_GLUED_AFTER})$", "", bare))


def _holds_another(trigger: str, triggers: Container[str]) -> bool:
    return any(trigger[cut:] in triggers or trigger[:cut] in triggers for cut in range(1, len(trigger)))


def _in_context(label: Label, before: list[str], after: list[str]) -> Label | None:
    about_a_thing = before and before[-1] in _NOT_AFTER.get(label.kind, ())
    if (about_a_thing and not (label.kind == "name" and label.sure)) or NEUTRAL_WORDS.intersection(
        after[-1:]
    ):
        return None
    if any(word.isdigit() and len(word) > 2 for word in after):
        return None  # an id, such as credit_card_4421486
    if label.part or all(word in _ONLY_A_SUFFIX or word.isdigit() for word in after):
        return label
    return Label(label.kind, sure=False)
