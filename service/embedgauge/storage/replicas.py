"""The servers that share a database, and the leases by which a piece of work runs on only one."""

import logging
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from embedgauge.errors import StorageError
from embedgauge.storage.database import TABLES, Database, delete, put, select

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 3.0
DEAD_AFTER_SECONDS = 15.0

REPLICAS = sa.Table(
    "replicas",
    TABLES,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("heartbeat", sa.Double, nullable=False),
)
LEASES = sa.Table(
    "leases",
    TABLES,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("holder", sa.Text, nullable=False),
)


class Replica:
    """This server. A lease lasts until it is released, or its holder has died.

    Leases are taken and released on a connection of `Database.writing`.
    """

    def __init__(self, database: Database, *, alone: bool) -> None:
        self.id = uuid.uuid4().hex
        self._database = database
        self.alone = alone

    def alive(self, connection: sa.Connection) -> set[str]:
        """As of this replica's own last heartbeat: it cannot judge a time when it was cut off."""
        beats = {} if self.alone else _heartbeats(connection)
        oldest = beats.get(self.id, max(beats.values(), default=0)) - DEAD_AFTER_SECONDS
        return {self.id, *(replica for replica, beat in beats.items() if beat >= oldest)}

    def is_free(self, connection: sa.Connection, name: str) -> bool:
        """Whether no live replica holds it. Only reads."""
        holder = _holder(connection, name)
        return holder is None or holder not in self.alive(connection)

    def acquire(self, connection: sa.Connection, name: str) -> bool:
        if self.is_free(connection, name):
            put(connection, LEASES, [{"name": name, "holder": self.id}])
        return self.holds(connection, name)

    def holds(self, connection: sa.Connection, name: str) -> bool:
        """Ask as the work is committed: a replica may have been given up while it worked."""
        return _holder(connection, name) == self.id

    def release(self, connection: sa.Connection, name: str) -> None:
        delete(connection, LEASES, name=name, holder=self.id)

    @contextmanager
    def living(self) -> Iterator[None]:
        if self.alone:
            yield
            return
        self._beat()
        stop = threading.Event()
        thread = threading.Thread(target=self._keep_beating, args=[stop], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            with suppress(StorageError), self._database.writing() as connection:
                delete(connection, REPLICAS, id=self.id)

    def _keep_beating(self, stop: threading.Event) -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            try:
                self._beat()
            except StorageError as error:
                logger.error("The heartbeat failed", extra={"detail": error.detail})

    def _beat(self) -> None:
        with self._database.writing() as connection:
            now, beats = self._database.now(connection), _heartbeats(connection)
            if now - beats.get(self.id, now) > 2 * HEARTBEAT_SECONDS:
                # The database may have been away for all. Each gets its time again to come back.
                connection.execute(REPLICAS.update().values(heartbeat=now))
            put(connection, REPLICAS, [{"id": self.id, "heartbeat": now}])
            connection.execute(
                REPLICAS.delete().where(REPLICAS.c.heartbeat < now - DEAD_AFTER_SECONDS)
            )


def _heartbeats(connection: sa.Connection) -> dict[str, float]:
    return {row[0]: row[1] for row in select(connection, REPLICAS, "id", "heartbeat")}


def _holder(connection: sa.Connection, name: str) -> str | None:
    rows = select(connection, LEASES, "holder", name=name)
    return rows[0][0] if rows else None
