"""The server's process: listening, serving, and draining on SIGTERM or Ctrl+C."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import uvicorn
from starlette.routing import BaseRoute

from backtrail.api.tokens import grants
from backtrail.errors import BacktrailError
from backtrail.server.app import create_app
from backtrail.server.background import background_jobs
from backtrail.server.backpressure import UploadLimiter
from backtrail.server.site import Site, is_loopback
from backtrail.workspace import Workspace

DRAIN_SECONDS = 20


def serve(
    workspace: Workspace,
    host: str,
    port: int,
    other_names: Sequence[str],
    announce: Callable[[Site], None],
    extra_routes: Sequence[BaseRoute] = (),
) -> None:
    """Returns once it has drained. `announce` is called when connections are accepted."""
    if not is_loopback(host) and not grants(workspace):
        raise BacktrailError(
            f"Listening on {host} would let other machines in, and no token exists yet. "
            "Make one first: backtrail token create NAME --role admin"
        )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        site = Site(host, listener.getsockname()[1], workspace.settings.public_url, tuple(other_names))
        admission = stack.enter_context(closing(UploadLimiter()))
        server = uvicorn.Server(
            uvicorn.Config(
                create_app(workspace, site, admission, extra_routes),
                access_log=False,  # a query string may hold a raw value or a sign-in code
                log_config=None,
                server_header=False,
                proxy_headers=False,
                lifespan="off",
                ws="none",
                timeout_keep_alive=75,
                timeout_graceful_shutdown=DRAIN_SECONDS,
            )
        )
        # Uvicorn raises the signal again once it has drained, which would end us before the store is closed.
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        workspace.store.check()
        workspace.address_file.parent.mkdir(parents=True, exist_ok=True)
        workspace.address_file.write_text(site.url)
        stack.callback(workspace.address_file.unlink, missing_ok=True)
        announce(site)
        stack.enter_context(background_jobs(workspace, busy=lambda: admission.held > 0))
        # A request makes thousands of objects and hardly a cycle, so looking for cycles can be rare.
        gc.freeze()
        gc.set_threshold(50_000)
        # A read gives up the GIL at each query, and beside an upload would wait 5 ms to get it back.
        sys.setswitchinterval(0.001)
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except OSError as error:
        raise BacktrailError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another with --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which its connections inherit
    return listener
