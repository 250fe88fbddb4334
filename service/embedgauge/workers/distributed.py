"""One large sweep, shared between the worker that has its job and any that are idle."""

import asyncio
from collections import deque

from embedgauge.errors import EmbedgaugeError
from embedgauge.workers.link import LinkError
from embedgauge.workers.messages import Parcel, RunShare, Split
from embedgauge.workers.scheduler import Scheduler
from embedgauge.workers.worker import log

# A share that keeps failing elsewhere is left to the job's own worker, whose error is the reply.
_MOST_FAILURES = 3
# Longer than a job's: a helper that is slow to stop has done nothing to be killed for.
_GRACE_SECONDS = 10


class DistributedSweep:
    """Every share is waiting, with the job's own worker, with a helper, or done."""

    def __init__(self, split: Split, scheduler: Scheduler) -> None:
        self._split, self._scheduler = split, scheduler
        self._waiting = deque(range(split.count))
        self._with_helpers = 0
        self._done: dict[int, Parcel] = {}
        self._failures = 0
        self._changed = asyncio.Event()
        self._helpers: set[asyncio.Task[None]] = set()
        for _ in range(split.count - 1):
            self._recruit()

    async def next_share(self) -> int | dict[int, Parcel]:
        """For the job's own worker: a share to do or, once none is left, the helpers' results."""
        while self._with_helpers and not self._waiting:
            self._changed.clear()
            await self._changed.wait()
        if self._waiting:
            return self._waiting.popleft()
        self.close()
        return self._done

    def close(self) -> None:
        self._failures = _MOST_FAILURES
        for helper in self._helpers:
            helper.cancel()

    def _recruit(self) -> None:
        if self._failures < _MOST_FAILURES:
            helper = asyncio.create_task(self._help())
            self._helpers.add(helper)
            helper.add_done_callback(self._helpers.discard)

    async def _help(self) -> None:
        worker = await self._scheduler.borrow()
        if not self._waiting:
            self._scheduler.release(worker, _GRACE_SECONDS)
            return
        index = self._waiting.popleft()
        self._with_helpers += 1
        try:
            task = RunShare(self._split.work, index, self._split.count)
            self._done[index] = await worker.perform(task)
        except (LinkError, EmbedgaugeError) as error:
            log.warning("A share of a large batch will be done again: %s", error)
            self._failures += 1
        finally:
            self._with_helpers -= 1
            if index not in self._done:
                self._waiting.append(index)
                self._recruit()
            self._changed.set()
            self._scheduler.release(worker, _GRACE_SECONDS)
