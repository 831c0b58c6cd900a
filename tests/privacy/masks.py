"""Masks a value as the pipeline does: scan, learn, mask."""

import json

from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.settings import Privacy
from backtrail.trace.values import snapshot

MASKER = Masker(b"test", Privacy())


def scanned(value, memory, masker=MASKER, keys=()):
    scan = masker.scan(snapshot(value)[0], keys)
    memory.learn(scan)
    return scan


def masked(value, memory=None, masker=MASKER, keys=()):
    memory = memory or KnownValues()
    return json.loads(masker.mask(scanned(value, memory, masker, keys), memory).json)


def sealed(value, memory=None, masker=MASKER):
    memory = memory or KnownValues()
    return json.loads(masker.sealable(scanned(value, memory, masker), memory))


def outline(value):
    """With `<email>` for each `<email:7c02a91f3b>`."""
    return json.loads(PSEUDONYM.sub(r"<\1>", json.dumps(value)))


def kinds(value, *arguments, **options):
    return outline(masked(value, *arguments, **options))


def is_found_by(raw, value):
    memory = KnownValues()
    handles = MASKER.mask(scanned(value, memory), memory).handles
    return any(handle.startswith(start) for handle in handles for start in MASKER.handles.of_typed(raw))
