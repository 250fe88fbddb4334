"""JSON and JSON Lines: records, a request's body, an embedding API's reply, or pandas' forms."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from embedgauge.batch.limits import Limits
from embedgauge.errors import InvalidInputError, TooLargeError, UndecodableError
from embedgauge.files.names import check_latecomers, note_options
from embedgauge.files.table import (
    SAMPLE_ROWS,
    NoRowsError,
    Piece,
    Table,
    check_distinct,
    check_lengths,
)
from embedgauge.files.text import BLOCK_CHARACTERS, open_text, read_lines, suffix_of

_PIECE_ROWS = 1024
_MOST_COLUMNS = 50_000
# The column of a row that is a bare list or string.
_BARE: dict[type, str] = {list: "vectors", str: "text"}


def open_json(path: Path, limits: Limits) -> Table:
    """Goes by the content, since Spark and Hugging Face write JSON Lines into .json files."""
    with open_text(path) as stream:
        head = stream.read(BLOCK_CHARACTERS)
        if not head.strip():
            raise NoRowsError("the file is empty")
        if _is_json_lines(head, named_so=suffix_of(path) != ".json"):
            return _open_lines(path)
        text = head + stream.read(limits.max_json_bytes)
    if len(text) > limits.max_json_bytes:
        raise TooLargeError(
            f"one JSON document is limited to {limits.max_json_bytes:,} characters; "
            "use JSON Lines or Parquet, which are read a piece at a time"
        )
    try:
        document = from_json(text)
    except ValueError as error:
        raise UndecodableError(f"broken JSON: {error}") from None
    return _open_document(document)


def _is_json_lines(head: str, *, named_so: bool) -> bool:
    first, _, rest = head.strip().partition("\n")
    try:
        value = from_json(first)
    except ValueError:
        return named_so and first.strip() not in ("[", "{") and bool(rest)
    return bool(rest) or _is_one_record(value)


def _is_one_record(value: Any) -> bool:
    """A single line is a whole document, unless it is a row, as in one of Spark's small parts."""
    if not isinstance(value, dict) or all(isinstance(cell, list | dict) for cell in value.values()):
        return False
    lists = [cell for cell in value.values() if isinstance(cell, list)]
    return all(isinstance(item, int | float) for cell in lists for item in cell)


def _open_lines(path: Path) -> Table:
    lines = _parse_lines(path)
    sample = _sample([record for _, record, _ in islice(lines, SAMPLE_ROWS)])
    return Table(sample, partial(_read_lines, path, sample.keys()))


def _parse_lines(path: Path) -> Iterator[tuple[int, Mapping[str, Any], int]]:
    with open_text(path) as stream:
        for number, line in enumerate(read_lines(stream), 1):
            if line.isspace():
                continue
            try:
                value = from_json(line.rstrip())
            except ValueError as error:
                reason = str(error).replace(" line 1 ", " ")
                raise UndecodableError(f"line {number:,} is broken JSON: {reason}") from None
            yield number, _flatten(value), len(line)


def _read_lines(
    path: Path, sampled: Collection[str], names: Sequence[str], _: Collection[str]
) -> Iterator[Piece]:
    records: list[Mapping[str, Any]] = []
    lines: list[int] = []
    size = 0
    for number, record, length in _parse_lines(path):
        records.append(record)
        lines.append(number)
        size += length
        if len(records) == _PIECE_ROWS or size > BLOCK_CHARACTERS:
            yield Piece(_select(records, sampled, names), lines)
            records, lines, size = [], [], 0
    if records:
        yield Piece(_select(records, sampled, names), lines)


def _flatten(value: Any) -> Mapping[str, Any]:
    """A row's cells. Vector stores keep labels one level down, as in `metadata.label`."""
    if not isinstance(value, dict):
        return {_BARE.get(type(value), "value"): value}
    inner = {
        f"{name}.{key}": item
        for name, cell in value.items()
        if isinstance(cell, dict) and "values" not in cell
        for key, item in cell.items()
    }
    return inner | value if inner else value


def _sample(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    if len(names) > _MOST_COLUMNS:
        raise TooLargeError(f"the rows have more than {_MOST_COLUMNS:,} different keys")
    return _transpose(records, names)


def _select(
    records: Sequence[Mapping[str, Any]], sampled: Collection[str], names: Sequence[str]
) -> dict[str, list[Any]]:
    if late := set[str]().union(*records).difference(sampled):
        check_latecomers(late, names)
    return _transpose(records, names)


def _transpose(records: Sequence[Mapping[str, Any]], names: Iterable[str]) -> dict[str, list[Any]]:
    return {name: [record.get(name) for record in records] for name in names}


def _open_document(document: Any) -> Table:
    if isinstance(document, list):
        return _open_records(document)
    if not isinstance(document, dict):
        raise InvalidInputError("the JSON must be a list of rows, or an object of columns")
    data, names = document.get("data"), document.get("columns")
    if isinstance(data, list) and isinstance(names, list):
        return _open_records(_name_cells([str(name) for name in names], data))
    if isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        # An embedding API may answer in any order.
        if all(type(row.get("index")) is int for row in data) and "schema" not in document:
            data.sort(key=lambda row: row["index"])
        return _open_records(data)
    if document and all(isinstance(value, dict) for value in document.values()):
        return _open_pandas(document)
    return _open_columns(document)


def _name_cells(names: list[str], rows: list[Any]) -> list[dict[str, Any]]:
    check_distinct(names)
    for position, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != len(names):
            raise InvalidInputError(f"row {position} does not have a cell for each of the columns")
    return [dict(zip(names, row, strict=True)) for row in rows]


def _open_pandas(document: dict[str, dict[str, Any]]) -> Table:
    """`to_json()` writes {column: {index: cell}}, and with orient="index" the reverse."""
    if all(key.isdecimal() for key in document) and not all(
        key.isdecimal() for key in next(iter(document.values()))
    ):
        return _open_records(list(document.values()))
    index = next(iter(document.values())).keys()
    if any(cells.keys() != index for cells in document.values()):
        raise InvalidInputError("the JSON's columns do not share one index")
    return _open_columns({name: [cells[key] for key in index] for name, cells in document.items()})


def _open_records(rows: list[Any]) -> Table:
    def read(names: Sequence[str], _: Collection[str]) -> Iterator[Piece]:
        for start in range(0, len(rows), _PIECE_ROWS):
            yield Piece(
                _select(list(map(_flatten, rows[start : start + _PIECE_ROWS])), sample, names)
            )

    sample = _sample(list(map(_flatten, rows[:SAMPLE_ROWS])))
    return Table(sample, read, dict.fromkeys(sample, len(rows)))


def _open_columns(document: dict[str, Any]) -> Table:
    columns = {name: cells for name, cells in document.items() if isinstance(cells, list)}
    lengths = {name: len(cells) for name, cells in columns.items()}

    def read(names: Sequence[str], _: Collection[str]) -> Iterator[Piece]:
        for start in range(0, check_lengths(lengths, names), _PIECE_ROWS):
            yield Piece({name: columns[name][start : start + _PIECE_ROWS] for name in names})

    sample = {name: cells[:SAMPLE_ROWS] for name, cells in columns.items()}
    return Table(sample, read, lengths, notes=note_options(document), keyed=True)
