"""A JSON body, whose vectors reach numpy without ever becoming Python floats."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np
import simdjson
from numpy.typing import NDArray

from embedgauge.batch.limits import Limits
from embedgauge.errors import InvalidInputError
from embedgauge.wire.fields import VECTOR_FIELDS, check_field_shape
from embedgauge.wire.json_text import count_containers, parse_object

JSON_TYPE = "application/json"

_ARRAY = (list, simdjson.Array)


class JsonBody(Mapping[str, Any]):
    """The members by name. Each is measured, then converted, when asked for."""

    def __init__(self, text: bytes | bytearray, limits: Limits) -> None:
        containers = count_containers(text, limits)
        self._limits = limits
        self._members = parse_object(text)
        # simdjson flattens whatever nesting it meets. That is safe only where the first rows'
        # shapes account for every array in the text.
        self._nothing_hidden = containers == 1 + sum(map(self._arrays_promised, self._members))

    def __getitem__(self, name: str) -> Any:
        value = self._members[name]
        if isinstance(value, simdjson.Object):
            return value.as_dict()
        if not isinstance(value, _ARRAY):
            return value
        if name not in VECTOR_FIELDS:
            check_field_shape(name, [len(value)], self._limits)
            return _as_list(value)
        return self._read_vectors(name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def _arrays_promised(self, name: str) -> int:
        sizes, _ = _first_row(self._members[name])
        if name in VECTOR_FIELDS and sizes:
            return sum(accumulate([1, *sizes[:-1]], mul))
        return int(bool(sizes))

    def _read_vectors(self, name: str, rows: Any) -> Any:
        """An array, or else lists whose fault `make_batch` will name."""
        shape, first = _first_row(rows)
        if isinstance(first, str) and len(shape) < 3:
            shape.append(len(from_base64(f"{name} row 0", first)))
        check_field_shape(name, shape, self._limits)
        if self._nothing_hidden and isinstance(rows, simdjson.Array) and _has_shape(rows, shape):
            with suppress(TypeError):  # Some value is not a number.
                return np.frombuffer(rows.as_buffer(of_type="d")).reshape(shape)
        return [
            _decode_row(f"{name} row {position}", row, len(shape) - 1)
            for position, row in enumerate(_as_list(rows))
        ]


def _as_list(array: Any) -> Any:
    return array.as_list() if isinstance(array, simdjson.Array) else array


def _first_row(value: Any) -> tuple[list[int], Any]:
    """The lengths of the arrays on the way down to the first value, and that value."""
    sizes = []
    while isinstance(value, _ARRAY):
        sizes.append(len(value))
        value = value[0] if len(value) else None
    return sizes, value


def _has_shape(value: Any, shape: Sequence[int]) -> bool:
    if not isinstance(value, simdjson.Array) or len(value) != shape[0]:
        return False
    return len(shape) == 1 or all(_has_shape(part, shape[1:]) for part in value)


def _decode_row(place: str, row: Any, axes: int) -> Any:
    if isinstance(row, str):
        return from_base64(place, row)
    if not isinstance(row, list):
        return row
    if axes > 1:
        return [_decode_row(place, partition, axes - 1) for partition in row]
    if bool in set(map(type, row)):
        raise InvalidInputError(f"{place} holds true or false; every value must be a number")
    return row


def from_base64(place: str, text: str) -> NDArray[np.float32]:
    try:
        return np.frombuffer(base64.b64decode(text, validate=True), "<f4")
    except ValueError:
        raise InvalidInputError(
            f"{place} holds text that is not base64 of little-endian float32; "
            "give a vector as a list of numbers, or as one such string"
        ) from None
