"""What outlives a process: baselines, series, idempotency keys and probes' reference runs."""

import hashlib
import threading
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from filelock import FileLock, Timeout
from platformdirs import user_data_path
from pydantic import ValidationError

from embedgauge.batch.limits import MIB
from embedgauge.errors import NotFoundError, StorageError, TooLargeError, quote
from embedgauge.wire.verdict import BaselineInfo

if TYPE_CHECKING:
    from embedgauge.storage.database import Database, Row

MAX_BASELINES = 1_000
MAX_REFERENCES = 1_000
MAX_BASELINE_BYTES = 64 * MIB
MAX_REFERENCE_BYTES = 512 * MIB

SeriesKey = tuple[str, str, str]
SERIES_LABELS = ("encoder", "version", "dataset")


class StoredBaseline(NamedTuple):
    digest: str
    payload: bytes | None


class Reference(NamedTuple):
    fingerprint: str
    payload: bytes


def series_labels(key: SeriesKey) -> dict[str, str]:
    return dict(zip(SERIES_LABELS, key, strict=True))


def default_folder() -> Path:
    return user_data_path("embedgauge", appauthor=False)


class Store:
    """Any number of threads and processes may use one folder. Every call blocks on the disk.

    A write has reached the disk when it returns, and changes nothing when it raises.
    """

    def __init__(self, folder: Path | str | None = None) -> None:
        self.folder = Path(folder or default_folder()).expanduser().absolute()
        self._path = self.folder / "state.sqlite3"
        self._opened: Database | None = None
        self._opening = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._opened:
            self._opened.close()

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
        text = info.model_dump_json()
        digest = hashlib.sha256(text.encode())
        digest.update(payload)
        row = {"encoder": info.encoder, "dataset": info.dataset, "info": text}
        self._put_payload("baselines", row | {"digest": digest.hexdigest()}, payload, MAX_BASELINES)

    def baseline_digest(self, encoder: str, dataset: str) -> str | None:
        """A hash of the baseline and of when it was made, read without its payload."""
        rows = self._select("baselines", "digest", encoder=encoder, dataset=dataset)
        return rows[0][0] if rows else None

    def baseline_digests(self) -> dict[tuple[str, str], str]:
        """By encoder and dataset."""
        rows = self._select("baselines", "encoder", "dataset", "digest")
        return {(encoder, dataset): digest for encoder, dataset, digest in rows}

    def fetch_baseline(
        self, encoder: str, dataset: str, held: Container[str] = ()
    ) -> StoredBaseline | None:
        """The payload is left out if the caller already `held` that digest."""
        digest = self.baseline_digest(encoder, dataset)
        if digest is None:
            return None
        if digest in held:
            return StoredBaseline(digest, None)
        # The digest is read again with its payload: the baseline may just have been replaced.
        found = self._read_baseline("digest", encoder, dataset)
        return StoredBaseline(*found) if found else None

    def find_baseline(self, encoder: str, dataset: str) -> bytes | None:
        found = self._read_baseline("digest", encoder, dataset)
        return found[1] if found else None

    def export_baseline(self, encoder: str, dataset: str) -> tuple[BaselineInfo, bytes]:
        """What `put_baseline` was given."""
        if not (found := self._read_baseline("info", encoder, dataset)):
            raise _no_baseline(encoder, dataset)
        return self._parse_info(found[0]), found[1]

    def list_baselines(self) -> list[BaselineInfo]:
        return [self._parse_info(info) for (info,) in self._select("baselines", "info")]

    def delete_baseline(self, encoder: str, dataset: str) -> None:
        if not self._delete("baselines", encoder=encoder, dataset=dataset):
            raise _no_baseline(encoder, dataset)

    def save_series(
        self,
        states: Mapping[SeriesKey, str | None],
        idempotency_keys: Mapping[bytes, float | None] | None = None,
    ) -> None:
        """Sets series' states, and when each key was first seen. None removes one.

        They share a transaction, so a batch is counted exactly if its key is remembered.
        """
        keys = (idempotency_keys or {}).items()
        series = [(series_labels(key), state) for key, state in states.items()]
        rows = [
            {**labels, "checksum": zlib.crc32(state.encode()), "state": state}
            for labels, state in series
            if state is not None
        ]
        seen = [{"digest": key, "created": at} for key, at in keys if at is not None]
        with self._database.writing() as change:
            change.delete("series", [labels for labels, state in series if state is None])
            change.delete("idempotency_keys", [{"digest": key} for key, at in keys if at is None])
            change.put("series", rows)
            change.put("idempotency_keys", seen)

    def load_series(self) -> dict[SeriesKey, str]:
        rows = self._select("series", *SERIES_LABELS, "checksum", "state")
        return {
            (encoder, version, dataset): self._intact(checksum, str(state).encode()).decode()
            for encoder, version, dataset, checksum, state in rows
        }

    def load_idempotency_keys(self) -> dict[bytes, float]:
        """When each was first seen, the oldest first."""
        rows = self._select("idempotency_keys", "created", "digest")
        return {digest: created for created, digest in sorted(map(tuple, rows))}

    def put_reference(self, name: str, fingerprint: str, payload: bytes) -> None:
        """Adds or replaces the run that the probe `name` is compared with."""
        _check_size("reference run", payload, MAX_REFERENCE_BYTES)
        row = {"name": name, "fingerprint": fingerprint}
        self._put_payload("probe_references", row, payload, MAX_REFERENCES)

    def find_reference(self, name: str) -> Reference | None:
        rows = self._select("probe_references", "fingerprint", "checksum", "payload", name=name)
        return Reference(rows[0][0], self._intact(*rows[0][1:])) if rows else None

    def delete_reference(self, name: str) -> bool:
        """Whether there was one."""
        return self._delete("probe_references", name=name)

    @property
    def _database(self) -> "Database":
        # SQLAlchemy takes long to import, and many commands never need it.
        from embedgauge.storage.database import Database

        with self._opening:
            self._opened = self._opened or Database(self._path)
            return self._opened

    def _select(self, table: str, *columns: str, **key: str) -> Sequence[Sequence[Any]]:
        if not self._opened and _is_absent(self._path):
            return []
        return self._database.select(table, *columns, **key)

    def _read_baseline(self, column: str, encoder: str, dataset: str) -> tuple[str, bytes] | None:
        """That column and the payload."""
        rows = self._select(
            "baselines", column, "checksum", "payload", encoder=encoder, dataset=dataset
        )
        return (rows[0][0], self._intact(*rows[0][1:])) if rows else None

    def _parse_info(self, text: str) -> BaselineInfo:
        try:
            return BaselineInfo.model_validate_json(text)
        except ValidationError as error:
            raise self._database.error() from error

    def _put_payload(self, table: str, row: "Row", payload: bytes, limit: int) -> None:
        with self._database.writing() as change:
            change.put(table, [{**row, "checksum": zlib.crc32(payload), "payload": payload}])
            if change.count(table) > limit:
                raise TooLargeError(
                    f"the state folder holds {limit:,} {table.replace('_', ' ')}, which is the "
                    "limit; delete one first"
                )

    def _delete(self, table: str, **key: str) -> bool:
        with self._database.writing() as change:
            return change.delete(table, [key]) > 0

    def _intact(self, checksum: int, stored: object) -> bytes:
        # SQLite checks its own structure, but not the values in it.
        if not isinstance(stored, bytes) or zlib.crc32(stored) != checksum:
            raise self._database.error()
        return stored


def _no_baseline(encoder: str, dataset: str) -> NotFoundError:
    return NotFoundError(
        f"the encoder {quote(encoder)} has no baseline for the dataset {quote(dataset)}"
    )


def _check_size(what: str, payload: bytes, limit: int) -> None:
    if len(payload) > limit:
        raise TooLargeError(
            f"the {what} takes {len(payload) / MIB:,.0f} MiB and the limit is {limit // MIB} MiB; "
            "use fewer rows or shorter labels"
        )


def _is_absent(path: Path) -> bool:
    """Not where the path cannot even be looked at: opening it then says why."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
