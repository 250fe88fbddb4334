"""A service from start to stop."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
from collections.abc import Mapping

from embedgauge.server.access import Tokens
from embedgauge.server.app import create_app
from embedgauge.server.listener import DrainingServer, listen
from embedgauge.server.logs import start_logging
from embedgauge.server.settings import Settings
from embedgauge.server.state import AppState, build_parts
from embedgauge.storage.store import Store

logger = logging.getLogger(__name__)


def serve(settings: Settings, environment: Mapping[str, str]) -> None:
    """Returns after SIGTERM or SIGINT, once the admitted batches are answered."""
    start_logging(settings.log_level)
    # Until there is something to drain, SIGTERM simply ends the start-up.
    signal.signal(signal.SIGTERM, _exit)
    with Store(settings.state).serving() as store:
        parts = build_parts(settings, store, environment)
        server = DrainingServer(create_app(parts), parts.queue, settings)
        # uvicorn raises each signal again as it ends, and the default handlers would not exit 0.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        with (
            listen(settings.host, settings.port) as listener,
            asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner,
        ):
            _announce(parts, listener)
            # A full collection over all that was imported would stall the event loop.
            gc.freeze()
            runner.run(_run(parts, server, listener))
    logger.info("Stopped")


def is_exposed(address: str, tokens: Tokens) -> bool:
    return not tokens and not ipaddress.ip_address(address).is_loopback


async def _run(parts: AppState, server: DrainingServer, listener: socket.socket) -> None:
    try:
        await parts.pool.start()
        async with parts.probes.running():
            await server.serve([listener])
    finally:
        await parts.pool.close()
        parts.monitor.journal.close()


def _announce(parts: AppState, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    scheme = "https" if parts.settings.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    logger.info("Listening", extra={"url": url, "state": parts.store.folder})
    if is_exposed(host, parts.tokens):
        logger.warning(
            "Listening beyond loopback with no token: anyone who can connect may score and "
            "change baselines; set EMBEDGAUGE_TOKEN and EMBEDGAUGE_ADMIN_TOKEN"
        )
    for broken in parts.models.list_models().broken:
        logger.warning("A model is broken", extra={"model": broken.name, "detail": broken.detail})


def _exit(number: int, frame: object) -> None:
    raise SystemExit(0)
