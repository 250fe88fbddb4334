"""What the front and a worker say to each other, strictly in turns.

The front opens with a `Task`. The worker may ask any number of `Question`s, each of which the
front answers, and ends with `Done` or `Failed`. Answering with `Stop` abandons the task.

While a job takes long, its worker also sends a `Pause` now and then. Until the front ends that
with None, it may give the worker a small job, which runs beside the long one as a guest.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from embedgauge.errors import EmbedgaugeError
from embedgauge.jobs.job import Job

# Made and opened by workers. The front only passes it on, so it may hold what needs torch.
Parcel: TypeAlias = object


@dataclass(frozen=True, eq=False)
class RunJob:
    job: Job
    ready_workers: int


@dataclass(frozen=True, eq=False)
class RunShare:
    work: Parcel
    index: int
    count: int


@dataclass(frozen=True)
class FindBaseline:
    """Answered as by a `FetchBaseline`."""

    encoder: str
    dataset: str
    held: frozenset[str]


@dataclass(frozen=True, eq=False)
class Split:
    """Offers work to idle workers in `count` shares. Answered as `NextShare` is."""

    work: Parcel
    count: int


@dataclass(frozen=True)
class NextShare:
    """Answered with the index of a share to do or, once none is left, the others' by index."""


@dataclass(frozen=True)
class ReadSpool:
    """Answered with the next bytes of the job's upload, and with none at its end."""

    offset: int


@dataclass(frozen=True)
class Pause:
    progress: float


@dataclass(frozen=True)
class Stop:
    pass


@dataclass(frozen=True, eq=False)
class Done:
    # None from a guest that proved too large for one.
    value: Any


@dataclass(frozen=True, eq=False)
class Failed:
    error: EmbedgaugeError
    # For the log, where the fault is ours and not the request's.
    trace: str | None = None
    # The device no longer passes its check, so the worker must not be used again.
    broken: bool = False


Task: TypeAlias = RunJob | RunShare
Question: TypeAlias = FindBaseline | Split | NextShare | ReadSpool
