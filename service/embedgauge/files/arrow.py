"""Parquet, and Arrow in both its forms: the file (Feather) and the stream (Hugging Face)."""

import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
from pyarrow import ipc, parquet

from embedgauge.batch.limits import MIB, Limits
from embedgauge.errors import EmbedgaugeError, TooLargeError, quote
from embedgauge.files.table import (
    PIECE_VALUES,
    SAMPLE_ROWS,
    Cells,
    Piece,
    Table,
    check_distinct,
    damaged,
)

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
# A sparse vector is far smaller in the file than as a row.
_MOST_PIECE_ROWS = 1024
_BAD_FOOTER = (LookupError, StopIteration, TypeError, RecursionError, struct.error)
_MOST_CELL_BYTES = 32 * MIB
_BYTE, _INTEGERS, _DOUBLE, _BINARY, _LIST, _STRUCT = 3, (4, 5, 6), 7, 8, 9, 12


def open_parquet(path: Path, limits: Limits) -> Table:
    with _damage_reported("Parquet"):
        footer = parquet.read_metadata(path)
        columns = [footer.schema.column(at) for at in range(footer.num_columns)]
        # Rows that share a long text must not each get a copy.
        texts = [at for at, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY"]
        swollen, row_bytes = _measure_parquet(path, footer, limits)
    open_file = partial(_parquet_file, path, texts)
    with open_file() as file:
        check_distinct(file.schema_arrow.names)
        ranges = _named_ranges(file)
        sound = [name for name in file.schema_arrow.names if name not in swollen]
        is_flat = not any(column.max_repetition_level for column in columns)
        rows = max(
            1, min(4 * PIECE_VALUES // (row_bytes + 1), 8192 if is_flat else _MOST_PIECE_ROWS)
        )
        first = next(file.iter_batches(min(SAMPLE_ROWS, rows), columns=sound), None)
        sample, stored_in = _sample(file.schema_arrow, first)
    sample |= {name: list(ids[:SAMPLE_ROWS]) for name, ids in ranges.items()}

    def read(names: Sequence[str], _: Collection[str]) -> Iterator[Piece]:
        wanted = [name for name in names if name not in ranges]
        stored, start = list(dict.fromkeys(map(stored_in.__getitem__, wanted))), 0
        for name in swollen.intersection(stored):
            raise _too_long(name)
        with open_file() as file:
            for batch in file.iter_batches(rows, columns=stored):
                end = start + len(batch)
                counted = {name: list(ids[start:end]) for name, ids in ranges.items()}
                yield Piece({**counted, **_to_columns(batch, wanted)})
                start = end

    return Table(sample, read, dict.fromkeys(sample, footer.num_rows))


@contextmanager
def _parquet_file(path: Path, texts: list[int]) -> Iterator[parquet.ParquetFile]:
    with (
        _damage_reported("Parquet"),
        parquet.ParquetFile(
            path,
            read_dictionary=texts,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        ) as file,
    ):
        yield file


def _measure_parquet(path: Path, footer: Any, limits: Limits) -> tuple[set[str], int]:
    """The columns in which a few rows could swell past the limits, and the most bytes a row.

    Asking Arrow for a column's sizes aborts the process if the footer is damaged, so they are
    read here. The numbers of the fields are those of parquet.thrift.
    """
    groups = [footer.row_group(at) for at in range(footer.num_row_groups)]
    if sum(group.total_byte_size for group in groups) < _MOST_CELL_BYTES and not any(
        footer.schema.column(at).max_repetition_level for at in range(footer.num_columns)
    ):
        return set(), 8 * footer.num_columns
    with path.open("rb") as stream:
        stream.seek(-8 - footer.serialized_size, 2)
        fields = _read_thrift(iter(stream.read()), _STRUCT)
    swollen, most = set(), 0
    for group in fields[4]:
        rows, total = max(group[3], 1), 0
        for chunk in group[1]:
            name, values, inflated, stored = (chunk[3][field] for field in (3, 5, 6, 7))
            size = max(4 * values, inflated)
            # Vectors hardly compress unless they are all alike, and then their rows are equal.
            is_uneven = values % rows or inflated > max(8 * values, limits.max_body_bytes)
            if size > rows * 4 * PIECE_VALUES or (
                size > max(2 * _MOST_CELL_BYTES, 32 * stored)
                and (is_uneven or values > 4 * rows * limits.max_dimensions)
            ):
                swollen.add(name[0].decode())
            else:
                total += size
        most = max(most, total // rows)
    return swollen, most


def _read_thrift(data: Iterator[int], kind: int) -> Any:
    """One value in Thrift's compact protocol. A struct is a dictionary by field number."""
    if kind <= _BYTE:
        return next(data)
    if kind in _INTEGERS:
        number = _read_varint(data)
        return (number >> 1) ^ -(number & 1)
    if kind in (_DOUBLE, _BINARY):
        return bytes(islice(data, 8 if kind == _DOUBLE else _read_varint(data)))
    if kind == _LIST:
        size, kind = divmod(next(data), 16)
        return [_read_thrift(data, kind) for _ in range(size if size < 15 else _read_varint(data))]
    fields, number = {}, 0
    while head := next(data):
        step, kind = divmod(head, 16)
        number = number + step if step else _read_thrift(data, _INTEGERS[0])
        fields[number] = kind == 1 if kind < _BYTE else _read_thrift(data, kind)
    return fields


def _read_varint(data: Iterator[int]) -> int:
    number = shift = 0
    while (byte := next(data)) & 128:
        number, shift = number | (byte & 127) << shift, shift + 7
    return number | byte << shift


def _named_ranges(file: parquet.ParquetFile) -> dict[str, range]:
    """pandas stores an index of evenly spaced integers, such as ids, only in the metadata."""
    schema = file.schema_arrow
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        (index,) = schema.pandas_metadata["index_columns"]
        name, ids = index["name"], range(index["start"], index["stop"], index["step"])
        if (
            isinstance(name, str)
            and name not in schema.names
            and len(ids) == file.metadata.num_rows
        ):
            return {name: ids}
    return {}


def open_arrow(path: Path, limits: Limits) -> Table:
    with _damage_reported("Arrow"):
        rows = _measure_arrow(path, limits)
        with _open_batches(path) as (schema, batches):
            check_distinct(schema.names)
            sample, _ = _sample(schema, next(filter(len, batches), None))

    def read(names: Sequence[str], _: Collection[str]) -> Iterator[Piece]:
        with _damage_reported("Arrow"), _open_batches(path) as (_schema, batches):
            for batch in batches:
                for start in range(0, len(batch), _MOST_PIECE_ROWS):
                    yield Piece(_to_columns(batch.slice(start, _MOST_PIECE_ROWS), names))

    return Table(sample, read, dict.fromkeys(sample, rows))


def _measure_arrow(path: Path, limits: Limits) -> int:
    """The number of rows. Refuses a record batch that is too large to inflate, as Arrow must."""
    rows = 0
    with pa.memory_map(str(path)) as source, suppress(pa.ArrowInvalid, OSError):
        source.seek(8 if source.read_at(6, 0) == b"ARROW1" else 0)
        # What follows a file's last batch need not be a message. Its reader reports any damage.
        for message in ipc.MessageReader.open_stream(source):
            if message.type not in ("record batch", "dictionary"):
                continue
            length, size = _measure_message(message)
            rows += length if message.type == "record batch" else 0
            if size > (most := max(2 * limits.max_body_bytes, 4 * message.body.size)):
                raise TooLargeError(
                    f"one record batch inflates to {size:,} bytes and the limit is {most:,}; "
                    "write the file in smaller ones, as with write_feather's chunksize"
                )
    return rows


def _measure_message(message: ipc.Message) -> tuple[int, int]:
    """A batch's rows and inflated bytes, by the tables of Arrow's Message.fbs."""
    data = message.metadata.to_pybytes()

    def number(form: str, at: int) -> int:
        return int(struct.unpack_from(f"<{form}", data, at)[0])

    def field(table: int, index: int) -> int:
        """Where a table's field is, or 0 if it is left out."""
        slots = table - number("i", table)
        offset = number("H", slots + 4 + 2 * index) if 4 + 2 * index < number("H", slots) else 0
        return offset and table + offset

    def child(table: int, index: int) -> int:
        return (at := field(table, index)) and at + number("I", at)

    batch = child(number("I", 0), 2)
    if message.type == "dictionary":
        batch = child(batch, 1)
    rows = (at := field(batch, 0)) and number("q", at)
    if not field(batch, 3):
        return rows, message.body.size
    buffers = child(batch, 2)
    spans = struct.iter_unpack("<qq", data[buffers + 4 :][: 16 * number("I", buffers)])
    # A compressed buffer starts with its inflated length, or with -1 if it is stored as it is.
    return rows, sum(
        max(struct.unpack_from("<q", message.body, start)[0], size) for start, size in spans if size
    )


@contextmanager
def _open_batches(path: Path) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    with pa.memory_map(str(path)) as source:
        is_file = source.read_at(6, 0) == b"ARROW1"
        reader = ipc.open_file(source) if is_file else ipc.open_stream(source)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield reader.schema, map(_validated, batches)


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    # Arrow trusts a file's offsets until told to check them, and bad ones crash the process.
    batch.validate(full=True)
    return batch


def _sample(
    schema: pa.Schema, first: pa.RecordBatch | None
) -> tuple[dict[str, Cells], dict[str, str]]:
    """Each column's first cells, and the stored column that it is, or is a field of."""
    sample: dict[str, Cells] = {}
    stored_in = {}
    for stored in schema.names:
        if first is None or stored not in first.schema.names:
            sample[stored], stored_in[stored] = [], stored
            continue
        for name, column in _flatten(stored, first.column(stored).slice(0, SAMPLE_ROWS)):
            sample[name], stored_in[name] = [], stored
            with suppress(TooLargeError):  # It may never be wanted.
                sample[name] = _to_cells(name, column)
    return sample, stored_in


def _flatten(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """A struct's fields are columns, such as `metadata.label`, unless it is a sparse vector."""
    if isinstance(column, pa.StructArray) and not {"indices", "values"} <= set(column.type.names):
        for field, cells in zip(column.type.names, column.flatten(), strict=True):
            yield from _flatten(f"{name}.{field}", cells)
    else:
        yield name, column


def _to_columns(batch: pa.RecordBatch, names: Sequence[str]) -> dict[str, Cells]:
    stored = zip(batch.schema.names, batch.columns, strict=True)
    columns = dict(pair for name, column in stored for pair in _flatten(name, column))
    return {name: _to_cells(name, columns[name]) for name in names}


def _to_cells(name: str, column: pa.Array) -> Cells:
    """An array where the column is regular numbers. Lists of anything else show their faults."""
    if isinstance(column, pa.FloatingPointArray) and len(column) and not column.null_count:
        return np.from_dlpack(column)
    if isinstance(column, pa.FixedShapeTensorArray) and len(column) and not column.null_count:
        return column.to_numpy_ndarray()  # type: ignore[no-any-return]
    if isinstance(column, pa.DictionaryArray):
        used = column.indices.drop_null().unique()
        cells = _to_cells(name, column.dictionary.take(used))
        cells = cells.tolist() if isinstance(cells, np.ndarray) else cells
        cell_of = dict(zip(used.to_pylist(), cells, strict=True))
        return list(map(cell_of.get, column.indices.to_pylist()))
    if isinstance(column, pa.UuidArray):
        return [cell and str(UUID(bytes=cell)) for cell in column.storage.to_pylist()]
    column = _plain(column)
    shape, values = [len(column)], column
    while isinstance(values.type, _LISTS) and len(values) and not values.null_count:
        sizes = values.value_lengths().unique()
        if len(sizes) > 1:
            break
        shape.append(sizes[0].as_py())
        values = values.flatten()
    is_number = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
    if is_number and len(values) and not values.null_count:
        return np.from_dlpack(values).reshape(shape)  # `to_numpy` would import pandas, slowly
    if _count_values(column) > 4 * PIECE_VALUES:
        raise _too_long(name)
    return column.to_pylist()  # type: ignore[no-any-return]


def _plain(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if _is_dense_spark_vector(column):
        return column.field("values")
    if pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type):
        return column.cast(pa.string())
    return column


def _count_values(column: pa.Array) -> int:
    """How many Python objects the column would become."""
    if isinstance(column.type, _LISTS):
        return len(column) + _count_values(column.flatten())
    is_struct = pa.types.is_struct(column.type)
    return sum(map(_count_values, column.flatten())) if is_struct else len(column)


def _too_long(name: str) -> TooLargeError:
    return TooLargeError(f"some rows of {quote(name)} hold far more values than a vector may")


def _is_dense_spark_vector(column: pa.Array) -> bool:
    return (
        pa.types.is_struct(column.type)
        and column.type.names == ["type", "size", "indices", "values"]
        and not column.null_count
        and column.field("type").unique().to_pylist() == [1]
    )


@contextmanager
def _damage_reported(format_name: str) -> Iterator[None]:
    try:
        yield
    except EmbedgaugeError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, *_BAD_FOOTER) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise damaged(format_name, error) from None
