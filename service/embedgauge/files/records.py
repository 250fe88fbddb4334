"""A delimited file's lines, cut into cells."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from embedgauge.errors import UndecodableError
from embedgauge.files.cells import NON_FINITE, NUMBER
from embedgauge.files.printed import looks_printed
from embedgauge.files.text import LONGEST_LINE


@dataclass(frozen=True)
class Record:
    line: int
    cells: list[str]


def split_records(lines: Iterable[str], delimiter: str, first_line: int = 1) -> Iterator[Record]:
    """Every record, blank ones too, with the spaces around its cells removed."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield Record(line, [cell.strip().removeprefix("\ufeff") for cell in cells])
            line = first_line + reader.line_num
    except csv.Error:
        raise UndecodableError(
            f"line {line:,} opens a quote that does not close at the end of its cell; "
            'a " inside a quoted cell is written ""'
        ) from None


def usual_width(records: list[Record]) -> int:
    counts = Counter(len(record.cells) for record in records)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def is_value(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell)) or cell.lower() in NON_FINITE or looks_printed(cell)
