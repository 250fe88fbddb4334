"""The columns that say what a row is: its label, its id and its slice."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from embedgauge.batch.labels import Label, read_column
from embedgauge.batch.roles import Role
from embedgauge.errors import quote
from embedgauge.files.cells import holds_vectors, sample_numbers
from embedgauge.files.names import find_named, find_usual
from embedgauge.files.table import CellError, Cells, Table

# Each writes one integer in one way only: plainly, as pandas does beside a gap, as numpy.savetxt.
_INTEGER_STYLES = (
    re.compile(r"0|-?[1-9][0-9]{0,17}"),
    re.compile(r"(0|-?[1-9][0-9]{0,14})\.0"),
    re.compile(r"-?[0-9]\.[0-9]{18}e\+(0[0-9]|1[0-4])"),
)
_BOOLEAN_STYLES = ({"True", "False"}, {"true", "false"}, {"TRUE", "FALSE"})


def find_identity(role: Role, table: Table, free: Sequence[str], asked: str | None) -> str | None:
    if asked is not None:
        return find_named(asked, table.sample)
    rows = {table.lengths.get(name) for name in free if holds_vectors(table.sample[name])}

    def fits(name: str) -> bool:
        numbers = sample_numbers(table.sample[name])
        is_measure = numbers is not None and bool((numbers != numbers.round()).any())
        is_as_long = not rows or table.lengths.get(name) in rows
        return is_as_long and not is_measure and not holds_vectors(table.sample[name])

    return find_usual(role, free, fits)


def to_values(cells: Cells) -> list[Any]:
    if isinstance(cells, np.ndarray):
        if cells.shape[1:] not in ((), (1,)):
            raise CellError(0, "holds several values a row; for one-hot labels, save the argmax")
        return list(cells.ravel().tolist())
    return cells


def check_filled(values: list[Any], *, untyped: bool) -> None:
    for row, value in enumerate(values):
        if value is None or value != value or (untyped and value == ""):
            raise CellError(row, "is empty; fill it in, or leave the row out")


def to_labels(name: str, values: list[Any], *, untyped: bool) -> list[Label]:
    return read_column(quote(name), _restore_type(values) if untyped else values, len(values))


def _restore_type(texts: list[str]) -> Sequence[Label]:
    """Integers or booleans only where the whole column is, so that 007 and 7 stay two labels."""
    distinct = set(texts)
    if any(distinct <= style for style in _BOOLEAN_STYLES):
        return [text.lower() == "true" for text in texts]
    if any(all(map(style.fullmatch, distinct)) for style in _INTEGER_STYLES):
        numbers = {text: int(Decimal(text)) for text in distinct}
        if all(number == Decimal(text) for text, number in numbers.items()):
            return [numbers[text] for text in texts]
    return texts


def note_lookalikes(labels: list[Label]) -> list[str]:
    """Labels stay what they are, but two spellings of one class are usually a slip."""
    first_spelling: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if isinstance(label, str):
            plain = (
                unicodedata.normalize("NFKC", label).casefold().strip(" \t\n\0").removesuffix(".0")
            )
            first = first_spelling.setdefault(plain.rstrip("."), label)
            if first != label:
                looks_same = (
                    len({unicodedata.normalize("NFC", text) for text in (first, label)}) == 1
                )
                pair = [ascii(text[:40]) if looks_same else quote(text) for text in (first, label)]
                return [f"the labels {pair[0]} and {pair[1]} look alike but count as two classes"]
    return []
