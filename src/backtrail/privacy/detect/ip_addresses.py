"""Finds public IP addresses. Private, loopback and documentation addresses stay readable."""

import re
from ipaddress import ip_address

from backtrail.privacy.detect.match import Match

# Each starts with a literal, which `re` finds fastest.
_VERSION_4 = re.compile(r"\.\d{1,3}+\.\d{1,3}+\.\d{1,3}+(?![A-Za-z\d]|\.\d)", re.ASCII).finditer
_VERSION_6 = re.compile(
    r":(?<=(?<![0-9A-Fa-f])[23][0-9A-Fa-f]{3}:)(?>[0-9A-Fa-f]{0,4}+:){1,7}+[0-9A-Fa-f]{0,4}+"
).finditer
_FIRST_PART = re.compile(r"(?<![\d.])\d{1,3}$", re.ASCII).search
_AFTER_VERSION_WORD = re.compile(
    r"""(?:\bv|[A-Za-z]/|[a-z]-|[=<>~]= ?|"""
    r"""(?:version|build|release|firmware|section|oid)s?(?: is)?[\\"':= ]{1,8})$""",
    re.IGNORECASE,
).search
_AFTER_ADDRESS_WORD = re.compile(
    r"""(?://|(?:ip|ipv4|addr|address|host|client|peer|from|forwarded-for)(?: is)?[\\"':= ]{1,8})$""",
    re.IGNORECASE,
).search
_LARGEST_IN_A_VERSION = 31


def public_addresses(plain: str) -> list[Match]:
    if plain.count(".") < 3 and plain.count(":") < 2:
        return []
    spans = [(found.start() - 4, found.start() + len(found[0])) for found in _VERSION_6(plain)]
    for found in _VERSION_4(plain):
        first = _FIRST_PART(plain, max(found.start() - 4, 0), found.start())
        if first and not _is_a_version(plain, first.start(), found.end()):
            spans.append((first.start(), found.end()))
    return [Match(start, end, "ip", True) for start, end in spans if _is_public(plain[start:end])]


def _is_a_version(plain: str, start: int, end: int) -> bool:
    before = plain[max(start - 30, 0) : start]
    if _AFTER_ADDRESS_WORD(before):
        return False
    is_small = max(map(int, plain[start:end].split("."))) <= _LARGEST_IN_A_VERSION
    return is_small or bool(_AFTER_VERSION_WORD(before))


def _is_public(text: str) -> bool:
    try:
        address = ip_address(text)
    except ValueError:
        return False
    return address.is_global and not address.is_multicast
