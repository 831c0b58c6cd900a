"""Describes where the server listens, and which host names it answers to."""

import socket
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit


def _as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _as_address(host)
    return address.is_loopback if address else host == "localhost"


@dataclass(frozen=True)
class Site:
    host: str
    port: int
    public_url: str | None = None
    other_names: tuple[str, ...] = ()

    @cached_property
    def private(self) -> bool:
        """Whether only this machine can reach the server, so that sending traces needs no token."""
        return is_loopback(self.host) and not self.public_url and not self.other_names

    @cached_property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    @cached_property
    def _names(self) -> set[str]:
        own = () if is_loopback(self.host) else (self.host, socket.gethostname())
        public = urlsplit(self.public_url or "").hostname
        return {name.lower() for name in (*own, *self.other_names, public) if name}

    def answers_to(self, host_header: str) -> bool:
        """Return whether a host name was declared. Any other may point here by DNS rebinding."""
        try:
            host = urlsplit(f"//{host_header}").hostname or ""
        except ValueError:
            return False
        return is_loopback(host) or host in self._names or (not self.private and bool(_as_address(host)))

    def scheme_of(self, host_header: str) -> str:
        public = urlsplit(self.public_url or "")
        return public.scheme if public.netloc and public.netloc.lower() == host_header.lower() else "http"

    def is_own_origin(self, origin: str, host_header: str) -> bool:
        public = urlsplit(self.public_url or "")
        own = (f"http://{host_header}", f"https://{host_header}", f"{public.scheme}://{public.netloc}")
        return origin.lower() in map(str.lower, own)
