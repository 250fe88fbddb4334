"""The database under the store: its tables, its transactions and its upgrades.

A new database is made straight from `TABLES`. To change a table, change it here, add a script to
migrations/ that brings an older database to the same shape, and raise `SCHEMA_VERSION`.
Only `_SQLite` knows which database this is.
"""

import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from embedgauge.errors import StorageError

SCHEMA_VERSION = 2

Row = Mapping[str, object]

_CHECKSUM = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

TABLES = sa.MetaData()
# In SQLite a column behind a payload is reached only by reading the payload, so those come last.
sa.Table(
    "baselines",
    TABLES,
    sa.Column("encoder", sa.Text, primary_key=True),
    sa.Column("dataset", sa.Text, primary_key=True),
    sa.Column("info", sa.Text, nullable=False),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("checksum", _CHECKSUM, nullable=False),
    sa.Column("payload", sa.LargeBinary, nullable=False),
)
sa.Table(
    "series",
    TABLES,
    sa.Column("encoder", sa.Text, primary_key=True),
    sa.Column("version", sa.Text, primary_key=True),
    sa.Column("dataset", sa.Text, primary_key=True),
    sa.Column("checksum", _CHECKSUM, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
)
sa.Table(
    "probe_references",
    TABLES,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("checksum", _CHECKSUM, nullable=False),
    sa.Column("payload", sa.LargeBinary, nullable=False),
)
sa.Table(
    "idempotency_keys",
    TABLES,
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column("created", sa.Double, nullable=False),
)
# Alembic's own table. Importing Alembic takes long, so only an upgrade does.
_VERSION = sa.Table(
    "alembic_version", TABLES, sa.Column("version_num", sa.String(32), primary_key=True)
)

_DAMAGED = "is damaged; restore it from a backup, or move it away to start afresh"


class Transaction:
    """Rows are mappings from a column's name to its value."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def put(self, table: str, rows: Sequence[Row]) -> None:
        """Adds the rows, in place of any that have their keys."""
        if rows:
            self._connection.execute(_upsert(table), rows)

    def delete(self, table: str, keys: Sequence[Row]) -> int:
        """How many rows went."""
        if not keys:
            return 0
        return self._connection.execute(_delete(table, tuple(keys[0])), keys).rowcount

    def count(self, table: str) -> int:
        query = sa.select(sa.func.count()).select_from(TABLES.tables[table])
        return self._connection.execute(query).scalar_one()


class Database:
    """Opens on first use, and serves any thread. A read never waits for a write."""

    def __init__(self, path: Path) -> None:
        self._backend = _SQLite(path)
        self._engine = self._backend.create_engine()
        self._is_current = False
        self._write_turn = threading.Lock()

    def select(self, table: str, *columns: str, **key: object) -> Sequence[Sequence[Any]]:
        """Those columns of the rows that match `key`, in the order of the primary key."""
        with self._connect() as connection:
            return connection.execute(_select(table, columns, tuple(key)), key).all()

    @contextmanager
    def writing(self) -> Iterator[Transaction]:
        """All or nothing, and on the disk by the time the block is left."""
        with self._write_turn, self._connect() as connection:
            self._backend.begin_writing(connection)
            # A newer release may have upgraded the database since it was opened.
            self._refuse_newer(_stamped_version(connection))
            yield Transaction(connection)
            connection.commit()

    def check(self) -> None:
        """Walks the whole database."""
        with self._connect() as connection:
            if not self._backend.is_sound(connection):
                raise self.error()

    def close(self) -> None:
        self._engine.dispose()
        self._is_current = False

    def error(self, problem: str = _DAMAGED) -> StorageError:
        return self._backend.error(problem)

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        with self._backend.explaining(), self._engine.connect() as connection:
            if not self._is_current and self._version(connection) < SCHEMA_VERSION:
                self._upgrade(connection)
            self._is_current = True
            yield connection

    def _version(self, connection: sa.Connection) -> int:
        """0 for an empty database, and 1 for one of release 0.1, which had no Alembic."""
        version = self._backend.marked_version(connection)
        if sa.inspect(connection).has_table(_VERSION.name):
            version = max(version, _stamped_version(connection))
        self._refuse_newer(version)
        return version

    def _refuse_newer(self, version: int) -> None:
        if version > SCHEMA_VERSION:
            raise self.error(
                f"has schema version {version} and this release reads up to {SCHEMA_VERSION}; "
                "upgrade embedgauge, or choose another state folder"
            )

    def _upgrade(self, connection: sa.Connection) -> None:
        """One transaction: a kill undoes it, and whoever waited for it finds nothing left to do."""
        self._backend.prepare(connection)
        self._backend.begin_writing(connection)
        version = self._version(connection)
        if version == 0:
            TABLES.create_all(connection)
            connection.execute(_VERSION.insert().values(version_num=str(SCHEMA_VERSION)))
        elif version < SCHEMA_VERSION:
            _migrate(connection)
        self._backend.mark_version(connection)
        connection.commit()


def _migrate(connection: sa.Connection) -> None:
    from alembic.migration import MigrationContext
    from alembic.operations import Operations
    from alembic.script import ScriptDirectory

    folder = str(Path(__file__).with_name("migrations"))
    scripts = ScriptDirectory(folder, version_locations=[folder])
    context = MigrationContext.configure(connection)
    for script in reversed(list(scripts.iterate_revisions("head", context.get_current_revision()))):
        script.module.upgrade(Operations(context))
    context.stamp(scripts, "head")


def _stamped_version(connection: sa.Connection) -> int:
    return int(connection.execute(_select(_VERSION.name, ("version_num",), ())).scalar_one())


# Building a statement costs more than running it, so each is built once.
@cache
def _select(name: str, columns: tuple[str, ...], key: tuple[str, ...]) -> sa.Select[Any]:
    table = TABLES.tables[name]
    return sa.select(*table.c[columns]).where(*_matching(table, key)).order_by(*table.primary_key)


@cache
def _delete(name: str, key: tuple[str, ...]) -> sa.Delete:
    table = TABLES.tables[name]
    return table.delete().where(*_matching(table, key))


@cache
def _upsert(name: str) -> sa.TextClause:
    """SQLite and PostgreSQL spell this alike, but SQLAlchemy has only a construct for each."""
    table = TABLES.tables[name]
    columns, key = table.c.keys(), table.primary_key.columns.keys()
    values = ", ".join(f":{column}" for column in columns)
    updates = ", ".join(f"{each} = excluded.{each}" for each in columns if each not in key)
    return sa.text(
        f"INSERT INTO {name} ({', '.join(columns)}) VALUES ({values}) "
        f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {updates}"
    )


def _matching(table: sa.Table, key: Iterable[str]) -> list[sa.ColumnElement[bool]]:
    return [table.c[column] == sa.bindparam(column) for column in key]


class _SQLite:
    """All that is particular to a SQLite file."""

    _APPLICATION_ID = int.from_bytes(b"embg")
    _BUSY_SECONDS = 30
    _UNWRITABLE = "cannot be opened for writing; check the folder's permissions and free space"
    _EXPLANATIONS = {
        sqlite3.SQLITE_BUSY: f"was locked by another process for {_BUSY_SECONDS} s; try again",
        sqlite3.SQLITE_CANTOPEN: _UNWRITABLE,
        sqlite3.SQLITE_FULL: "cannot grow because the disk is full; free some space and try again",
        sqlite3.SQLITE_IOERR: "cannot be read or written; check for a full or failing disk",
        sqlite3.SQLITE_READONLY: _UNWRITABLE,
    }

    def __init__(self, path: Path) -> None:
        self._path = path

    def create_engine(self) -> sa.Engine:
        return sa.create_engine(
            "sqlite://",
            creator=self._open,
            poolclass=sa.QueuePool,
            max_overflow=-1,
            hide_parameters=True,
        )

    def prepare(self, connection: sa.Connection) -> None:
        """With a write-ahead log, readers and a writer do not wait for each other."""
        deadline = time.monotonic() + self._BUSY_SECONDS
        while True:
            try:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
                return
            except sa.exc.OperationalError as error:
                # Of two that switch at the same moment, SQLite refuses one without waiting.
                if _error_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def begin_writing(self, connection: sa.Connection) -> None:
        """Waits for other writers, and keeps them out until the transaction ends."""
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def marked_version(self, connection: sa.Connection) -> int:
        application, version, tables = connection.exec_driver_sql(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).one()
        if application != self._APPLICATION_ID and (application or version or tables):
            raise self.error("belongs to another program; choose another state folder")
        return int(version)

    def mark_version(self, connection: sa.Connection) -> None:
        """Release 0.1 reads this mark, and so refuses a file that it would harm."""
        connection.exec_driver_sql(f"PRAGMA application_id = {self._APPLICATION_ID}")
        connection.exec_driver_sql(f"PRAGMA user_version = {SCHEMA_VERSION}")

    def is_sound(self, connection: sa.Connection) -> bool:
        return connection.exec_driver_sql("PRAGMA quick_check(1)").scalars().all() == ["ok"]

    def error(self, problem: str) -> StorageError:
        return StorageError(f"the state file {self._path} {problem}")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.NoResultFound, UnicodeDecodeError) as error:
            raise self.error(self._EXPLANATIONS.get(_error_code(error), _DAMAGED)) from error
        except OSError as error:
            raise self.error(f"cannot be made: {error.strerror}") from error

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(
            self._path, self._BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute(f"PRAGMA journal_size_limit = {4 << 20}")
        except BaseException:
            connection.close()
            raise
        return connection


def _error_code(error: Exception) -> int:
    return getattr(getattr(error, "orig", None), "sqlite_errorcode", 0) & 0xFF
