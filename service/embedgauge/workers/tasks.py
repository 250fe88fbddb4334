"""What a worker does with a task. Of the pool's modules, only workers import this one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import cast

import torch

from embedgauge.encoders.repository import ModelRepository
from embedgauge.engine.backends import backend_for
from embedgauge.engine.compute import Compute, T, Work
from embedgauge.errors import DeviceError, EmbedgaugeError, TooLargeError
from embedgauge.jobs.context import BaselineCache, JobContext
from embedgauge.jobs.job import Job, Outcome, Upload
from embedgauge.jobs.operations import run_job
from embedgauge.report.sketch import sketches_of, to_record
from embedgauge.scores.selfcheck import choose_backend, self_check
from embedgauge.workers.frames import from_frames, to_frames
from embedgauge.workers.protocol import (
    FindBaseline,
    NextShare,
    ReadSpool,
    Ready,
    RunShare,
    Setup,
    Split,
    Task,
)
from embedgauge.workers.runner import Attempt, Runner

# Below these, moving the vectors and preparing them again costs about what a split saves.
_SPLIT_VECTORS = {"cpu": 16_384, "cuda": 65_536}
# More shares lose less to a lost worker and let a new one join in, but each repeats the set-up.
_MOST_SHARES_PER_WORKER = 4


class Tasks:
    def __init__(self, setup: Setup, front: Runner) -> None:
        config = setup.config
        self._front = front
        self._device = torch.device(setup.device)
        torch.set_num_threads(setup.threads)
        gpu = None
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # or torch also opens a context on the first GPU
            gpu = str(torch.cuda.get_device_properties(self._device).uuid)
        reason = choose_backend(setup.device, config.backend)
        self_check(setup.device)
        self.ready = Ready(backend_for(self._device).name, reason, gpu)
        self._split_vectors = config.split_vectors or _SPLIT_VECTORS[self._device.type]
        self._sees_the_spool = config.ray is None
        self._context = JobContext(
            limits=config.limits,
            sensitivity=config.sensitivity,
            models=ModelRepository(config.models),
            find_baseline=BaselineCache(lambda *key: front.ask(FindBaseline(*key))).find,
        )

    def prepare_for_guests(self) -> None:
        """Both settings are the calling thread's own. The job that it runs beside has the cores."""
        torch.get_num_threads()  # A thread's first use of torch would reset what is set here.
        torch.set_num_threads(1)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def run(self, task: Task, attempt: Attempt) -> object:
        compute = _Pooled(
            str(self._device),
            attempt.checkpoint,
            front=self._front,
            attempt=attempt,
            split_vectors=self._split_vectors,
        )
        if isinstance(task, RunShare):
            work = self._front.fetch(task.work)
            # By value: what a worker publishes is lost with it.
            return to_frames(work(compute, task.index, task.count))
        compute = replace(compute, ready_workers=1 if attempt.guest else task.ready_workers)
        limits = task.job.limits or self._context.limits
        with self._within_reach(task.job) as job:
            outcome = run_job(job, replace(self._context, compute=compute, limits=limits))
            return replace(outcome, batch=None, candidate=None, record=_record(job, outcome))

    @contextmanager
    def _within_reach(self, job: Job) -> Iterator[Job]:
        """On another machine than the front's, a spooled upload is first copied, piece by piece."""
        if self._sees_the_spool or not (spooled := job.spooled):
            yield job
            return
        with NamedTemporaryFile(prefix="embedgauge-", suffix=spooled.suffix) as copy:
            try:
                while piece := self._front.ask(ReadSpool(copy.tell())):
                    copy.write(piece)
                copy.flush()
            except OSError as error:
                raise TooLargeError(
                    f"the worker cannot keep the upload ({error.strerror}); give its TMPDIR room"
                ) from None
            yield replace(job, data=replace(cast(Upload, job.data), content=Path(copy.name)))

    def as_error(self, fault: Exception) -> EmbedgaugeError:
        if isinstance(fault, EmbedgaugeError):
            return fault
        if isinstance(fault, MemoryError | torch.OutOfMemoryError):
            return DeviceError(f"{self._device} ran out of memory; send a smaller batch")
        return EmbedgaugeError(f"the worker met a {type(fault).__name__}; see the service's log")

    def device_works(self) -> bool:
        """A CUDA error can poison the context for good, and only a new process gets a new one."""
        try:
            self_check(str(self._device))
        except Exception:
            return False
        return True

    def gpu_memory(self) -> int | None:
        """The driver's count, since torch's own leaves out what onnxruntime holds."""
        if self._device.type != "cuda":
            return None
        try:
            free, total = torch.cuda.mem_get_info(self._device)
        except RuntimeError:
            return None  # A poisoned context, which the job in hand will report.
        return total - free


def _record(job: Job, outcome: Outcome) -> bytes | None:
    """What the run's report needs, where its explanation is kept too."""
    reply, options = outcome.reply, outcome.options
    if not (job.is_diagnosed(reply) or (job.diagnose and options.explain)):
        return None
    batches = outcome.batch, outcome.candidate
    return to_record(sketches_of(reply, *batches, normalize=options.normalize))


@dataclass(frozen=True, kw_only=True)
class _Pooled(Compute):
    front: Runner
    attempt: Attempt
    split_vectors: int
    ready_workers: int = 1

    def count_shares(self, pairs: int) -> int:
        self.attempt.before_sweep(pairs)
        return count_shares(pairs, self.split_vectors, self.ready_workers)

    def run_shares(self, work: Work[T], count: int) -> list[T]:
        if count == 1:
            return super().run_shares(work, count)
        shares = {}
        published = self.front.publish(work)
        answer = self.front.ask(Split(published, count))
        while isinstance(answer, int):
            # Shares go out in order, so about as many are done as went before this round.
            rounds, done = math.ceil(count / self.ready_workers), answer // self.ready_workers
            shares[answer] = work(self.part(done / rounds, (done + 1) / rounds), answer, count)
            answer = self.front.ask(NextShare())
        shares |= {index: from_frames(parcel) for index, parcel in answer.items()}
        return [shares[index] for index in range(count)]


def count_shares(pairs: int, split_vectors: int, workers: int) -> int:
    if workers < 2 or pairs < split_vectors**2:
        return 1
    # In units of the smallest sweep that is split. No share is made smaller than an eighth.
    work = pairs / split_vectors**2
    workers = min(workers, math.floor(8 * work))
    return workers * min(math.ceil(work / (4 * workers)), _MOST_SHARES_PER_WORKER)
