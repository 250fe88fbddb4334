"""A model's inputs, checked before any weights are loaded."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedgauge.errors import InvalidInputError, NonFiniteError, quote

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MISSING_SHOWN = 5
_NUMBERS: Any = (float, int, Real, np.bool_)


def read_texts(rows: Sequence[Any]) -> list[str]:
    for position, row in enumerate(rows):
        if not isinstance(row, str):
            raise InvalidInputError(f"inputs row {position} is {_kind(row)}; this model takes text")
        try:
            row.encode()
        except UnicodeError:
            raise InvalidInputError(f"inputs row {position} is not valid UTF-8 text") from None
    return list(rows)


def read_table(rows: Sequence[Any], columns: Sequence[str]) -> NDArray[np.float32]:
    """Those columns in that order, whatever the rows' own order. Other columns are ignored."""
    table = np.empty((len(rows), len(columns)), np.float32)
    for position, row in enumerate(rows):
        place = f"inputs row {position}"
        if not isinstance(row, Mapping):
            raise InvalidInputError(
                f"{place} is {_kind(row)}; this model takes an object from column names to numbers"
            )
        if missing := [name for name in columns if name not in row]:
            raise InvalidInputError(f"{place} lacks {_name_columns(missing)}")
        table[position] = [_read_number(place, name, row[name]) for name in columns]
    return table


def _name_columns(names: Sequence[str]) -> str:
    shown = ", ".join(quote(name, 80) for name in names[:_MISSING_SHOWN])
    more = f" and {len(names) - _MISSING_SHOWN} more" if len(names) > _MISSING_SHOWN else ""
    return f"the column{'s' if len(names) > 1 else ''} {shown}{more}"


def _read_number(place: str, column: str, value: Any) -> Any:
    if value is not None and not isinstance(value, _NUMBERS):
        raise InvalidInputError(
            f"{place} holds {_kind(value)} in {_name_columns([column])}; it must be a number"
        )
    if value is None or not -_FLOAT32_MAX <= value <= _FLOAT32_MAX:
        raise NonFiniteError(
            f"{place} holds no finite float32 number in {_name_columns([column])}; "
            "fill it in or leave the row out"
        )
    return value


def _kind(value: Any) -> str:
    if isinstance(value, Real):
        return "a number"
    kinds = {type(None): "null", str: "text", dict: "an object"}
    return kinds.get(type(value), f"a {type(value).__name__}")
