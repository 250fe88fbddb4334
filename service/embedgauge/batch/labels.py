"""Labels and ids: checked once, then compared only by equality."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedgauge.errors import InvalidInputError, quote

Label = bool | int | str

_KIND_NAMES = {bool: "a boolean", int: "an integer", str: "text"}


def as_text(label: Label) -> str:
    """The text by which labels and ids match between batches: 7 is "7", not "007"."""
    return str(label).lower() if isinstance(label, bool) else str(label)


@dataclass(frozen=True, eq=False)
class Labels:
    """Row i has the label `classes[codes[i]]`, and every class has a row."""

    codes: NDArray[np.int64]
    classes: list[Label]

    @classmethod
    def of(cls, labels: list[Label]) -> "Labels":
        code_of = {label: code for code, label in enumerate(dict.fromkeys(labels))}
        codes = np.fromiter(map(code_of.__getitem__, labels), np.int64, len(labels))
        return cls(codes, list(code_of))

    @cached_property
    def names(self) -> list[str]:
        return [as_text(label) for label in self.classes]

    def per_row(self) -> list[Label]:
        return [self.classes[code] for code in self.codes.tolist()]

    def take(self, rows: NDArray[np.integer[Any]]) -> "Labels":
        kept, codes = np.unique(self.codes[rows], return_inverse=True)
        return Labels(codes.astype(np.int64), [self.classes[code] for code in kept.tolist()])


def read_column(field: str, column: Any, rows: int) -> list[Label]:
    """One label or id for each row, all of one kind, from a list, array, tensor or series."""
    if getattr(column, "ndim", 1) == 2 and column.shape[1] == 1:
        column = np.asarray(column)[:, 0]
    listed = isinstance(column, list | tuple | range) or hasattr(column, "tolist")
    if not listed or getattr(column, "ndim", 1) != 1:
        raise InvalidInputError(f"{field} must be a flat list with one entry for each row")
    if len(column) != rows:
        raise InvalidInputError(
            f"{field} has {len(column):,} entries for {rows:,} rows; give one for each row"
        )
    values = column.tolist() if hasattr(column, "tolist") else list(column)
    if set(map(type, values)) in ({int}, {bool}):
        return values
    labels = [_read_label(field, row, value) for row, value in enumerate(values)]
    for row, label in enumerate(labels):
        if type(label) is not type(labels[0]):
            raise InvalidInputError(
                f"{field} row {row} is {_KIND_NAMES[type(label)]} but row 0 is "
                f"{_KIND_NAMES[type(labels[0])]}; use one kind throughout"
            )
    return labels


def _read_label(field: str, row: int, value: Any) -> Label:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        if isinstance(value, float) and abs(value) >= 2**53:
            raise InvalidInputError(
                f"{field} row {row} is a float too large to be exact; use an integer or text"
            )
        return int(value)
    if isinstance(value, str | bytes):
        try:
            return (value.encode() if isinstance(value, str) else value).decode()
        except UnicodeError:
            raise InvalidInputError(f"{field} row {row} is not valid UTF-8 text") from None
    if value is None:
        found = "null"
    else:
        found = quote(value) if isinstance(value, float) else f"a {type(value).__name__}"
    raise InvalidInputError(f"{field} row {row} is {found}; use an integer, text or a boolean")
