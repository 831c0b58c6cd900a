"""Tells a case from other YAML. Every pytest run loads this, so it imports nothing heavy."""

import re
from pathlib import Path

_HEAD_BYTES = 16384


def is_yaml(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def is_case(file: Path) -> bool:
    """Return whether the file is marked as a case. An unreadable file is not."""
    try:
        with file.open("rb") as opened:
            head = opened.read(_HEAD_BYTES).replace(b"\0", b"")  # so that UTF-16 shows the key too
    except OSError:
        return False
    return bool(re.search(rb"""(?i)(?:^|[\r\n])[\xbb\xbf\xef\xfe\xff]*["']?backtrail_case["']? *:""", head))
