"""Group commit: changes that wait together share one transaction, off the event loop."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sqlalchemy as sa

from embedgauge.errors import StorageError
from embedgauge.storage.database import Database

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_GROUP = 256


@dataclass(frozen=True)
class _Change:
    make: Callable[[sa.Connection], Any]
    done: Future[Any] = field(default_factory=Future)


class Writer:
    """One thread writes, so the order holds. A change may be made again after a rollback."""

    def __init__(self, database: Database) -> None:
        self.failures = 0
        self._database = database
        self._waiting: deque[_Change] = deque()
        self._thread = ThreadPoolExecutor(1, "writer")

    def submit(self, make: Callable[[sa.Connection], _T]) -> Future[_T]:
        """It cannot be cancelled: a client that leaves must not take the write with it."""
        change = _Change(make)
        change.done.set_running_or_notify_cancel()
        self._waiting.append(change)
        self._thread.submit(self._write_group)
        return change.done

    def close(self) -> None:
        self._thread.shutdown()

    def _write_group(self) -> None:
        if group := self._take(_GROUP):
            self._write(group)

    def _take(self, most: int) -> list[_Change]:
        return [self._waiting.popleft() for _ in range(min(most, len(self._waiting)))]

    def _write(self, group: list[_Change]) -> None:
        try:
            with self._database.writing() as connection:
                results = [change.make(connection) for change in group]
        except StorageError as error:
            self.failures += 1
            logger.error("The state was not saved", extra={"detail": error.detail})
            # What came meanwhile has waited for the same database, and should not wait again.
            for change in [*group, *self._take(len(self._waiting))]:
                change.done.set_exception(StorageError(error.detail))
        except Exception as error:
            if len(group) == 1:
                group[0].done.set_exception(error)
            else:  # One change refused, and the others must not share its fate.
                for change in group:
                    self._write([change])
        else:
            for change, result in zip(group, results, strict=True):
                change.done.set_result(result)
