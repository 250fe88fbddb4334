"""The socket, TLS and uvicorn, with the bounds on time that uvicorn lacks."""

import asyncio
import math
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from embedgauge.errors import ConfigError
from embedgauge.server.admission import Queue
from embedgauge.server.settings import Settings

# Longer than clients and load balancers keep an idle connection, so that they close it first.
IDLE_SECONDS = 75
_GOODBYE_SECONDS = 2
_MAX_HEAD_BYTES = 1 << 16


class BoundedProtocol(HttpToolsProtocol):
    """Closes a connection whose next request's headers take too long, or never end."""

    _closer: asyncio.TimerHandle
    _head_bytes: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._closer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too long.")

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        self._restart_closer()
        super().on_response_complete()

    def shutdown(self) -> None:
        # Closing TLS waits for the client's goodbye, which an idle one never sends.
        self.timeout_keep_alive = _GOODBYE_SECONDS
        self._restart_closer()
        super().shutdown()

    def _restart_closer(self) -> None:
        self._closer.cancel()
        self._closer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()


class DrainingServer(uvicorn.Server):
    """Answers what is still running at the end of the drain, where uvicorn would just cancel it."""

    def __init__(self, app: ASGIApp, queue: Queue, settings: Settings) -> None:
        super().__init__(_load_config(app, settings))
        self._queue, self._drain_timeout = queue, settings.drain_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._queue.drain(self._drain_timeout)
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # IPv4 first, which is where most clients look for localhost.
        family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise ConfigError(
            f"cannot listen on {host}:{port}: {reason.partition(' (')[0]}; "
            "choose another --host or --port"
        ) from None


def _load_config(app: ASGIApp, settings: Settings) -> uvicorn.Config:
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise ConfigError("--ssl-keyfile needs --ssl-certfile")
    tls: dict[str, Any] = settings.model_dump(include={"ssl_certfile", "ssl_keyfile"})
    config = uvicorn.Config(
        app,
        http=BoundedProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=math.ceil(settings.drain_timeout) + 2,
        **tls,
    )
    try:
        config.load()
    except OSError as error:
        files = " and ".join(str(path) for path in tls.values() if path)
        raise ConfigError(
            f"{files}: not a PEM certificate with its key ({error.strerror})"
        ) from None
    return config
