"""Notes losses in a file when they cannot be counted in the store, because the store is what failed."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from hashlib import blake2s
from pathlib import Path

import msgspec

from backtrail.trace.times import now


def note_losses(folder: Path, losses: Mapping[str, int]) -> None:
    line = msgspec.json.encode((now(), dict(losses))) + b"\n"
    for file in _places(folder):
        with suppress(OSError):
            if not file.is_symlink():
                with file.open("ab") as notes:
                    notes.write(line)
                return


def noted_losses(folder: Path, since: datetime | None = None) -> Counter[str]:
    total: Counter[str] = Counter()
    for file in _places(folder):
        with suppress(OSError):
            for line in file.read_bytes().splitlines():
                with suppress(msgspec.DecodeError):  # a full disk may have cut a line
                    at, losses = msgspec.json.decode(line, type=tuple[datetime, dict[str, int]])
                    total.update(losses if since is None or at >= since else {})
    return total


def _places(folder: Path) -> list[Path]:
    """Return the files to try. The second is for when the data folder is read-only or its disk is full."""
    name = blake2s(bytes(folder.resolve()), digest_size=8).hexdigest()
    return [folder / "losses.jsonl", Path(tempfile.gettempdir()) / f"backtrail-losses-{name}.jsonl"]
