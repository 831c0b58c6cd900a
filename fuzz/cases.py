"""Fuzzes case files and stand-ins: python -m fuzz.cases -max_total_time=30"""

import sys

import atheris

with atheris.instrument_imports(include=["backtrail.evals"]):
    from backtrail.errors import BacktrailError
    from backtrail.evals.anonymize.anonymizer import Anonymizer
    from backtrail.evals.case import Case
    from backtrail.evals.files import format_case, parse_case
    from backtrail.evals.recordings import recording_of
    from backtrail.privacy.masker import Masker
    from backtrail.settings import Privacy
    from backtrail.trace.values import encode

HEAD = b"backtrail_case: 1\nagent: a\n"
OPENINGS = (
    b"",
    HEAD,
    HEAD + b"input: ",
    HEAD + b"at: ",
    HEAD + b"expect:\n result:\n - ",
    HEAD + b"tools:\n- name: a\n  ",
)
KEYS = ("full_name", "email", "phone", "iban", "card_number", "pesel", "nip", "dob", "address", "own")
MASKER = Masker(b"key", Privacy(keys=("own",)))


def check(data):
    """A file is read or refused with its name. Any text gets its stand-ins, and then reads back."""
    choice, rest = (data or b"\0")[0], data[1:]
    try:
        recording_of(parse_case(OPENINGS[choice % len(OPENINGS)] + rest, "f.yaml"))
    except BacktrailError as error:
        assert str(error).startswith("f.yaml")
    text = rest.decode(errors="replace")
    value = encode({KEYS[choice % len(KEYS)]: text, "nested": encode({"text": text}).decode()})
    anonymizer = Anonymizer(MASKER, b"key", "run")
    anonymizer.learn(value)
    anonymizer.finish_learning((), (), ())
    case = Case(backtrail_case=1, agent="a", input=[anonymizer.given(value), anonymizer.made(value), text])
    assert parse_case(format_case(case, []).encode(), "f.yaml") == case


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
