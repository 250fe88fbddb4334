"""Keeps the store in step with the series in memory, without blocking the event loop."""

import asyncio
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from pydantic import ValidationError

from embedgauge.errors import StorageError
from embedgauge.exporter.series import Series
from embedgauge.storage.store import SeriesKey, Store

logger = logging.getLogger(__name__)


class SeriesWriter:
    """One thread writes, so the order holds, and batches that end together share one write."""

    def __init__(self, store: Store) -> None:
        try:
            stored = store.load_series().items()
            self.series = {key: Series.model_validate_json(text) for key, text in stored}
        except ValidationError as error:
            raise StorageError(f"{store.folder} holds series that cannot be read") from error
        self.failures = 0
        self._store = store
        self._unsaved: set[SeriesKey] = set()
        self._writer = ThreadPoolExecutor(1, "journal")

    async def save(self, changed: Iterable[SeriesKey]) -> StorageError | None:
        """Returns once those keys of `series` are on disk, or with the reason why they are not."""
        self._unsaved.update(changed)
        # A client that leaves must not take the write with it.
        return await asyncio.shield(asyncio.wrap_future(self._writer.submit(self._write)))

    def close(self) -> None:
        self._writer.submit(self._write)
        self._writer.shutdown()

    def _write(self) -> StorageError | None:
        keys = [self._unsaved.pop() for _ in range(len(self._unsaved))]
        states = {key: state.model_dump_json() for key in keys if (state := self.series.get(key))}
        try:
            self._store.save_series(dict.fromkeys(keys) | states)
        except StorageError as error:
            self._unsaved.update(keys)
            self.failures += 1
            logger.error("The series were not saved", extra={"detail": error.detail})
            return error
        return None
