"""One pass over a table: gathers what its rows are, and hands each piece to the caller."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch.labels import Label
from embedgauge.batch.roles import IDS, LABELS, fold
from embedgauge.errors import InvalidInputError, quote
from embedgauge.files.identities import (
    check_filled,
    find_identity,
    note_lookalikes,
    to_labels,
    to_values,
)
from embedgauge.files.layout import ColumnSpec
from embedgauge.files.names import find_named
from embedgauge.files.table import CellError, Piece, Table


@dataclass(frozen=True)
class Identities:
    labels: list[Label] | None = None
    ids: list[Label] | None = None
    slices: list[Label] | None = None

    def take(self, rows: NDArray[np.integer[Any]]) -> "Identities":
        """Those rows' labels, and their ids or else their positions."""
        positions, labels, ids = rows.tolist(), self.labels, self.ids
        return Identities(
            None if labels is None else [labels[row] for row in positions],
            positions if ids is None else [ids[row] for row in positions],
        )


class Scan:
    def __init__(
        self, table: Table, layout: ColumnSpec, by: str | None = None, reserved: Sequence[str] = ()
    ) -> None:
        """`reserved` names columns that are a model's inputs, whatever they are called."""
        if table.is_empty:
            raise InvalidInputError("there are no rows")
        self.table, self.rows, self.notes = table, 0, list(table.notes)
        self._piece, self._part_start = Piece({}), 0
        named = (by, layout.label_column, layout.id_column, *layout.ignore_columns)
        taken = {find_named(name, table.sample) for name in named if name is not None}
        content = {fold(n) for n in (layout.vector_column, layout.input_column, *reserved) if n}
        unclaimed = [
            name for name in table.sample if name not in taken and fold(name) not in content
        ]
        self.roles = {
            "labels": find_identity(LABELS, table, unclaimed, layout.label_column),
            "ids": find_identity(IDS, table, unclaimed, layout.id_column),
            "slices": None if by is None else find_named(by, table.sample),
        }
        taken.update(name for name in self.roles.values() if name is not None)
        # The columns that are left to hold vectors or a model's inputs.
        self.free = [name for name in table.sample if name not in taken]
        if layout.labels is not None:
            self.roles["labels"] = None

    @classmethod
    def of(
        cls, table: Table, layout: ColumnSpec, by: str | None, reserved: Sequence[str] = ()
    ) -> Self:
        """Leaves to another file, if there is one, the columns that this table lacks."""
        names = set(map(fold, table.sample))
        if layout.lenient:
            ignored = tuple(name for name in layout.ignore_columns if fold(name) in names)
            layout = replace(layout, ignore_columns=ignored)
        if layout.lenient or layout.labels is not None:
            label, row_id, by = (
                name if name and fold(name) in names else None
                for name in (layout.label_column, layout.id_column, by)
            )
            layout = replace(layout, label_column=label, id_column=row_id)
        return cls(table, layout, by, reserved)

    def run(
        self, names: Sequence[str], consume: Callable[[Piece], None], *, numeric: bool = False
    ) -> Identities:
        values: dict[str, list[Any]] = {
            name: [] for name in self.roles.values() if name is not None
        }
        wanted = list(dict.fromkeys([*names, *values]))
        for piece in self.table.read(wanted, dict.fromkeys(names if numeric else ())):
            if piece.part != self._piece.part:
                self._part_start = self.rows
            self._piece = piece
            if rows := len(piece.columns[wanted[0]]):
                consume(piece)
                for name, gathered in values.items():
                    with self.placing(name):
                        cells = to_values(piece.columns[name])
                        check_filled(cells, untyped=name in self.table.untyped)
                    gathered += cells
                self.rows += rows
        if not self.rows:
            raise InvalidInputError("there are no rows")
        found = {
            role: to_labels(name, values[name], untyped=name in self.table.untyped)
            for role, name in self.roles.items()
            if name is not None
        }
        self.notes += note_lookalikes(found.get("labels", []))
        return Identities(**found)

    @contextmanager
    def placing(self, name: str | None) -> Iterator[None]:
        """Reports a bad cell of the current piece by its place in the file."""
        try:
            yield
        except CellError as error:
            lines, part = self._piece.lines, self._piece.part
            row = self.rows - self._part_start + error.row
            place = f"line {lines[error.row]:,}" if lines else f"row {row}"
            subject = "" if name is None else f"{quote(name)} "
            prefix = f"{part}: " if part else ""
            raise error.kind(f"{prefix}{place}: {subject}{error.complaint}") from None
