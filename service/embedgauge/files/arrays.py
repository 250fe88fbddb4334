"""Files of arrays: npz, npy and safetensors. Each array is a column, and none is unpickled."""

import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches numpy, and so safetensors, the name bfloat16
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from embedgauge.errors import InvalidInputError, TooLargeError, quote
from embedgauge.files.names import note_options
from embedgauge.files.table import (
    PIECE_VALUES,
    SAMPLE_ROWS,
    Cells,
    Piece,
    Table,
    check_lengths,
    damaged,
)
from embedgauge.wire.npz import Header, NpzArchive, read_header, read_rows

# Called with an array's name and the number of rows to yield at a time.
_ReadRows = Callable[[str, int], Iterator[NDArray[Any]]]

_TENSOR_TYPES = {"BOOL", "BF16", "F16", "F32", "F64"} | {
    f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)
}


def open_npz(path: Path) -> Table:
    def rows_of(name: str, rows: int) -> Iterator[NDArray[Any]]:
        with path.open("rb") as stream:
            yield from NpzArchive(stream, sys.maxsize).read_rows(name, rows)

    with path.open("rb") as stream:
        return _open_arrays(NpzArchive(stream, sys.maxsize).headers, rows_of)


def open_npy(path: Path) -> Table:
    def rows_of(name: str, rows: int) -> Iterator[NDArray[Any]]:
        with path.open("rb") as stream:
            yield from read_rows(stream, name, header, rows)

    with path.open("rb") as stream:
        header = read_header(stream, path.name)
    name = "vectors" if len(header.shape) > 1 and header.shape[1:] != (1,) else "array"
    if header.dtype.hasobject:
        next(rows_of(name, 1))  # raises the error that says why it is never loaded
    if header.offset + header.nbytes != path.stat().st_size:
        raise damaged("npy", ValueError("it is not the size that its header says"))
    return _open_arrays({name: header}, rows_of)


def open_safetensors(path: Path) -> Table:
    def rows_of(name: str, rows: int) -> Iterator[NDArray[Any]]:
        with _open_tensors(path) as file:
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in _TENSOR_TYPES:
                raise InvalidInputError(
                    f"{quote(name)} has the dtype {tensor.get_dtype()}; save it as float16"
                )
            length = tensor.get_shape()[0]
            for start in range(0, length, rows):
                piece = tensor[start : min(start + rows, length)]
                yield piece.astype(np.float32) if piece.dtype.name == "bfloat16" else piece

    with _open_tensors(path) as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    headers = {
        name: Header(shape=tuple(shape), dtype=np.dtype("f4"), offset=0, fortran_order=False)
        for name, shape in shapes.items()
    }
    return _open_arrays(headers, rows_of)


@contextmanager
def _open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise damaged("safetensors", error) from None


def _open_arrays(headers: Mapping[str, Header], rows_of: _ReadRows) -> Table:
    lengths = {name: header.shape[0] for name, header in headers.items() if header.shape}

    def read(names: Sequence[str], _: Collection[str]) -> Iterator[Piece]:
        check_lengths(lengths, names)
        rows = min(_piece_rows(name, headers[name]) for name in names)
        for arrays in zip(*(_evenly(rows_of(name, rows), rows) for name in names), strict=True):
            yield Piece(dict(zip(names, arrays, strict=True)))

    def sample(name: str) -> Cells:
        header = headers[name]
        # An array may be huge or pickled and yet unused, so only flat numbers are looked at.
        if len(header.shape) == 1 and header.dtype.kind in "iuf" and lengths[name]:
            return next(rows_of(name, SAMPLE_ROWS))[:SAMPLE_ROWS]
        kind = header.dtype.kind
        return np.empty(
            (0, *(min(size, 1 << 19) for size in header.shape[1:4])), "O" if kind in "OSU" else "f4"
        )

    notes = note_options(name for name in headers if name not in lengths)
    return Table({name: sample(name) for name in lengths}, read, lengths, notes=notes, keyed=True)


def _evenly(arrays: Iterator[NDArray[Any]], rows: int) -> Iterator[NDArray[Any]]:
    """An array in Fortran's order, as pandas makes them, arrives whole."""
    return (array[start : start + rows] for array in arrays for start in range(0, len(array), rows))


def _piece_rows(name: str, header: Header) -> int:
    if 0 in header.shape:
        raise InvalidInputError(f"{quote(name)} is empty: its shape is {header.shape}")
    values = math.prod(header.shape[1:]) * max(header.dtype.itemsize // 4, 1)
    if values > PIECE_VALUES:
        raise TooLargeError(
            f"a row of {quote(name)} holds {values:,} values and the limit is {PIECE_VALUES:,}"
        )
    return min(PIECE_VALUES // values, 1 << 16)
