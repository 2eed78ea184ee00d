"""Serve flows over HTTP until the process is interrupted, or a flow halts."""

import contextlib
import errno
import gc
import logging
import socket
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from flowrt.errors import UsageError
from flowrt.flow import Flow
from flowrt.server import logs
from flowrt.server.access import TOKEN_VARIABLE, Access, Allowed, is_loopback, load_tokens
from flowrt.server.app import make_app
from flowrt.server.connections import Connection
from flowrt.server.service import Served, Service
from flowrt.server.switching import Loaders, Switcher
from flowrt.spec.model import FlowSpec

log = logging.getLogger("flowrt.server")

DEFAULT_PORT = 45678
# How long an interrupted server waits for the requests that it has begun.
GRACE_SECONDS = 5
# Longer than the idle limits of common proxies, so that they close a connection first.
KEEP_ALIVE_SECONDS = 75


@dataclass(frozen=True)
class Settings:
    host: str
    port: int | None
    tokens: Path | None
    allow_host: tuple[str, ...]
    allow_origin: tuple[str, ...]
    queue: int
    timeout: float
    log_format: str


def serve(
    query: FlowSpec | None,
    index: FlowSpec | None,
    workspace: Path,
    settings: Settings,
    loaders: Loaders = lambda workspace: (),
) -> None:
    """`loaders` give the query flow of the workspace that takes over in a cut-over."""
    logs.set_up(as_json=settings.log_format == "json")
    tokens = load_tokens(settings.tokens)
    access = Access(tokens, Allowed(settings.allow_host, settings.allow_origin), settings.host)
    ports = [settings.port, *(spec.options.port_expose for spec in (index, query) if spec)]
    port = next((each for each in ports if each is not None), DEFAULT_PORT)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, port, bool(tokens)))

        def start(spec: FlowSpec) -> Served:
            flow = stack.enter_context(Flow(spec, workspace, lazy=True))
            flow.start(wait=False)
            return Served(flow, settings.queue)

        # The writer comes first, because it creates a workspace that does not exist yet.
        writes = start(index) if index else None
        service = Service(start(query) if query else None, writes, settings.timeout)
        config = uvicorn.Config(
            make_app(service, access, bool(tokens)),
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        # A full collection would otherwise walk every imported module in the middle of a query.
        gc.freeze()
        # A large write makes many objects and no cycles.
        gc.set_threshold(100_000)
        switcher = stack.enter_context(
            contextlib.closing(Switcher(service, loaders, settings.queue))
        )
        try:
            _Server(config, service, _url(listener), switcher).run([listener])
        finally:
            if writes and not service.error:
                writes.flow.finish()
        if service.error:
            raise service.error


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, service: Service, url: str, switcher: Switcher
    ) -> None:
        super().__init__(config)
        self._switcher = switcher
        self._service, self._url, self._announced = service, url, False

    async def on_tick(self, counter: int) -> bool:
        self._switcher.tick()
        if not self._announced and self._service.is_ready:
            self._announced = True
            only = "" if self._service.queries else " (writes only: there is no query flow)"
            log.info("serving on %s%s", self._url, only)
        return await super().on_tick(counter) or self._service.error is not None


def _listen(host: str, port: int, has_tokens: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or None, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE)
        # A name such as localhost has addresses of both kinds, and every client speaks IPv4.
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not has_tokens and not is_loopback(str(address[0])):
            raise UsageError(
                f"other machines can reach {host or address[0]}, so it needs an API token. "
                f"Set {TOKEN_VARIABLE}, or pass --tokens FILE."
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", 0) == errno.EADDRINUSE:
            raise UsageError(
                f"port {port} on {host} is in use. Choose another with --port; 0 picks a free one."
            ) from None
        raise UsageError(f"cannot listen on {host}:{port}: {error}") from None


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
