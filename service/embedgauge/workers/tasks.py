"""What a worker does with a task. Of the pool's modules, only workers import this one."""

import math
from dataclasses import replace
from typing import Any, Protocol

import torch

from embedgauge.batch import Batch
from embedgauge.encoders.repository import ModelRepository
from embedgauge.errors import DeviceError, EmbedgaugeError
from embedgauge.evaluate.run import run_job
from embedgauge.evaluate.workbench import Workbench
from embedgauge.scores import engine
from embedgauge.scores.measurement import Measurement, Request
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
        self._split_vectors = config.split_vectors or _SPLIT_VECTORS[self._device.type]
        self._ready_workers = 1
        torch.set_num_threads(setup.threads)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # or torch also opens a context on the first GPU
        self_check(setup.device)
        self._bench = Workbench(
            device=setup.device,
            limits=config.limits,
            sensitivity=config.sensitivity,
            models=ModelRepository(config.models),
            find_baseline=lambda encoder, dataset: front.ask(FindBaseline(encoder, dataset)),
            measure=self._measure,
            progress=front.checkpoint,
        )

    def run(self, task: Task) -> object:
        if isinstance(task, RunShare):
            batch, request = self._front.fetch(task.sweep)
            # By value: what a worker publishes is lost with it.
            return to_frames(self._sweep_share(batch, request, task.index, task.count))
        self._ready_workers = task.ready_workers
        return run_job(replace(task.job, body=bytes(task.body)), self._bench)

    def as_error(self, fault: Exception) -> EmbedgaugeError:
        if isinstance(fault, EmbedgaugeError):
            return fault
        if isinstance(fault, MemoryError | torch.OutOfMemoryError):
            return DeviceError(f"{self._device} ran out of memory; send a smaller batch")
        return EmbedgaugeError(f"the worker met a {type(fault).__name__}; see the service's log")

    def device_works(self) -> bool:
        """A CUDA error can poison the context for good, and only a new process gets a new one."""
        try:
            self_check(self._bench.device)
        except Exception:
            return False
        return True

    def gpu_memory(self) -> int | None:
        return torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else None

    def _measure(self, batch: Batch, request: Request, device: str) -> Measurement:
        count = count_shares(
            batch.rows * batch.partitions, self._split_vectors, self._ready_workers
        )
        shares = self._sweep_together(batch, request, count) if count > 1 else []
        return engine.measure(
            batch, request, device, shares=shares, progress=self._front.checkpoint
        )

    def _sweep_together(self, batch: Batch, request: Request, count: int) -> list[engine.Share]:
        shares = {}
        answer = self._front.ask(
            Split(self._front.publish((replace(batch, ids=None), request)), count)
        )
        while isinstance(answer, int):
            shares[answer] = self._sweep_share(batch, request, answer, count)
            answer = self._front.ask(NextShare())
        shares |= {index: from_frames(parcel) for index, parcel in answer.items()}
        return [shares[index] for index in range(count)]

    def _sweep_share(self, batch: Batch, request: Request, index: int, count: int) -> engine.Share:
        return engine.sweep_share(
            batch, request, self._bench.device, index, count, progress=self._front.checkpoint
        )


def count_shares(vectors: int, split_vectors: int, workers: int) -> int:
    if workers < 2 or vectors < split_vectors:
        return 1
    # In units of the smallest sweep that is split. No share is made smaller than an eighth.
    work = (vectors / split_vectors) ** 2
    workers = min(workers, math.floor(8 * work))
    return workers * min(math.ceil(work / (4 * workers)), _MOST_SHARES_PER_WORKER)
