"""What a worker does with a task. Of the pool's modules, only workers import this one."""

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from embedgauge.encoders.repository import ModelRepository
from embedgauge.engine.compute import Compute, T, Work
from embedgauge.errors import DeviceError, EmbedgaugeError
from embedgauge.jobs.context import BaselineCache, JobContext
from embedgauge.jobs.operations import run_job
from embedgauge.scores.selfcheck import self_check
from embedgauge.workers.config import Setup
from embedgauge.workers.frames import from_frames, to_frames
from embedgauge.workers.messages import (
    FindBaseline,
    NextShare,
    Parcel,
    Question,
    RunShare,
    Split,
    Task,
)

# Below these, moving the vectors and preparing them again costs about what a split saves.
_SPLIT_VECTORS = {"cpu": 16_384, "cuda": 65_536}
# More shares lose less to a lost worker and let a new one join in, but each repeats the set-up.
_MOST_SHARES_PER_WORKER = 4


class Front(Protocol):
    def ask(self, question: Question) -> Any: ...
    def checkpoint(self, _progress: float = 0, /) -> None: ...
    def publish(self, value: object, /) -> Parcel: ...
    def fetch(self, parcel: Parcel, /) -> Any: ...


class Tasks:
    def __init__(self, setup: Setup, front: Front) -> None:
        config = setup.config
        self._front = front
        self._device = torch.device(setup.device)
        torch.set_num_threads(setup.threads)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # or torch also opens a context on the first GPU
        self_check(setup.device)
        self._compute = _Pooled(
            setup.device,
            front.checkpoint,
            front=front,
            split_vectors=config.split_vectors or _SPLIT_VECTORS[self._device.type],
        )
        self._context = JobContext(
            limits=config.limits,
            sensitivity=config.sensitivity,
            models=ModelRepository(config.models),
            find_baseline=BaselineCache(lambda *key: front.ask(FindBaseline(*key))).find,
        )

    def run(self, task: Task) -> object:
        if isinstance(task, RunShare):
            work = self._front.fetch(task.work)
            # By value: what a worker publishes is lost with it.
            return to_frames(work(self._compute, task.index, task.count))
        compute = replace(self._compute, ready_workers=task.ready_workers)
        outcome = run_job(task.job, replace(self._context, compute=compute))
        return replace(outcome, batch=None, candidate=None)

    def as_error(self, fault: Exception) -> EmbedgaugeError:
        if isinstance(fault, EmbedgaugeError):
            return fault
        if isinstance(fault, MemoryError | torch.OutOfMemoryError):
            return DeviceError(f"{self._device} ran out of memory; send a smaller batch")
        return EmbedgaugeError(f"the worker met a {type(fault).__name__}; see the service's log")

    def device_works(self) -> bool:
        """A CUDA error can poison the context for good, and only a new process gets a new one."""
        try:
            self_check(self._compute.device)
        except Exception:
            return False
        return True

    def gpu_memory(self) -> int | None:
        return torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else None


@dataclass(frozen=True, kw_only=True)
class _Pooled(Compute):
    front: Front
    split_vectors: int
    ready_workers: int = 1

    def count_shares(self, pairs: int) -> int:
        return count_shares(pairs, self.split_vectors, self.ready_workers)

    def run_shares(self, work: Work[T], count: int) -> list[T]:
        if count == 1:
            return super().run_shares(work, count)
        shares = {}
        answer = self.front.ask(Split(self.front.publish(work), count))
        while isinstance(answer, int):
            shares[answer] = work(self, answer, count)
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
