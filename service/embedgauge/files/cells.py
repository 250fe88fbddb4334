"""Turns a column's cells into numbers or vectors."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch.limits import Limits
from embedgauge.errors import NonFiniteError, TooLargeError, quote
from embedgauge.files.printed import looks_printed, parse_printed
from embedgauge.files.table import CellError, Cells

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
NON_FINITE = {"nan", "-nan", "inf", "-inf", "infinity", "-infinity"}
_SPARK_KEYS = {"type", "values"}


def holds_vectors(cells: Cells) -> bool:
    if isinstance(cells, np.ndarray):
        return cells.ndim > 1 and cells.shape[1:] != (1,) and cells.dtype.kind not in "SUO"
    first = next((cell for cell in cells if cell is not None and cell != ""), None)
    if isinstance(first, dict):
        return first.keys() >= _SPARK_KEYS
    if isinstance(first, str):
        return looks_printed(first)
    while isinstance(first, list) and first and isinstance(first[0], list):
        first = first[0]
    return isinstance(first, list) and any(isinstance(value, int | float) for value in first)


def sample_numbers(cells: Cells) -> NDArray[np.float64] | None:
    """The numbers in a column of numbers. Bad cells among them must not hide a dimension."""
    if isinstance(cells, np.ndarray):
        return cells.astype(np.float64) if cells.ndim == 1 and cells.dtype.kind in "iuf" else None
    texts = [str(cell) for cell in cells if isinstance(cell, int | float | str) and cell != ""]
    numbers = [float(text.replace(",", ".")) for text in texts if NUMBER.fullmatch(text)]
    is_numeric = 2 * len(numbers) >= len(texts) or not all(map(float.is_integer, numbers))
    return np.array(numbers) if numbers and is_numeric else None


def to_numbers(cells: Cells) -> NDArray[Any]:
    """One number for each row, NaN where the cell is empty."""
    if isinstance(cells, np.ndarray):
        if cells.ndim == 1 and cells.dtype.kind in "biuf":
            return cells
        cells = cells.tolist()
    numbers = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            numbers[row] = np.nan if cell is None or cell == "" else float(cell)
        except (TypeError, ValueError, OverflowError):
            raise CellError(row, f"is {_show(cell)}, not a number") from None
    return numbers


def to_vectors(cells: Cells, shape: tuple[int, ...] | None, limits: Limits) -> NDArray[Any]:
    """The vectors as one array. `shape` is that of each earlier row, if there were any."""
    if isinstance(cells, np.ndarray) and cells.ndim > 1 and cells.dtype.kind not in "SU":
        _check_row(0, cells.shape[1:], shape)
        return cells
    vectors: list[NDArray[Any]] = []
    for row, cell in enumerate(cells.tolist() if isinstance(cells, np.ndarray) else cells):
        vector = _read_vector(row, cell, limits)
        _check_row(row, vector.shape, shape)
        shape = vector.shape
        vectors.append(vector)
    return np.stack(vectors)


def to_finite_float32(
    values: NDArray[Any], names: Sequence[str] = (), remedy: str = "check the encoder's output"
) -> NDArray[np.float32]:
    """`names` are those of the dimensions, where each has a column."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = np.ascontiguousarray(values, dtype=np.float32)
    finite = np.isfinite(narrowed).reshape(len(narrowed), -1)
    if finite.all():
        return narrowed
    row, position = divmod(int(finite.argmin()), finite.shape[1])
    value = values[row].flat[position]
    if np.isfinite(value):
        fault = "a value beyond float32's range (±3.4e38); scale it down"
    else:
        found = "NaN or an empty value" if np.isnan(value) else "Infinity"
        fault = f"{found}; {remedy}"
    subject = f"{quote(names[position])} " if names else ""
    raise CellError(row, f"{subject}holds {fault}", NonFiniteError)


def _check_row(row: int, found: tuple[int, ...], expected: tuple[int, ...] | None) -> None:
    if not 1 <= len(found) <= 2 or 0 in found:
        raise CellError(row, f"has the shape {found}; a row needs one vector, or one a partition")
    if expected and found != expected:
        sizes = ["×".join(map(str, sizes)) for sizes in (found, expected)]
        raise CellError(row, f"has {sizes[0]} values but the rows before it have {sizes[1]}")


def _read_vector(row: int, cell: Any, limits: Limits) -> NDArray[Any]:
    if cell is None or cell == "":
        raise CellError(row, "is empty; every row needs a vector", NonFiniteError)
    if isinstance(cell, str):
        cell = parse_printed(row, cell)
    elif isinstance(cell, dict) and cell.keys() >= _SPARK_KEYS:
        cell = _densify(row, cell, limits) if cell["type"] == 0 else cell["values"]
    if not isinstance(cell, list | np.ndarray):
        raise CellError(row, f"is {_show(cell)}, not a vector")
    return cell if isinstance(cell, np.ndarray) else _list_as_array(row, cell)


def _list_as_array(row: int, values: list[Any]) -> NDArray[np.float64]:
    kinds = set(map(type, values))
    if kinds == {list} and len(set(map(len, values))) == 1:
        kinds = {type(value) for partition in values for value in partition}
    if not kinds <= {float, int, bool, type(None)}:
        found = "text" if str in kinds else "lists of unequal shape, or objects,"
        raise CellError(row, f"holds {found} where a vector has numbers")
    try:
        return np.array(values, np.float64)
    except OverflowError:
        raise CellError(row, "holds a value beyond float32's range", NonFiniteError) from None


def _densify(row: int, sparse: dict[str, Any], limits: Limits) -> NDArray[np.float64]:
    """Spark ML stores a vector as a struct: type 1 is dense, and type 0 sparse."""
    size, indices, values = sparse.get("size"), sparse.get("indices"), sparse["values"]
    if isinstance(size, int) and size > limits.max_dimensions:
        complaint = f"has {size:,} dimensions and the limit is {limits.max_dimensions:,}"
        raise CellError(row, complaint, TooLargeError)
    if not (
        type(size) is int
        and size > 0
        and isinstance(indices, list)
        and isinstance(values, list)
        and all(type(index) is int and 0 <= index < size for index in indices)
        and (numbers := _list_as_array(row, values)).shape == (len(indices),)
    ):
        raise CellError(row, "is a sparse vector whose size, indices and values disagree")
    dense = np.zeros(size)
    dense[indices] = numbers
    return dense


def _show(cell: Any) -> str:
    return quote(cell) if isinstance(cell, str | float) else f"a {type(cell).__name__}"
