"""What outlives a process: baselines, each series' last state and probes' reference runs."""

import hashlib
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout
from platformdirs import user_data_path
from pydantic import ValidationError

from embedgauge.batch.limits import MIB
from embedgauge.errors import NotFoundError, StorageError, TooLargeError, quote
from embedgauge.storage.database import Database
from embedgauge.wire.verdict import BaselineInfo

MAX_BASELINES = 1_000
MAX_REFERENCES = 1_000
MAX_BASELINE_BYTES = 64 * MIB
MAX_REFERENCE_BYTES = 512 * MIB
_ONE_BASELINE = "baselines WHERE encoder = ? AND dataset = ?"

# Encoder, version and dataset.
SeriesKey = tuple[str, str, str]


class StoredBaseline(NamedTuple):
    digest: str
    payload: bytes


class Reference(NamedTuple):
    fingerprint: str
    payload: bytes


def default_folder() -> Path:
    return user_data_path("embedgauge", appauthor=False)


class Store:
    """Any number of threads and processes may use one folder. Every call blocks on the disk.

    A write has reached the disk when it returns, and changes nothing when it raises.
    """

    def __init__(self, folder: Path | str | None = None) -> None:
        self.folder = Path(folder or default_folder()).expanduser().absolute()
        self._database = Database(self.folder / "state.sqlite3")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def serving(self) -> Iterator[Self]:
        """Checks the file and keeps other servers off it, until the block or the process ends."""
        self._database.check()
        lock = FileLock(self.folder / "server.lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise StorageError(
                f"another server is using {self.folder}; stop it, or choose another --state"
            ) from None
        except OSError as error:
            raise StorageError(f"{lock.lock_file} cannot be locked: {error.strerror}") from error
        try:
            yield self
        finally:
            self.close()
            lock.release()

    def put_baseline(self, info: BaselineInfo, payload: bytes) -> None:
        """Adds or replaces the baseline of `info`'s encoder and dataset."""
        _check_size("baseline", payload, MAX_BASELINE_BYTES)
        row = (info.encoder, info.dataset, info.model_dump_json(), zlib.crc32(payload), payload)
        with self._database.writing() as connection:
            connection.execute("REPLACE INTO baselines VALUES (?, ?, ?, ?, ?)", row)
            _check_count(connection, "baselines", MAX_BASELINES)

    def baseline_digest(self, encoder: str, dataset: str) -> str | None:
        """Changes whenever any process sets the baseline. Does not read the payload."""
        rows = self._select(f"info, checksum FROM {_ONE_BASELINE}", encoder, dataset)
        return hashlib.sha256(repr(rows[0]).encode()).hexdigest() if rows else None

    def read_baseline(self, encoder: str, dataset: str) -> StoredBaseline | None:
        rows = self._select(f"info, checksum, payload FROM {_ONE_BASELINE}", encoder, dataset)
        if not rows:
            return None
        digest = hashlib.sha256(repr(rows[0][:2]).encode()).hexdigest()
        return StoredBaseline(digest, self._intact(*rows[0][1:]))

    def find_baseline(self, encoder: str, dataset: str) -> bytes | None:
        stored = self.read_baseline(encoder, dataset)
        return stored.payload if stored else None

    def list_baselines(self) -> list[BaselineInfo]:
        rows = self._select("info FROM baselines ORDER BY encoder, dataset")
        try:
            return [BaselineInfo.model_validate_json(info) for (info,) in rows]
        except ValidationError as error:
            raise self._database.error() from error

    def delete_baseline(self, encoder: str, dataset: str) -> None:
        if not self._delete(_ONE_BASELINE, [(encoder, dataset)]):
            raise NotFoundError(
                f"the encoder {quote(encoder)} has no baseline for the dataset {quote(dataset)}"
            )

    def save_series(self, states: Mapping[SeriesKey, str]) -> None:
        """Adds or replaces these series' states, in one transaction."""
        rows = [(*key, zlib.crc32(state.encode()), state) for key, state in states.items()]
        with self._database.writing() as connection:
            connection.executemany("REPLACE INTO series VALUES (?, ?, ?, ?, ?)", rows)

    def load_series(self) -> dict[SeriesKey, str]:
        rows = self._select("encoder, version, dataset, checksum, CAST(state AS BLOB) FROM series")
        return {
            (encoder, version, dataset): self._intact(checksum, state).decode()
            for encoder, version, dataset, checksum, state in rows
        }

    def delete_series(self, keys: Iterable[SeriesKey]) -> None:
        self._delete("series WHERE encoder = ? AND version = ? AND dataset = ?", keys)

    def put_reference(self, name: str, fingerprint: str, payload: bytes) -> None:
        """Adds or replaces the run that the probe `name` is compared with."""
        _check_size("reference run", payload, MAX_REFERENCE_BYTES)
        row = (name, fingerprint, zlib.crc32(payload), payload)
        with self._database.writing() as connection:
            connection.execute("REPLACE INTO probe_references VALUES (?, ?, ?, ?)", row)
            _check_count(connection, "probe_references", MAX_REFERENCES)

    def find_reference(self, name: str) -> Reference | None:
        rows = self._select(
            "fingerprint, checksum, payload FROM probe_references WHERE name = ?", name
        )
        return Reference(rows[0][0], self._intact(*rows[0][1:])) if rows else None

    def delete_reference(self, name: str) -> bool:
        """Whether there was one."""
        return self._delete("probe_references WHERE name = ?", [(name,)]) > 0

    def _select(self, query: str, *values: str) -> list[tuple[Any, ...]]:
        with self._database.reading() as connection:
            return connection.execute(f"SELECT {query}", values).fetchall()

    def _delete(self, query: str, keys: Iterable[tuple[str, ...]]) -> int:
        with self._database.writing() as connection:
            return connection.executemany(f"DELETE FROM {query}", keys).rowcount

    def _intact(self, checksum: int, stored: object) -> bytes:
        # SQLite checks its own structure, but not the values in it.
        if not isinstance(stored, bytes) or zlib.crc32(stored) != checksum:
            raise self._database.error()
        return stored


def _check_size(what: str, payload: bytes, limit: int) -> None:
    if len(payload) > limit:
        raise TooLargeError(
            f"the {what} takes {len(payload) / MIB:,.0f} MiB and the limit is {limit // MIB} MiB; "
            "use fewer rows or shorter labels"
        )


def _check_count(connection: sqlite3.Connection, table: str, limit: int) -> None:
    if connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] > limit:
        raise TooLargeError(
            f"the state folder holds {limit:,} {table.replace('_', ' ')}, which is the limit; "
            "delete one first"
        )
