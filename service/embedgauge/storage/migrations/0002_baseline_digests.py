"""Adopts a file of release 0.1: gives each baseline a digest, and its verdicts that digest."""

import hashlib
import json
import zlib

import sqlalchemy as sa
from alembic.operations import Operations

revision = "2"
down_revision = None


def upgrade(op: Operations) -> None:
    # The table is made anew, since a column can only be added behind the payload.
    op.rename_table("baselines", "released_baselines")
    new = op.create_table(
        "baselines",
        sa.Column("encoder", sa.Text, primary_key=True),
        sa.Column("dataset", sa.Text, primary_key=True),
        sa.Column("info", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("checksum", sa.Integer, nullable=False),
        sa.Column("payload", sa.LargeBinary, nullable=False),
    )
    kept = ["encoder", "dataset", "info", "checksum", "payload"]
    old = sa.table("released_baselines", *map(sa.column, kept))
    # As bytes, so that one damaged value is carried over and does not stop the others.
    contents = sa.select(*(sa.cast(old.c[name], sa.LargeBinary) for name in ("info", "payload")))
    connection = op.get_bind()
    for encoder, dataset in connection.execute(sa.select(old.c.encoder, old.c.dataset)).all():
        this = (old.c.encoder == encoder) & (old.c.dataset == dataset)
        digest = hashlib.sha256(b"".join(connection.execute(contents.where(this)).one()))
        row = sa.select(old, sa.literal(digest.hexdigest())).where(this)
        connection.execute(new.insert().from_select([*kept, "digest"], row))
        _name_baseline(connection, encoder, dataset, digest.hexdigest())
        # The next row reuses these pages, so the file does not double.
        connection.execute(old.delete().where(this))
    op.drop_table("released_baselines")


def _name_baseline(connection: sa.Connection, encoder: str, dataset: str, digest: str) -> None:
    """So that these verdicts go when their baseline does."""
    series = sa.table(
        "series", *map(sa.column, ["encoder", "version", "dataset", "checksum", "state"])
    )
    judged = (series.c.encoder == encoder) & (series.c.dataset == dataset)
    stored = sa.select(series.c.version, series.c.checksum, sa.cast(series.c.state, sa.LargeBinary))
    for version, checksum, text in connection.execute(stored.where(judged)).all():
        if zlib.crc32(text) == checksum and (state := json.loads(text)).get("standing"):
            state["standing"]["baseline"] = digest
            named = json.dumps(state)
            update = series.update().where(judged, series.c.version == version)
            connection.execute(update.values(state=named, checksum=zlib.crc32(named.encode())))
