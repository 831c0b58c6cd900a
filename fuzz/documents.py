"""JSON made from a fuzzer's bytes, out of the words that the code under test looks for."""

import ast
import json
from pathlib import Path

import backtrail

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    7,
    2**64,
    10**400,
    0.5,
    1e300,
    float("nan"),
    "",
    "\ud83d",
    "ab" * 8,
    "ab" * 16,
]


def words_in(*patterns):
    """Every short string in the package's modules that fit these patterns."""
    files = [file for pattern in patterns for file in Path(backtrail.__file__).parent.glob(pattern)]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return sorted(word for word in strings if len(word) < 60 and " " not in word)


def word(source, words):
    chosen = source.PickValueInList(words)
    if chosen.endswith(".") and source.remaining_bytes():
        return chosen + source.PickValueInList(["", "0.", "1."]) + word(source, words)
    return chosen


def document(source, words, depth=5):
    shape = source.ConsumeIntInRange(0, 5 if depth else 2)
    if shape == 0:
        return source.PickValueInList(ODD_VALUES)
    if shape == 1:
        return word(source, words)
    if shape == 2:
        return source.ConsumeUnicode(12)
    if shape == 3:
        return json.dumps(document(source, words, depth - 1))
    if shape == 4:
        return [document(source, words, depth - 1) for _ in range(source.ConsumeIntInRange(0, 3))]
    return members(source, words, depth - 1)


def members(source, words, depth=4):
    return {
        word(source, words): document(source, words, depth) for _ in range(source.ConsumeIntInRange(0, 7))
    }
