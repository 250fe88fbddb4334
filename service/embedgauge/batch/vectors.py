"""Users' arrays, tensors and lists, turned into finite float32 or refused by row."""

import math
import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch.limits import Limits
from embedgauge.batch.roles import is_bookkeeping
from embedgauge.errors import InvalidInputError, NonFiniteError, quote

_SHAPES = {2: "(rows, dimensions)", 3: "(rows, partitions, dimensions)"}


def read_vectors(field: str, source: Any, axes: int | None, limits: Limits) -> NDArray[np.float32]:
    """A contiguous float32 array with `axes` axes, or with two or three where that is None."""
    for name in map(str, getattr(source, "columns", ())):
        if is_bookkeeping(name):
            raise InvalidInputError(
                f"{field} has the column {quote(name)}, which is no dimension; drop it"
            )
    source = _unwrap(source)
    shape = _leading_shape(source)
    check_shape(field, shape, axes, limits)
    if not isinstance(source, np.ndarray) or source.dtype == object:
        source = _stack_rows(field, source, shape)
    # The second test admits bfloat16 and the other extension floats.
    if source.dtype.kind not in "biuf" and not np.can_cast(source.dtype, np.float32):
        raise InvalidInputError(f"{field} must hold real numbers, not {source.dtype.name}")
    with np.errstate(over="ignore", invalid="ignore"):
        vectors = np.ascontiguousarray(source, dtype=np.float32)
    _check_finite(field, vectors, source)
    return vectors


def check_shape(field: str, shape: Sequence[int], axes: int | None, limits: Limits) -> None:
    """Refuses a shape before anything of that size is allocated."""
    if 0 in shape:
        raise InvalidInputError(f"{field} is empty; give at least one row of at least one number")
    allowed = [axes] if axes else list(_SHAPES)
    if len(shape) not in allowed:
        wanted = " or ".join(_SHAPES[count] for count in allowed)
        found = "more than 3 axes" if len(shape) > 3 else f"the shape {tuple(shape)}"
        other_field = {("embeddings", 3): "features", ("features", 2): "embeddings"}
        hint = other_field.get((field, len(shape)))
        raise InvalidInputError(
            f"{field} must have the shape {wanted} but has {found}"
            + (f"; send it as {hint}" if hint else "")
        )
    limits.check_shape(field, math.prod(shape[:-1]), shape[-1])


def _unwrap(source: Any) -> Any:
    # A tensor can only exist once torch is imported, and the client must not import it.
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor):
        tensor = source.detach().to_dense()
        narrow_float = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if narrow_float else tensor).numpy(force=True)
    if isinstance(source, np.ma.MaskedArray):
        return np.ma.filled(source.astype(np.float64), np.nan)
    return np.asarray(source) if hasattr(source, "__array__") else source


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _leading_shape(source: Any) -> tuple[int, ...]:
    """The shape that the first row promises, found without copying."""
    shape: list[int] = []
    while _is_sequence(source) and len(shape) <= 3:
        shape.append(len(source))
        source = _unwrap(source[0]) if len(source) else None
    return tuple(shape)


def _stack_rows(field: str, rows: Any, shape: tuple[int, ...]) -> NDArray[np.float64]:
    # Every row is measured first: a long row 0 before many short ones must not size the array.
    rows = [_unwrap(row) for row in rows]
    for position, row in enumerate(rows):
        if (found := _leading_shape(row)) != shape[1:]:
            sizes = ["×".join(map(str, sizes)) or "no" for sizes in (found, shape[1:])]
            raise InvalidInputError(
                f"{field} row {position} has {sizes[0]} values but row 0 has {sizes[1]}; "
                "every row needs the same shape"
            )
    stacked = np.empty(shape, np.float64)
    for position, row in enumerate(rows):
        vectors = row if len(shape) == 3 else [row]
        for target, vector in zip(stacked[position].reshape(-1, shape[-1]), vectors, strict=True):
            target[:] = _read_numbers(f"{field} row {position}", _unwrap(vector), shape[-1])
    return stacked


def _read_numbers(place: str, vector: Any, dimensions: int) -> Any:
    if not _is_sequence(vector) or len(vector) != dimensions:
        raise InvalidInputError(
            f"{place} has partitions of unequal length; each needs {dimensions}"
        )
    if isinstance(vector, np.ndarray) and vector.dtype.kind in "biuf" and vector.ndim == 1:
        return vector
    kinds = set(map(type, vector))
    if type(None) in kinds:
        raise NonFiniteError(f"{place} holds null; every value must be a finite number")
    if strangers := sorted(kind.__name__ for kind in kinds if not issubclass(kind, Real)):
        raise InvalidInputError(f"{place} holds a {strangers[0]}; every value must be a number")
    try:
        return np.asarray(vector, np.float64)
    except OverflowError:
        raise _out_of_range(place) from None


def _check_finite(field: str, vectors: NDArray[np.float32], source: NDArray[Any]) -> None:
    if np.isfinite(vectors.min()) and np.isfinite(vectors.max()):
        return
    bad_rows = np.flatnonzero(~np.isfinite(vectors).reshape(len(vectors), -1).all(axis=1))
    place, first = f"{field} row {bad_rows[0]}", source[bad_rows[0]]
    if np.isfinite(first).all():
        raise _out_of_range(place)
    raise NonFiniteError(
        f"{place} holds {'NaN' if np.isnan(first).any() else 'Infinity'} "
        f"({len(bad_rows):,} of {len(vectors):,} rows are not finite); check the encoder's output"
    )


def _out_of_range(place: str) -> NonFiniteError:
    return NonFiniteError(f"{place} holds a value beyond float32's range (±3.4e38); scale it down")
