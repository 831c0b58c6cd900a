"""Fuzzes masking: python -m fuzz.masking -max_total_time=60

Whatever goes in, JSON comes out, an email address beside it is gone, and pseudonyms survive masking again.
"""

import json
import sys

import atheris

with atheris.instrument_imports(include=["backtrail.privacy"]):
    from backtrail.privacy.known_values import KnownValues
    from backtrail.privacy.masker import Masker
from backtrail.settings import Privacy
from backtrail.trace.values import snapshot

MASKER = Masker(b"fuzz", Privacy(keys=("badge",), patterns={"code": r"q.?\d+"}, allow_keys=("helpdesk",)))
EMAIL = "canary@example.org"
# Random bytes would take long to spell a key or a checksum.
WORDS = r"""
    email name first_name address phone token dob card badge helpdesk customer Anna Kowalska Łódź 王伟 Mr
    90071523179 PL61109010140000071219812874 4111111111111111 +48510070905 (212) 555-0187 1990-04-05 a@b.pl
    sk-abc123def456 Bearer ://u:p@ ul. Street \u0040 \ud83d %40 %C5%82 &quot; \x41 true null q1 -1.5e7
    <email:0123456789> /home/a C:\ db.internal -----BEGIN
"""
PIECES = [*WORDS.split(), *"\"'\\{}[](),:=|;.-/ \n\t\x01\f\u0301", ": ", '":"', '\\"', " PRIVATE KEY-----"]


def text(data: atheris.FuzzedDataProvider) -> str:
    picks = data.ConsumeIntListInRange(data.ConsumeIntInRange(0, 12), -5, len(PIECES) - 1)
    return "".join(PIECES[pick] if pick >= 0 else data.ConsumeUnicode(2) for pick in picks)


def value(data: atheris.FuzzedDataProvider, depth: int = 0) -> object:
    parts = range(data.ConsumeIntInRange(0, 3))
    match data.ConsumeIntInRange(0, 6 if depth < 4 else 2):
        case 0 | 1:
            return text(data)
        case 2:
            return data.PickValueInList([90071523179, -4111111111111111, 510070905.5, 1e30, 42, True, None])
        case 3:
            return [value(data, depth + 1) for _ in parts]
        case 4:
            return {data.PickValueInList(PIECES): value(data, depth + 1) for _ in parts}
        case 5:
            return json.dumps(value(data, depth + 1))
    return repr(value(data, depth + 1))


def check(raw: bytes) -> None:
    data = atheris.FuzzedDataProvider(raw)
    memory = KnownValues()
    scan = MASKER.scan(snapshot([value(data), EMAIL])[0])
    memory.learn(scan)
    if data.ConsumeBool():
        memory.add_sensitive([text(data)])
        memory.withhold(snapshot(value(data))[0])
    masked = MASKER.mask(scan, memory).json
    assert EMAIL not in json.loads(masked), masked
    json.loads(MASKER.sealable(scan, memory))
    again = MASKER.mask(MASKER.scan(masked), memory).json
    assert json.loads(again)[-1] == json.loads(masked)[-1], (masked, again)
    message = text(data)
    MASKER.error_text(message, memory)
    MASKER.identity(message, memory)
    MASKER.handles(message)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
