"""Reads a file of vectors: whole, or into a temporary file from which batches are drawn."""

import io
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.batch.labels import Labels
from embedgauge.batch.limits import DEFAULT_LIMITS, Limits
from embedgauge.batch.roles import LABELS, VECTORS, fold, is_bookkeeping
from embedgauge.errors import InvalidInputError, TooLargeError, quote
from embedgauge.files.cells import sample_numbers, to_finite_float32, to_numbers, to_vectors
from embedgauge.files.dimensions import VectorColumns, find_vectors
from embedgauge.files.formats import open_table
from embedgauge.files.layout import USUAL_LAYOUT, ColumnSpec
from embedgauge.files.metadata import find_projector_pair, read_metadata
from embedgauge.files.names import header_words, listing
from embedgauge.files.scan import Identities, Scan
from embedgauge.files.table import Piece, errors_naming


@dataclass(frozen=True, eq=False)
class VectorFile:
    """A file that has been read and checked. `spool` holds its vectors as float32."""

    spool: IO[bytes]
    # Rows, partitions and dimensions.
    shape: tuple[int, int, int]
    identities: Identities
    notes: list[str]
    limits: Limits

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, rows: NDArray[np.integer[Any]] | None = None) -> Batch:
        """Those rows, named by their ids or else their positions in the file, or all of them."""
        _check_size(len(self if rows is None else rows), self.shape[1:], self.limits)
        identities = self.identities if rows is None else self.identities.take(rows)
        labels = None if identities.labels is None else Labels.of(identities.labels)
        return Batch(self._vectors(rows), labels, identities.ids)

    def _vectors(self, rows: NDArray[np.integer[Any]] | None) -> NDArray[np.float32]:
        if rows is None and isinstance(self.spool, io.BytesIO):
            return np.frombuffer(self.spool.getbuffer(), np.float32).reshape(self.shape)
        positions = range(len(self)) if rows is None else rows.tolist()
        vectors = np.empty((len(positions), *self.shape[1:]), np.float32)
        for vector, position in zip(vectors, positions, strict=True):
            self.spool.seek(position * vector.nbytes)
            self.spool.readinto(vector)  # type: ignore[attr-defined]
        return vectors


def read_batch(
    path: Path, layout: ColumnSpec = USUAL_LAYOUT, limits: Limits = DEFAULT_LIMITS
) -> Batch:
    return read_vector_file(path, layout, limits).take()


def read_vector_file(path: Path, layout: ColumnSpec, limits: Limits) -> VectorFile:
    """The file in memory, refused as soon as it proves too large for one batch."""
    return _read(Path(path), layout, None, limits, io.BytesIO())


@contextmanager
def spool_vector_file(
    path: Path, layout: ColumnSpec, limits: Limits, by: str | None = None
) -> Iterator[VectorFile]:
    """A file of any length. Only its labels and ids stay in memory."""
    with tempfile.TemporaryFile(prefix="embedgauge-") as spool:
        yield _read(path, layout, by, limits, spool)


def _read(
    path: Path, layout: ColumnSpec, by: str | None, limits: Limits, spool: IO[bytes]
) -> VectorFile:
    notes = []
    if pair := find_projector_pair(path):
        path = pair[0]
        if layout.labels is None:
            layout = replace(layout, labels=pair[1])
            notes.append(f"the labels are from {pair[1].name}")
    with errors_naming(path):
        table = open_table(path, header_words(layout, [by]), limits)
        scan = Scan.of(table, layout, by)
        labelled = scan.roles["labels"] is not None
        columns = find_vectors(table, scan.free, layout.vector_column, labelled=labelled)
        is_oriented = labelled or scan.roles["ids"] or layout.labels or layout.vector_column
        if table.keyed and columns.spread and not is_oriented:
            raise InvalidInputError(
                f"each of {listing(columns.names, 4)} could be a row or a dimension; stack the "
                f"rows into one array, or for dimensions use {VECTORS.flag} '*'"
            )
        spooler = _Spooler(scan, columns, limits, spool, asked=layout.vector_column is not None)
        identities = scan.run(columns.names, spooler.add, numeric=columns.spread)
    notes += [*scan.notes, *filter(None, [columns.note])]
    if layout.labels is not None:
        identities, more_notes = read_metadata(layout, by, scan, identities, limits)
        notes += more_notes
    elif not labelled and not layout.lenient:
        notes += _note_no_labels(scan, columns)
    *partitions, dimensions = spooler.row_shape or ()
    shape = (scan.rows, math.prod(partitions), dimensions)
    return VectorFile(spool, shape, identities, notes, limits)


class _Spooler:
    def __init__(
        self, scan: Scan, columns: VectorColumns, limits: Limits, spool: IO[bytes], *, asked: bool
    ) -> None:
        self._scan, self._columns, self._limits, self._spool = scan, columns, limits, spool
        self._asked = asked
        self.row_shape: tuple[int, ...] | None = None
        sample = scan.table.sample[columns.names[0]]
        if columns.spread:
            self._check((len(columns.names),), 0)
        elif isinstance(sample, np.ndarray) and sample.ndim in (2, 3):
            self._check(sample.shape[1:], 0)

    def add(self, piece: Piece) -> None:
        name = None if self._columns.spread else self._columns.names[0]
        with self._scan.placing(name):
            if name is None:
                values = np.stack([self._numbers(piece, name) for name in self._columns.names]).T
            else:
                values = to_vectors(piece.columns[name], self.row_shape, self._limits)
            self.row_shape = values.shape[1:]
            self._check(self.row_shape, self._scan.rows + len(values))
            self._spool.write(to_finite_float32(values, () if name else self._columns.names).data)

    def _numbers(self, piece: Piece, name: str) -> NDArray[Any]:
        with self._scan.placing(name):
            return to_numbers(piece.columns[name])

    def _check(self, row_shape: tuple[int, ...], rows_so_far: int) -> None:
        name = self._columns.names[0]
        if math.prod(row_shape[:-1]) > 1 and fold(name).startswith("embedding") and not self._asked:
            raise InvalidInputError(
                f"{quote(name)} has {row_shape[0]} vectors a row; pool them, or if they are "
                f"partitions, name them 'features' or give them to {VECTORS.flag}"
            )
        self._limits.check_shape("a row", math.prod(row_shape[:-1]), row_shape[-1])
        if isinstance(self._spool, io.BytesIO):
            _check_size(
                max(rows_so_far, self._scan.table.lengths.get(name, 0)), row_shape, self._limits
            )


def _check_size(rows: int, row_shape: tuple[int, ...], limits: Limits) -> None:
    if rows * math.prod(row_shape[:-1]) > limits.max_vectors:
        limit = f"{limits.max_vectors:,} vectors"
    elif rows * math.prod(row_shape) * 4 > limits.max_body_bytes:
        limit = f"{limits.max_body_bytes:,} bytes of float32"
    else:
        return
    raise TooLargeError(
        f"a batch is limited to {limit}; use a sample, or score in smaller ones with --batch-size"
    )


def _note_no_labels(scan: Scan, columns: VectorColumns) -> list[str]:
    used = set(columns.names)
    others = [
        name
        for name in scan.free
        if name not in used
        and not (is_bookkeeping(name) and sample_numbers(scan.table.sample[name]) is not None)
    ]
    if others:
        return [f"found no labels; if they are among {listing(others)}, use {LABELS.flag}"]
    if scan.table.headerless and columns.spread:
        return [f"found no labels, and took all {len(used):,} columns as dimensions"]
    return []
