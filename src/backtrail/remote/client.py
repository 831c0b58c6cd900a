"""The way to a Backtrail server, for the outbox and for questions alike."""

import encodings.idna  # noqa: F401  Else the first connection imports it, which a fork could interrupt.
import os

import msgspec
import urllib3

from backtrail.errors import BacktrailError, Denied, StoreUnavailable, TooLarge
from backtrail.privacy.tokens import parse_token
from backtrail.remote.statuses import STATUSES

_ERRORS = {status: kind for kind, status in STATUSES.items()} | {401: Denied}
CONNECT_SECONDS = 3


class _ErrorBody(msgspec.Struct):
    message: str


class ServerClient:
    def __init__(self, url: str, token: str | None) -> None:
        self.url = url.rstrip("/")
        if not self.url.lower().startswith(("http://", "https://")):
            raise BacktrailError("BACKTRAIL_URL must start with http:// or https://.")
        self._headers = {"Authorization": f"Bearer {parse_token(token).auth}"} if token else {}
        self._pools: dict[int, urllib3.PoolManager] = {}

    @property
    def _pool(self) -> urllib3.PoolManager:
        """A forked child must not speak on its parent's sockets."""
        pid = os.getpid()
        # Without retries, no redirect is followed with the token.
        return self._pools.get(pid) or self._pools.setdefault(pid, urllib3.PoolManager(retries=False))

    def post(self, path: str, body: bytes, headers: dict[str, str], seconds: float) -> bytes:
        """Raises the error that the server raised. Anything that may pass is `StoreUnavailable`."""
        timeout = urllib3.Timeout(connect=CONNECT_SECONDS, read=seconds)
        try:
            response = self._pool.request(
                "POST", self.url + path, body=body, headers=self._headers | headers, timeout=timeout
            )
        except urllib3.exceptions.HTTPError as error:
            raise StoreUnavailable(
                f"The server at {self.url} is out of reach: {error.__cause__ or error}. "
                "Check that it runs, and BACKTRAIL_URL."
            ) from error
        if response.status != 200:
            raise self._error_in(response)
        return response.data

    def _error_in(self, response: urllib3.BaseHTTPResponse) -> BacktrailError:
        try:
            message = msgspec.json.decode(response.data, type=_ErrorBody).message
        except msgspec.DecodeError:
            kind = TooLarge if response.status == 413 else StoreUnavailable
            return kind(
                f"Something other than Backtrail answered {response.status} at {self.url}. "
                "Check BACKTRAIL_URL, and any proxy in front of the server."
            )
        return _ERRORS.get(response.status, StoreUnavailable)(message)

    def close(self) -> None:
        self._pool.clear()
