"""Runs the server: it listens, serves, and finishes open requests on SIGTERM or Ctrl+C."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec

import uvicorn
from starlette.routing import BaseRoute
from starlette.types import ASGIApp

from backtrail import malloc
from backtrail.api.tokens import grants
from backtrail.errors import BacktrailError
from backtrail.extras import needing_extra
from backtrail.folders import create_private_folder
from backtrail.server.app import create_app
from backtrail.server.background import background_jobs
from backtrail.server.backpressure import UploadLimiter
from backtrail.server.capacity import usable_processes
from backtrail.server.masking_pool import MaskingPool
from backtrail.server.masking_process import tune_for_uploads
from backtrail.server.site import Site, is_loopback
from backtrail.workspace import DEFAULT_PORT, Workspace

DRAIN_SECONDS = 20
DEFAULT_GRPC_PORT = 4317


def serve(
    workspace: Workspace,
    host: str,
    port: int,
    other_names: Sequence[str],
    announce: Callable[[Site, str | None], None],
    extra_routes: Sequence[BaseRoute] = (),
    grpc_port: int | None = None,
    processes: int | None = None,
) -> None:
    """Returns once it has drained. `announce` gets the site and the gRPC address when both listen."""
    if not is_loopback(host) and not (workspace.settings.auth or grants(workspace)):
        raise BacktrailError(
            f"Listening on {host} would let other machines in, and no token exists yet. "
            "Make one first: backtrail token create NAME --role admin"
        )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    malloc.share_between_threads()
    malloc.release_large_blocks()
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        site = Site(host, listener.getsockname()[1], workspace.settings.public_url, tuple(other_names))
        pool = stack.enter_context(closing(MaskingPool(workspace, processes or usable_processes())))
        limiter = stack.enter_context(closing(UploadLimiter(pool.size)))
        app = create_app(workspace, site, limiter, pool, extra_routes)
        server = uvicorn.Server(
            uvicorn.Config(
                app,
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
        loop = stack.enter_context(asyncio.Runner())
        grpc_address = _start_grpc(app, limiter, site, grpc_port, loop, stack)
        create_private_folder(workspace.address_file.parent)
        workspace.address_file.write_text(site.url)
        stack.callback(workspace.address_file.unlink, missing_ok=True)
        stack.enter_context(background_jobs(workspace, pool, busy=lambda: limiter.held > 0))
        announce(site, grpc_address)
        tune_for_uploads()
        # A read gives up the GIL at each query, and beside an upload would wait 5 ms to get it back.
        sys.setswitchinterval(0.001)
        loop.run(server.serve([listener]))


def _start_grpc(
    app: ASGIApp, limiter: UploadLimiter, site: Site, port: int | None, loop: asyncio.Runner, stack: ExitStack
) -> str | None:
    """Listen for gRPC on `port`. Without one, use the standard port if HTTP does and the extra is there."""
    if port is None and not (site.port == DEFAULT_PORT and find_spec("grpc")):
        return None
    with needing_extra("grpc"):
        from backtrail.server.grpc import GrpcServer
    server = GrpcServer(app, limiter)
    try:
        address = loop.run(server.start(site.host, DEFAULT_GRPC_PORT if port is None else port))
    except BacktrailError as error:
        if port is not None:
            raise
        logging.getLogger("backtrail.server").warning("%s", error)
        return None
    stack.callback(lambda: loop.run(server.stop(DRAIN_SECONDS)))
    return address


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
