"""Finds the header of a CSV or TSV below any title, and names the columns."""

from collections.abc import Collection

from embedgauge.batch.roles import fold
from embedgauge.errors import InvalidInputError
from embedgauge.files.cells import NUMBER
from embedgauge.files.printed import looks_printed
from embedgauge.files.records import Record, is_value, usual_width
from embedgauge.files.table import check_distinct

_MOST_TITLE_LINES = 3


def _may_be_header(cells: list[str]) -> bool:
    """A header's only numbers are those by which pandas names columns: distinct and whole."""
    values = [cell for cell in cells if is_value(cell)]
    if len(values) > 2 and _count_up(values):
        return True
    return all(map(str.isdecimal, values)) and len(set(values)) == len(values)


def _count_up(values: list[str]) -> bool:
    numbers = list(map(_as_integer, values))
    return any(numbers == [str(first + n) for n in range(len(values))] for first in (0, 1))


def _as_integer(cell: str) -> str:
    """A spreadsheet formats a header's numbers like the rest: 1 becomes 1.00 or 1,0E+00."""
    if cell.isdecimal() or not NUMBER.fullmatch(cell):
        return cell
    number = float(cell.replace(",", "."))
    return str(int(number)) if number.is_integer() else cell


def find_named_header(records: list[Record], header_words: Collection[str]) -> int | None:
    width = usual_width(records)
    best, best_fit = None, (False, 0)
    for position, record in enumerate(records):
        known = len(_known_words(record, header_words))
        fit = (len(record.cells) == width, known)
        is_lone_word = sum(map(bool, record.cells)) == 1 and len(record.cells) > 2
        if not _may_be_header(record.cells):
            if len(record.cells) == width:
                break
        elif known and fit > best_fit and not is_lone_word:
            best, best_fit = position, fit
        if best is not None and best_fit[0] and position > best + 5:
            break
    return best


def find_start(records: list[Record], header_words: Collection[str]) -> tuple[int, bool]:
    """The first record of the table, and whether it is a header."""
    width = usual_width(records)
    fullest = max(sum(map(bool, record.cells)) for record in records if len(record.cells) == width)
    full = next(
        position
        for position, record in enumerate(records)
        if 2 * sum(map(bool, record.cells)) > fullest or (len(record.cells) == width == 2)
        if any(record.cells[1:]) or fullest == 1
    )
    named = find_named_header(records, header_words)
    if named is not None and (len(records[named].cells) > 1 or width == 1 or named >= full):
        return _settle_among_texts(records, named, header_words), True
    cells = records[full].cells
    values = [cell for cell in cells if is_value(cell)]
    if not values:
        return full, True
    if not (all(map(str.isdecimal, values)) and _count_up(values)):
        return full, False
    return full, _counts_columns(records[full], records[full + 1 :], len(values))


def _known_words(record: Record, header_words: Collection[str]) -> set[str]:
    return {fold(cell) for cell in record.cells if fold(cell) in header_words}


def _settle_among_texts(records: list[Record], named: int, header_words: Collection[str]) -> int:
    """In a table of texts, a row may hold a word such as `question`, and the header none."""
    header = records[named]
    width = len(header.cells)
    above = [
        at for at in range(named) if len(records[at].cells) == width and all(records[at].cells)
    ]
    if not above or not all(_may_be_header(record.cells) for record in records[named:]):
        return named
    if _known_words(records[above[0]], header_words) and above[0] + 1 < named:
        return above[0]
    if len(_known_words(header, header_words)) == width and len(above) <= _MOST_TITLE_LINES:
        return named
    raise InvalidInputError(
        f"the header could be line {records[above[0]].line:,} or line {header.line:,}; "
        "remove any title, or name the columns with --input-column and --label-column"
    )


def _counts_columns(first: Record, rest: list[Record], numbers: int) -> bool:
    """Whether a first line with 0, 1, 2, … names the columns, as pandas does, or is a row."""
    below = [cell for record in rest for cell in record.cells if NUMBER.fullmatch(cell)]
    if numbers >= 8 or (numbers > 1 and not all(cell.lstrip("+-").isdecimal() for cell in below)):
        return True
    if numbers == 1:
        return False
    raise InvalidInputError(
        f"line {first.line:,} could be a header or a row; give the columns names such as d0, d1"
    )


def check_title(title: list[Record], first: Record) -> None:
    """What stands above the table is skipped, so it must not be a damaged row."""
    for record in title:
        values = sum(map(is_value, record.cells))
        if any(map(looks_printed, record.cells)) or 2 * values > sum(map(bool, record.cells)):
            raise InvalidInputError(
                f"line {record.line:,} holds numbers but does not match the table that starts "
                f"at line {first.line:,}; complete or remove it"
            )


def name_columns(header: list[str] | None, sample: list[Record]) -> list[str]:
    if header is None:
        width = usual_width(sample)
        while width > 1 and not any(any(record.cells[width - 1 :]) for record in sample):
            width -= 1  # a delimiter at the end of every line
        return [str(position + 1) for position in range(width)]
    # numpy.savetxt writes its header as a comment.
    names = list(map(_as_integer, [header[0].removeprefix("# "), *header[1:]]))
    while not names[-1] and not any(any(record.cells[len(names) - 1 :]) for record in sample):
        names.pop()
    names = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
    for position, name in enumerate(names):
        if name.startswith("Unnamed: ") and name in names[:position]:
            names[position] += f".{position}"  # saved with its index twice
    check_distinct(names)
    return names
