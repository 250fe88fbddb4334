"""The bound on admitted batches, in number, in bytes and in time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from embedgauge.errors import DeadlineError, QueueFullError, ShuttingDownError, TooLargeError


@dataclass(eq=False)
class Place:
    """One batch's share of the queue, from before its first byte until its answer."""

    timeout: asyncio.Timeout
    size: int = 0


class Queue:
    def __init__(self, max_jobs: int, max_bytes: int, deadline: float) -> None:
        self.max_jobs = max_jobs
        self.max_bytes = max_bytes
        self.bytes = 0
        self.draining = False
        self._deadline = deadline
        self._places: set[Place] = set()

    @property
    def jobs(self) -> int:
        return len(self._places)

    @asynccontextmanager
    async def admit(self, size: int) -> AsyncIterator[Place]:
        """Holds a place for the block, and cancels the block at the deadline."""
        if self.draining:
            raise _shutting_down()
        due = asyncio.get_running_loop().time() + self._deadline
        place = Place(asyncio.timeout_at(due))
        if self.jobs >= self.max_jobs:
            raise QueueFullError(f"{self.jobs:,} batches are in the queue; try again shortly")
        self.grow(place, size)
        self._places.add(place)
        try:
            async with place.timeout:
                yield place
        except TimeoutError:
            if not place.timeout.expired():
                raise
            if place.timeout.when() != due:
                raise _shutting_down() from None
            raise DeadlineError(
                f"the batch was not done within {self._deadline:g} s; "
                "send fewer rows, or raise --deadline"
            ) from None
        finally:
            self._places.remove(place)
            self.bytes -= place.size

    def grow(self, place: Place, size: int) -> None:
        """Makes the place hold at least `size` bytes. A chunked upload grows as it arrives."""
        extra = max(size - place.size, 0)
        if size > self.max_bytes:
            raise TooLargeError(
                f"the body is larger than the whole queue's {self.max_bytes:,} bytes; "
                "send smaller batches, or raise --max-queue-bytes"
            )
        if self.bytes + extra > self.max_bytes:
            raise QueueFullError(f"the queue holds {self.bytes:,} bytes; try again shortly")
        self.bytes += extra
        place.size += extra

    def drain(self, seconds: float) -> None:
        """Admits nothing more, and gives what is admitted that long at most."""
        self.draining = True
        end = asyncio.get_running_loop().time() + seconds
        for timeout in (place.timeout for place in self._places):
            if not timeout.expired():
                timeout.reschedule(min(timeout.when() or end, end))


def _shutting_down() -> ShuttingDownError:
    return ShuttingDownError("the service is stopping and did not score this batch; send it again")
