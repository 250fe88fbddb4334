"""What the HTTP front needs of a pool of workers."""

from dataclasses import dataclass
from typing import Protocol

from embedgauge.jobs.job import Job, Outcome


@dataclass(frozen=True)
class WorkerStatus:
    device: str
    ready: bool
    busy: bool
    gpu_memory_bytes: int | None = None


@dataclass(frozen=True)
class PoolStatus:
    workers: tuple[WorkerStatus, ...]
    waiting_jobs: int
    restarts: int

    @property
    def ready(self) -> bool:
        return any(worker.ready for worker in self.workers)


class Pool(Protocol):
    async def start(self) -> None:
        """Starts the workers and returns without waiting for them to warm up."""

    async def run(self, job: Job) -> Outcome:
        """Waits for a worker and runs the job, or raises an `EmbedgaugeError`.

        Cancelling the call drops a waiting job and really stops a running one: that is how the
        front applies its deadline.
        """

    def status(self) -> PoolStatus: ...

    async def close(self) -> None:
        """Stops every worker, within a bound."""
