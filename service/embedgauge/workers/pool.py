"""The front's pool of workers, over either transport."""

import asyncio
from dataclasses import astuple, dataclass, replace
from importlib.util import find_spec

from embedgauge.errors import DeviceError, WorkerLostError
from embedgauge.jobs.job import FetchBaseline, Job, Outcome
from embedgauge.workers.config import PoolConfig
from embedgauge.workers.distributed import DistributedSweep
from embedgauge.workers.link import LinkError, Transport
from embedgauge.workers.local import LocalTransport
from embedgauge.workers.messages import FindBaseline, Question, RunJob, Split
from embedgauge.workers.scheduler import Scheduler
from embedgauge.workers.slot import Slot, WorkerStatus


@dataclass(frozen=True)
class PoolStatus:
    workers: tuple[WorkerStatus, ...]
    waiting_jobs: int
    restarts: int

    @property
    def ready(self) -> bool:
        return any(worker.ready for worker in self.workers)


_SURVEY_SECONDS = 1
# Stopping a job is far cheaper than a new worker, but it must really stop.
_GRACE_SECONDS = 2


class Pool:
    def __init__(self, transport: Transport, fetch_baseline: FetchBaseline) -> None:
        self._transport, self._fetch_baseline = transport, fetch_baseline
        self._scheduler = Scheduler()
        self._restarts = 0
        self._background: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Returns without waiting for the workers to warm up."""
        await self._resize()
        self._background.add(asyncio.create_task(self._keep_sized()))

    async def run(self, job: Job) -> Outcome:
        """Waits for a worker and runs the job, or raises an `EmbedgaugeError`.

        Cancelling the call drops a waiting job and really stops a running one: that is how the
        front applies its deadline.
        """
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
        sweep: DistributedSweep | None = None
        digest: str | None = None

        async def answer(question: Question) -> object:
            nonlocal sweep, digest
            if isinstance(question, FindBaseline):
                found = await asyncio.to_thread(self._fetch_baseline, *astuple(question))
                digest = found and found[0]
                return found
            if isinstance(question, Split):
                sweep = DistributedSweep(question, self._scheduler)
            assert sweep is not None
            return await sweep.next_share()

        worker = await (self._scheduler.lease_after_loss() if again else self._scheduler.lease())
        try:
            ready = len(self._scheduler.ready_workers())
            outcome: Outcome = await worker.perform(RunJob(job, ready), answer)
            return replace(outcome, baseline_digest=digest)
        finally:
            if sweep:
                sweep.close()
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


def create_pool(config: PoolConfig, fetch_baseline: FetchBaseline) -> Pool:
    """Blocks while it looks for the devices, and raises DeviceError if they are not there."""
    if config.ray is None:
        return Pool(LocalTransport(config), fetch_baseline)
    if find_spec("ray") is None:
        raise DeviceError("--ray needs Ray; install embedgauge with its extra `ray`")
    from embedgauge.workers.cluster import RayTransport

    return Pool(RayTransport(config, config.ray), fetch_baseline)
