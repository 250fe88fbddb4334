"""A service from start to stop."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
from collections.abc import AsyncIterator, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

from embedgauge.server.access import Tokens
from embedgauge.server.app import create_app
from embedgauge.server.listener import DrainingServer, listen
from embedgauge.server.logs import start_logging
from embedgauge.server.settings import Settings
from embedgauge.server.state import AppState, build_state
from embedgauge.storage.store import Store

logger = logging.getLogger(__name__)

_THREADS = 64


def serve(settings: Settings, environment: Mapping[str, str]) -> None:
    """Returns after SIGTERM or SIGINT, once the admitted batches are answered."""
    start_logging(settings.log_level)
    # Until there is something to drain, SIGTERM simply ends the start-up.
    signal.signal(signal.SIGTERM, _exit)
    with Store(settings.state).serving() as store:
        state = build_state(settings, store, environment)
        server = DrainingServer(create_app(state), state.queue, settings)
        # uvicorn raises each signal again as it ends, and the default handlers would not exit 0.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        with (
            listen(settings.host, settings.port) as listener,
            asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner,
        ):
            _announce(state, listener)
            # A full collection over all that was imported would stall the event loop.
            gc.freeze()
            runner.run(_run(state, server, listener))
    logger.info("Stopped")


def is_exposed(address: str, tokens: Tokens) -> bool:
    return not tokens and not ipaddress.ip_address(address).is_loopback


async def _run(state: AppState, server: DrainingServer, listener: socket.socket) -> None:
    # By default there are a few for each core, and writes that wait for a lock would take them all.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    try:
        await state.pool.start()
        async with (
            _running(state.runs.keep_pruned()),
            _running(state.long_jobs.keep_tending()),
            _running(state.live.keep_scoring()),
            _running(state.live.keep_expiring()),
            state.probes.running(),
        ):
            await server.serve([listener])
    finally:
        await state.pool.close()
        state.monitor.close()


@asynccontextmanager
async def _running(loop: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(loop)
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def _announce(state: AppState, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    scheme = "https" if state.settings.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    # A count of 0 shows that a volume was lost, or that this is not the others' database.
    baselines = len(state.monitor.snapshot().baselines)
    logger.info("Listening", extra={"url": url, "state": state.store.name, "baselines": baselines})
    if is_exposed(host, state.tokens):
        logger.warning(
            "Listening beyond loopback with no token: anyone who can connect may score and "
            "change baselines; set EMBEDGAUGE_TOKEN and EMBEDGAUGE_ADMIN_TOKEN"
        )
    for broken in state.models.list_models().broken:
        logger.warning("A model is broken", extra={"model": broken.name, "detail": broken.detail})


def _exit(number: int, frame: object) -> None:
    raise SystemExit(0)
