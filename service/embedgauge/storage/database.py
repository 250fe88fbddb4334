"""The SQLite file under the store: its schema, its transactions and the ways it can fail."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from embedgauge.errors import StorageError

_APPLICATION_ID = int.from_bytes(b"embg")
_BUSY_SECONDS = 30

# Entry n takes a file from schema version n to n + 1. Append; never edit a released entry.
_MIGRATIONS = (
    (
        f"PRAGMA application_id = {_APPLICATION_ID}",
        """CREATE TABLE baselines (
            encoder TEXT NOT NULL, dataset TEXT NOT NULL, info TEXT NOT NULL,
            checksum INTEGER NOT NULL, payload BLOB NOT NULL, PRIMARY KEY (encoder, dataset))""",
        """CREATE TABLE series (
            encoder TEXT NOT NULL, version TEXT NOT NULL, dataset TEXT NOT NULL,
            checksum INTEGER NOT NULL, state TEXT NOT NULL,
            PRIMARY KEY (encoder, version, dataset))""",
        """CREATE TABLE probe_references (
            name TEXT NOT NULL PRIMARY KEY, fingerprint TEXT NOT NULL,
            checksum INTEGER NOT NULL, payload BLOB NOT NULL)""",
    ),
)
SCHEMA_VERSION = len(_MIGRATIONS)

_DAMAGED = "is damaged; restore it from a backup, or move it away to start afresh"
_UNWRITABLE = "cannot be opened for writing; check the folder's permissions and free space"
_EXPLANATIONS = {
    sqlite3.SQLITE_BUSY: f"was locked by another process for {_BUSY_SECONDS} s; try again",
    sqlite3.SQLITE_CANTOPEN: _UNWRITABLE,
    sqlite3.SQLITE_FULL: "cannot grow because the disk is full; free some space and try again",
    sqlite3.SQLITE_IOERR: "cannot be read or written; check whether the disk is full or failing",
    sqlite3.SQLITE_READONLY: _UNWRITABLE,
}


class Database:
    """Opens on first use, and serves any thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._turn = threading.Lock()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._turn, self._explaining():
            self._connection = self._connection or self._open()
            yield self._connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All or nothing, and on the disk by the time the block is left."""
        with self.reading() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            # A newer release may have upgraded the file since it was opened.
            self._version(connection)
            yield connection

    def check(self) -> None:
        """Walks the whole file."""
        with self.reading() as connection:
            if connection.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
                raise self.error(_DAMAGED)

    def close(self) -> None:
        with self._turn:
            if self._connection:
                self._connection.close()
            self._connection = None

    def error(self, problem: str = _DAMAGED) -> StorageError:
        return StorageError(f"the state file {self.path} {problem}")

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(
            self.path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute(f"PRAGMA journal_size_limit = {4 << 20}")
            if self._version(connection) < SCHEMA_VERSION:
                self._upgrade(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _upgrade(self, connection: sqlite3.Connection) -> None:
        # With a write-ahead log, workers read baselines while the front writes.
        connection.execute("PRAGMA journal_mode = WAL")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for migration in _MIGRATIONS[self._version(connection) :]:
                for statement in migration:
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")

    def _version(self, connection: sqlite3.Connection) -> int:
        application, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != _APPLICATION_ID and (application or version or tables):
            raise self.error("belongs to another program; choose another state folder")
        if version > SCHEMA_VERSION:
            raise self.error(
                f"has schema version {version} and this release reads up to {SCHEMA_VERSION}; "
                "upgrade embedgauge, or choose another state folder"
            )
        return int(version)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            kind = getattr(error, "sqlite_errorcode", 0) & 0xFF
            raise self.error(_EXPLANATIONS.get(kind, _DAMAGED)) from error
        except OSError as error:
            raise self.error(f"cannot be made: {error.strerror}") from error
