"""Works out from a CSV or TSV's first lines how it is written, and where its table starts."""

import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

from embedgauge.errors import InvalidInputError, UndecodableError
from embedgauge.files.cells import NUMBER
from embedgauge.files.header import check_title, find_named_header, find_start, name_columns
from embedgauge.files.records import Record, is_value, split_records, usual_width
from embedgauge.files.table import SAMPLE_ROWS, NoRowsError

# A comma comes late because it is also a decimal mark, and stands inside printed vectors.
_DELIMITERS = "\t;,| "
_PLAINLY_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: str
    # The header as written, or None where the file has none.
    header: list[str] | None
    names: list[str]
    # The first rows under the header.
    sample: list[Record]


def find_dialect(head: str, header_words: Collection[str]) -> Dialect:
    lines = list(io.StringIO(head))
    readings = {delimiter: _first_records(lines, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(_DELIMITERS, key=lambda d: _plausibility(d, readings[d], header_words))
    records = readings[delimiter]
    if len(records) < 2:
        # Reports the broken quote, if that is what cut the reading short.
        list(islice(split_records(lines, delimiter), SAMPLE_ROWS))
    if not records:
        raise NoRowsError("the file is empty")
    _check_brackets(records[-1], delimiter)
    start, has_header = find_start(records, header_words)
    check_title(records[:start], records[start])
    header = records[start].cells if has_header else None
    sample = records[start + has_header :]
    if not sample:
        raise NoRowsError("there is a header but no rows")
    names = name_columns(header, sample)
    return Dialect(delimiter, _find_decimal(delimiter, sample), header, names, sample)


def _first_records(lines: list[str], delimiter: str) -> list[Record]:
    filled = (record for record in split_records(lines, delimiter) if any(record.cells))
    records: list[Record] = []
    try:
        for record in islice(filled, SAMPLE_ROWS):
            records.append(record)  # what came before a fault is kept
    except UndecodableError:
        pass  # A wrong delimiter, or the head ends in a quoted cell. The full read will tell.
    return records


def _plausibility(
    delimiter: str, records: list[Record], header_words: Collection[str]
) -> tuple[bool, ...]:
    width = usual_width(records)
    rows = [record.cells for record in records if len(record.cells) == width]
    # Spaces part the numbers of numpy.savetxt, but also the words of any title or sentence.
    if delimiter == " " and not (rows and all(map(NUMBER.fullmatch, filter(None, rows[-1])))):
        return (False,)
    header = find_named_header(records, header_words)
    named = header is not None
    wide_header = header is not None and len(records[header].cells) > 1
    splits = width > 1 and 2 * len(rows) >= len(records)
    has_values = bool(rows) and any(map(is_value, rows[-1]))
    return (bool(records), wide_header, named, splits and has_values, splits, len(records) > 1)


def _check_brackets(record: Record, delimiter: str) -> None:
    """An unquoted [1, 2, 3] falls apart into cells, of which only the inner ones are numbers."""
    opens = any(cell[:1] in "[({" and NUMBER.fullmatch(cell[1:]) for cell in record.cells)
    if opens and any(cell[-1:] in "])}" and NUMBER.fullmatch(cell[:-1]) for cell in record.cells):
        raise InvalidInputError(
            f"line {record.line:,} has a vector that is split at each {delimiter!r}; "
            "put each in double quotes, or name a file of one list a line .jsonl"
        )


def _find_decimal(delimiter: str, sample: list[Record]) -> str:
    numbers = [cell for record in sample for cell in record.cells[:64] if NUMBER.fullmatch(cell)]
    points = sum("." in cell for cell in numbers)
    if delimiter == ";":
        return "," if sum("," in cell for cell in numbers) >= points else "."
    # 1,234 alone could be a thousand, so it is left to be refused.
    commas = sum(bool(_PLAINLY_DECIMAL_COMMA.fullmatch(cell)) for cell in numbers)
    return "," if commas > points else "."
