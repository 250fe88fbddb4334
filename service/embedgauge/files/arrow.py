"""Parquet, and Arrow in both its forms: the file (Feather) and the stream (Hugging Face)."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import ipc, parquet

from embedgauge.errors import EmbedgaugeError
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


def open_parquet(path: Path) -> Table:
    with _parquet_file(path) as file:
        rows = _piece_rows(file)
        sample = _sample(file.schema_arrow, next(file.iter_batches(min(SAMPLE_ROWS, rows)), None))
        sample |= {name: list(ids[:SAMPLE_ROWS]) for name, ids in _named_ranges(file).items()}
        lengths = dict.fromkeys(sample, file.metadata.num_rows)
    return Table(sample, partial(_read_parquet, path, rows), lengths)


@contextmanager
def _parquet_file(path: Path) -> Iterator[parquet.ParquetFile]:
    with (
        _damage_reported("Parquet"),
        parquet.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as file,
    ):
        yield file


def _read_parquet(
    path: Path, rows: int, names: Sequence[str], _: Collection[str]
) -> Iterator[Piece]:
    with _parquet_file(path) as file:
        ranges, start = _named_ranges(file), 0
        stored = [name for name in names if name not in ranges]
        for batch in file.iter_batches(rows, columns=stored):
            counted = {name: list(ids[start : start + len(batch)]) for name, ids in ranges.items()}
            yield Piece({**counted, **_to_piece(batch, stored).columns})
            start += len(batch)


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


def _piece_rows(file: parquet.ParquetFile) -> int:
    """Sized from the first row. Asking a damaged footer for its columns' sizes aborts Arrow."""
    first = next(file.iter_batches(1), None)
    row_bytes: int = first.nbytes if first else 0
    return max(1, min(4 * PIECE_VALUES // (row_bytes + 1), _MOST_PIECE_ROWS))


def open_arrow(path: Path) -> Table:
    with _damage_reported("Arrow"), _open_batches(path) as (schema, batches):
        first = next(filter(len, batches), None)
        return Table(_sample(schema, first), partial(_read_arrow, path))


def _read_arrow(path: Path, names: Sequence[str], _: Collection[str]) -> Iterator[Piece]:
    with _damage_reported("Arrow"), _open_batches(path) as (_schema, batches):
        for batch in batches:
            for start in range(0, len(batch), _MOST_PIECE_ROWS):
                yield _to_piece(batch.slice(start, _MOST_PIECE_ROWS), names)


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


def _sample(schema: pa.Schema, first: pa.RecordBatch | None) -> dict[str, Cells]:
    check_distinct(schema.names)
    if first is None:
        return {name: [] for name in schema.names}
    return dict(_to_piece(first.slice(0, SAMPLE_ROWS), schema.names).columns)


def _to_piece(batch: pa.RecordBatch, names: Sequence[str]) -> Piece:
    return Piece({name: _to_cells(batch.column(name)) for name in names})


def _to_cells(column: pa.Array) -> Cells:
    """An array where the column is regular numbers. Lists of anything else show their faults."""
    if isinstance(column, pa.FixedShapeTensorArray) and len(column) and not column.null_count:
        return column.to_numpy_ndarray()  # type: ignore[no-any-return]
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if _is_dense_spark_vector(column):
        column = column.field("values")
    if pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type):
        column = column.cast(pa.string())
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
    return column.to_pylist()  # type: ignore[no-any-return]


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
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise damaged(format_name, error) from None
