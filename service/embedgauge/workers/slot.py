"""Keeps one place in the pool filled."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from embedgauge.workers.config import Setup
from embedgauge.workers.link import Link, LinkError, Transport
from embedgauge.workers.messages import Failed
from embedgauge.workers.worker import Worker, log

_START_SECONDS = 300
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30


@dataclass(frozen=True)
class WorkerStatus:
    device: str
    ready: bool
    busy: bool
    gpu_memory_bytes: int | None = None


class Slot:
    def __init__(
        self,
        setup: Setup,
        transport: Transport,
        on_change: Callable[[], None],
        on_restart: Callable[[], None],
    ) -> None:
        self._setup, self._transport = setup, transport
        self._on_change, self._on_restart = on_change, on_restart
        self._worker: Worker | None = None
        # Why the latest attempt to start failed.
        self.trouble: str | None = None
        self.keeper = asyncio.create_task(self._keep_filled())

    @property
    def worker(self) -> Worker | None:
        """The worker, while it is warm and well."""
        return self._worker if self._worker and not self._worker.exit_reason else None

    def status(self) -> WorkerStatus:
        if worker := self.worker:
            return WorkerStatus(self._setup.device, True, worker.busy, worker.gpu_memory)
        return WorkerStatus(self._setup.device, ready=False, busy=False)

    async def _keep_filled(self) -> None:
        device, pause = self._setup.device, _FIRST_PAUSE_SECONDS
        while True:
            try:
                exit_reason = await self._live_one_life()
            except LinkError as error:
                log.error("A worker on %s cannot start: %s. Next try in %g s", device, error, pause)
                self.trouble = str(error)
                self._on_change()
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                log.warning("Replacing a worker on %s: %s", device, exit_reason)
                pause = _FIRST_PAUSE_SECONDS
            self._on_restart()

    async def _live_one_life(self) -> str | None:
        link = await self._transport.launch(self._setup)
        try:
            await self._warm_up(link)
            log.info("A worker is ready on %s", self._setup.device)
            self._worker, self.trouble = Worker(link), None
            self._on_change()
            await self._worker.watch(self._setup.config.worker_timeout)
            return self._worker.exit_reason
        finally:
            self._worker = None
            link.kill()
            await link.close()

    async def _warm_up(self, link: Link) -> None:
        try:
            async with asyncio.timeout(_START_SECONDS):
                reply = await link.exchange(self._setup)
        except TimeoutError:
            raise LinkError(f"it was not ready after {_START_SECONDS} s") from None
        if isinstance(reply, Failed):
            raise LinkError(reply.error.detail)
