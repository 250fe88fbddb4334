"""The one implementation of `Pool`, over either transport."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pickle import PickleBuffer

from embedgauge.errors import WorkerLostError
from embedgauge.jobs.job import Job, Outcome
from embedgauge.workers.distributed import DistributedSweep
from embedgauge.workers.link import LinkError, Transport
from embedgauge.workers.messages import FindBaseline, Question, RunJob, Split
from embedgauge.workers.pool import PoolStatus
from embedgauge.workers.scheduler import Scheduler
from embedgauge.workers.slot import Slot

BaselineFinder = Callable[[str, str], bytes | None]

_SURVEY_SECONDS = 1
# Stopping a job is far cheaper than a new worker, but it must really stop.
_GRACE_SECONDS = 2


class Dispatcher:
    def __init__(self, transport: Transport, find_baseline: BaselineFinder) -> None:
        self._transport, self._find_baseline = transport, find_baseline
        self._scheduler = Scheduler()
        self._restarts = 0
        self._background: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        await self._resize()
        self._background.add(asyncio.create_task(self._keep_sized()))

    async def run(self, job: Job) -> Outcome:
        try:
            try:
                return await self._attempt(job, again=False)
            except LinkError as error:
                if not error.retry:
                    raise
            return await self._attempt(job, again=True)
        except LinkError as error:
            raise WorkerLostError(f"the worker was lost, as {error}; retry") from None

    def status(self) -> PoolStatus:
        workers = tuple(slot.status() for slot in self._scheduler.slots)
        return PoolStatus(workers, self._scheduler.waiting_jobs, self._restarts)

    async def close(self) -> None:
        self._scheduler.closed = True
        self._scheduler.dispatch()
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        await self._transport.close()

    async def _attempt(self, job: Job, *, again: bool) -> Outcome:
        spread: DistributedSweep | None = None

        async def answer(question: Question) -> object:
            nonlocal spread
            if isinstance(question, FindBaseline):
                return await asyncio.to_thread(
                    self._find_baseline, question.encoder, question.dataset
                )
            if isinstance(question, Split):
                spread = DistributedSweep(question, self._scheduler)
            assert spread is not None
            return await spread.next_share()

        worker = await (self._scheduler.lease_after_loss() if again else self._scheduler.lease())
        try:
            ready = len(self._scheduler.ready_workers())
            task = RunJob(replace(job, body=b""), PickleBuffer(job.body), ready)
            outcome: Outcome = await worker.perform(task, answer)
            return outcome
        finally:
            if spread:
                spread.close()
            self._scheduler.release(worker, _GRACE_SECONDS)

    async def _keep_sized(self) -> None:
        while True:
            await asyncio.sleep(_SURVEY_SECONDS)
            await self._resize()

    async def _resize(self) -> None:
        """Follows a cluster as nodes come and go. A worker that still answers is never dropped."""
        setups, slots = await self._transport.survey(), self._scheduler.slots
        for setup in setups[len(slots) :]:
            slot = Slot(setup, self._transport, self._scheduler.dispatch, self._count_restart)
            slots.append(slot)
            self._background.add(slot.keeper)
            slot.keeper.add_done_callback(self._background.discard)
        empty = [slot for slot in slots if not slot.worker]
        for slot in empty[: len(slots) - len(setups)]:
            slots.remove(slot)
            slot.keeper.cancel()
        self._scheduler.dispatch()

    def _count_restart(self) -> None:
        self._restarts += 1
