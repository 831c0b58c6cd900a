"""Fuzzes the reading of tokens: python -m fuzz.tokens -max_total_time=30"""

import sys

import atheris

with atheris.instrument_imports(include=["backtrail", "base64"]):
    from backtrail.errors import BacktrailError
    from backtrail.privacy.keys import Keys
    from backtrail.privacy.tokens import Token, fingerprint, new_secret, parse_token

SECRET = new_secret()


def check(data):
    """Any text is read or refused with a message that does not quote it, and what is spelt reads back."""
    text = data.decode(errors="surrogateescape")
    fingerprint(text)
    for candidate in (text, SECRET + text, f"{SECRET}.{text}"):
        try:
            token = parse_token(candidate)
            assert candidate.strip().startswith(token.auth) and "." not in token.auth
            if token.keys:
                Keys.of_writer(token.keys)
        except BacktrailError as error:
            assert SECRET not in str(error)
    token = Token(SECRET, data[:2000] or None)
    assert parse_token(token.spelt()) == token


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
