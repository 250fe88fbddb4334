"""Copying one state into another, whichever database each is."""

from collections.abc import Iterator

import sqlalchemy as sa

from embedgauge.errors import StorageError
from embedgauge.storage.database import BASELINES, REFERENCES, VERSION, all_tables, count
from embedgauge.storage.replicas import LEASES, REPLICAS
from embedgauge.storage.store import Store

_ROWS_AT_ONCE = 200


def copy_state(source: Store, target: Store) -> dict[str, int]:
    """All or nothing. Returns the rows of each table."""
    if source.is_absent():
        raise StorageError(f"{source.name} holds no state")
    tables = [
        each for each in all_tables().sorted_tables if each not in (VERSION, LEASES, REPLICAS)
    ]
    with source.serving(), target.serving():
        for store in (source, target):
            with store.database.reading() as connection:
                if len(store.replica.alive(connection)) > 1:
                    raise StorageError(f"a server is using {store.name}; stop it first")
        with target.database.writing() as writing:
            if any(count(writing, table) for table in tables):
                raise StorageError(f"{target.name} already holds state; copy into an empty one")
            for table in tables:
                for rows in _read(source, table):
                    writing.execute(table.insert(), rows)
            return {table.name: count(writing, table) for table in tables}


def _read(store: Store, table: sa.Table) -> Iterator[list[dict[str, object]]]:
    """In the order of the key, a few rows at a time: a payload may have hundreds of megabytes."""
    key, last = sa.tuple_(*table.primary_key), None
    query = sa.select(table).order_by(*table.primary_key)
    query = query.limit(1 if table in (BASELINES, REFERENCES) else _ROWS_AT_ONCE)
    while True:
        with store.database.reading() as connection:
            found = connection.execute(query if last is None else query.where(key > last))
            rows = [dict(row) for row in found.mappings()]
        if not rows:
            return
        yield rows
        last = tuple(rows[-1][column.name] for column in table.primary_key)
