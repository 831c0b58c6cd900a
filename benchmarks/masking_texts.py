"""Labelled English, Polish and Turkish texts, generated from a seed. The templates are model-written."""

import random
import re
import uuid
from collections.abc import Callable, Iterator

from faker import Faker

from backtrail.privacy.detect.lexicon import look_up
from backtrail.privacy.normalized_text import fold

TEMPLATES = {
    "en": """
        Hi, this is {PERSON}. Order {record} from {date} never came; write to {EMAIL}.
        Please refund {amount} to {IBAN}, the account of {PERSON}.
        {PERSON} rang twice about invoice {record} and left {PHONE} for a call back.
        The parcel for {PERSON} goes to {ADDRESS}.
        I was charged {amount} on my card {CARD} on {date}.
        Forwarded to {PERSON} ({EMAIL}) after the {thing} review, trace {uuid}.
        You can reach {PERSON} on {PHONE} after five.
        Our guest {PERSON}, born {DOB}, has booked the {thing} package.
        Best regards,\\n{PERSON}\\nPhone: {PHONE}\\n{EMAIL}
        According to {PERSON}, build {version} of {thing} failed at {epoch}.
        The applicant's social security number is {SSN} and the file is {record}.
        Meeting notes: {PERSON} will ask {PERSON} about {thing} and serial {digits}.
        My number is {PHONE}, and the tracking code is {digits}.
    """,
    "pl": """
        Dzień dobry, nazywam się {PERSON}, zamówienie {record} z dnia {date} nie dotarło.
        Proszę o zwrot {amount} na rachunek {IBAN}.
        Umowę podpisał(a) {PERSON}, PESEL {PESEL}, adres: {ADDRESS}.
        Wczoraj rozmawiałem z {INFLECTED} o fakturze {record}.
        W razie pytań proszę dzwonić pod {PHONE} albo pisać na {EMAIL}.
        Płatność kartą {CARD} na kwotę {amount} odrzucono, identyfikator {uuid}.
        {PERSON} (ur. {DOB}) zgłasza usterkę w {thing}, wersja {version}.
        Sprawę prowadzi {PERSON}, tel. {PHONE}, numer seryjny {digits}.
        W załączniku {PESEL} oraz {EMAIL}, znacznik czasu {epoch}.
    """,
    "tr": """
        Merhaba, ben {PERSON}. {record} numaralı siparişim {date} tarihinden beri gelmedi.
        {amount} tutarını {IBAN} hesabına iade edin lütfen.
        {PERSON}'ın kimlik numarası {TCKN} olarak kayıtlı.
        Kargo {PERSON} adına {ADDRESS} adresine gidecek.
        Bana {PHONE} numarasından ya da {EMAIL} adresinden ulaşabilirsiniz.
        Ödeme {CARD} ile yapıldı, işlem {uuid}, sürüm {version}.
        Dün {PERSON} ile {thing} hakkında görüştük, seri {digits}.
        Doğum tarihi {DOB} olan {PERSON} için {TCKN} sorgulandı, zaman {epoch}.
    """,
}
HOME = {"en": ["en_US", "en_GB"], "pl": ["pl_PL"], "tr": ["tr_TR"]}
ABROAD = "de_DE fr_FR es_ES it_IT pt_BR nl_NL sv_SE cs_CZ ro_RO en_IN en_NG id_ID pl_PL tr_TR en_US"
THINGS = (
    "Premium Economy|Google Cloud|Visual Studio|Black Friday|Microsoft Teams|New York|Royal Mail|Galaxy Tab|"
    "Service Desk|Apple Watch|Amazon Prime|Data Warehouse|San Diego|Travel Insurance|"
    "Poczta Polska|Hava Yolları"
)
# Faker's names are in the lexicon. These are model-written, and used only where they are not.
OTHER_GIVEN = """
    Oluwadamilare Chukwudumebi Nkemdilim Tafadzwa Rutendo Farirai Mthunzi Tsegaye Mekdes Yeshiwork Abdirizak
    Thanapon Siriporn Nguyet Xiaoling Zhiqiang Yuxuan Seoyeon Hyunwoo Batbayar Oyunaa Nurlybek Aigerim
    Venkatraman Sivakami Harjinder Tanzeela Mahbubul Pemba Tevita Losaline Wiremu Keoni Citlalmina Yaretzi
    Itzayana Eilionoir Gwenllian Goizeder Xhevdet Mirjeta Przemyslawa Zvonimira Temuulen Dilnoza Khadidiatou
"""
OTHER_SURNAMES = """
    Oyelowo Nwachukwu Chikwanha Mutasa Gebremariam Woldemichael Warsame Rattanakosin Phommachanh Nghiem
    Ouyang Situ Hwangbo Ganbold Zhaksybekov Subramaniam Thirunavukkarasu Dhaliwal Bandyopadhyay Wickramasinghe
    Tuilagi Fonoti Ngata Kealoha Xochitiotzi Quispe Huamani Etxeberria Krasniqi Gjonbalaj Rakotomalala
    Andrianarivo Ndiaye Ouedraogo Mwangangi Tshabalala Abdulkareem Khoshnevis Dzhaparidze Macaraeg
"""
POLISH_INSTRUMENTAL = """
    Janem Kowalczykiem|Anną Wiśniewską|Piotrem Zającem|Małgorzatą Dąbrowską|Pawłem Wójcikiem|Zofią Mazur|
    Markiem Lewandowskim|Agnieszką Kaczmarek|
    Łukaszem Gołębiem|Ewą Szczepańską|Jerzym Sobczakiem|Kasią Pietrzak
"""


class Writer:
    def __init__(self, language: str, seed: int, *, unlisted: bool) -> None:
        self.random = random.Random(seed)
        self.language, self.unlisted = language, unlisted
        self.fakers = {locale: Faker(locale) for locale in {*ABROAD.split(), *HOME[language]}}
        for faker in self.fakers.values():
            faker.seed_instance(seed)

    def record(self) -> dict:
        """In the format of pl-pii-bench: upper-case fields are personal, and the others are decoys."""
        template = self.random.choice(TEMPLATES[self.language].strip().splitlines()).strip()
        record = {"text": "", "entities": [], "decoys": []}
        for position, piece in enumerate(re.split(r"[{}]", template.replace("\\n", "\n"))):
            start = len(record["text"])
            record["text"] += self.makers()[piece]() if position % 2 else piece
            if position % 2:
                label = {
                    "type": piece.replace("INFLECTED", "PERSON"),
                    "start": start,
                    "end": len(record["text"]),
                }
                record["entities" if piece.isupper() else "decoys"].append(label)
        return record

    def makers(self) -> dict[str, Callable[[], str]]:
        pick, home = self.random.choice, self.fakers[self.random.choice(HOME[self.language])]
        return {
            "PERSON": lambda: self.person(home),
            "INFLECTED": lambda: pick(POLISH_INSTRUMENTAL.split("|")).strip(),
            "EMAIL": lambda: pick([home.email, home.company_email, home.free_email])(),
            "PHONE": lambda: next(n for n in iter(home.phone_number, "") if len(n) > 9 and n[:2] != "00"),
            "IBAN": lambda: self.spaced(pick([home, self.fakers["de_DE"], self.fakers["fr_FR"]]).iban()),
            "CARD": lambda: self.spaced(home.credit_card_number(pick(["visa16", "mastercard", "discover"]))),
            "PESEL": self.fakers["pl_PL"].pesel,
            "TCKN": self.fakers["tr_TR"].ssn,
            "SSN": self.fakers["en_US"].ssn,
            "DOB": lambda: home.date(pick(["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y"]), end_datetime=10**9),
            "ADDRESS": lambda: self.street(home),
            "record": lambda: home.bothify(
                pick(["ZAM-####", "INV/2026/#####", "ORD-#########", "??#?##"])
            ).upper(),
            "date": lambda: home.date(
                pick(["%Y-%m-%d", "%d.%m.%Y", "%Y-%m-%d %H:%M:%S"]), end_datetime=18 * 10**8
            ),
            "amount": lambda: f"{self.random.uniform(1, 10**7):,.2f} EUR".replace(",", pick(", ")),
            "uuid": lambda: str(uuid.UUID(int=self.random.getrandbits(128), version=4)),
            "epoch": lambda: str(self.random.randrange(17 * 10**8, 18 * 10**8) * pick([1, 1001, 10**6 + 1])),
            "version": lambda: home.numerify("%.%#.#"),
            "digits": lambda: home.numerify("%" + "#" * self.random.randrange(5, 14)),
            "thing": lambda: pick(THINGS.split("|")),
        }

    def person(self, home: Faker) -> str:
        if self.unlisted:
            pools = (
                [n for n in names.split() if not self.is_listed(n)] for names in (OTHER_GIVEN, OTHER_SURNAMES)
            )
            return " ".join(map(self.random.choice, pools))
        faker = self.random.choice([home, self.fakers[self.random.choice(ABROAD.split())]])
        return f"{faker.first_name()} {faker.last_name()}"

    @staticmethod
    def is_listed(name: str) -> bool:
        return any("GIVEN" in flag.name or "SURNAME" in flag.name for flag in look_up(fold(name).lower()))

    def spaced(self, number: str) -> str:
        groups = re.findall(".{1,4}", number)
        return self.random.choice([number, " ".join(groups), " ".join(groups).lower()])

    def street(self, home: Faker) -> str:
        number, pick = self.random.randrange(1, 200), self.random.choice
        if self.language == "pl":
            return (
                f"{home.street_prefix_short()} {home.street_name()} {number}, {home.postcode()} {home.city()}"
            )
        if self.language == "tr":
            return f"{home.first_name()} Mah. {home.last_name()} {pick(['Sokak', 'Cad.'])} No: {number}"
        suffix = pick(["Street", "Road", "Ave", "Lane", "Close", home.street_suffix()])
        return f"{number} {home.last_name()} {suffix}"


def generate(language: str, count: int, seed: int, *, unlisted: bool = False) -> Iterator[dict]:
    writer = Writer(language, seed, unlisted=unlisted)
    return (writer.record() for _ in range(count))
