"""The source's regular expressions mean the same on every Python that is supported."""

import ast
import re
from contextlib import suppress
from re import _parser as parser

import pytest

from tests.test_structure import SOURCE

SAFE_TO_REPEAT = {parser.ATOMIC_GROUP, parser.IN, parser.LITERAL, parser.NOT_LITERAL, parser.ANY}


def strings(code):
    """Yield each string, with a digit for each placeholder of an f-string."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "9" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            yield node.value


def repeats_a_plain_group(node):
    if isinstance(node, tuple) and node and node[0] is parser.POSSESSIVE_REPEAT:
        body = node[1][2]
        if len(body) != 1 or body[0][0] not in SAFE_TO_REPEAT:
            return True
    return isinstance(node, tuple | list | parser.SubPattern) and any(map(repeats_a_plain_group, node))


@pytest.mark.filterwarnings("ignore")  # about strings that are not meant as patterns
def test_a_group_that_is_repeated_possessively_is_atomic():
    """Before Python 3.11.5, `(?:ab?c)*+` keeps a part of the try that failed. `(?>ab?c)*+` does not."""
    found = []
    for path in sorted(SOURCE.rglob("*.py")):
        for text in strings(path.read_bytes()):
            with suppress(re.error):
                if "+" in str(text) and repeats_a_plain_group(parser.parse(text)):
                    found.append((path.name, text))
    assert found == []
