"""Reads a text file a block of whole lines at a time."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from embedgauge.batch.limits import MIB
from embedgauge.errors import TooLargeError, UndecodableError
from embedgauge.files.table import SAMPLE_ROWS, Piece, Table, damaged

BLOCK_CHARACTERS = 8 * MIB
LONGEST_LINE = 16 * MIB
# A spreadsheet may save all of its 1,048,576 rows, and that must still be read.
_MOST_SKIPPED = 1_200_000


def suffix_of(path: Path) -> str:
    """In lower case, and looking past the .gz that any text file may have."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as stream:
            yield stream
    except UnicodeDecodeError:
        raise UndecodableError("the text is not UTF-8; save it again as UTF-8") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise damaged("gzip", error) from None


def read_block(stream: IO[str]) -> str:
    """Some whole lines, or nothing at the end of the file."""
    return stream.read(BLOCK_CHARACTERS) + read_line(stream)


def read_line(stream: IO[str]) -> str:
    line = stream.readline(LONGEST_LINE)
    if len(line) == LONGEST_LINE:
        raise TooLargeError(f"a line is longer than the limit of {LONGEST_LINE:,} characters")
    return line


def read_lines(stream: IO[str]) -> Iterator[str]:
    return iter(lambda: read_line(stream), "")


class SkippedLines:
    """Bounds the work on lines that hold no row, of which a small .gz can have a billion."""

    def __init__(self) -> None:
        self._allowed = float(_MOST_SKIPPED)

    def allow(self, rows: int) -> None:
        self._allowed += 4 * rows

    def skip(self, line: int, characters: int) -> None:
        self._allowed -= max(1, characters / 32)
        if self._allowed < 0:
            raise TooLargeError(
                f"by line {line:,}, nearly all of the file is blank lines; remove them"
            )


def filled_lines(stream: IO[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    skipped = SkippedLines()
    for number, line in enumerate(read_lines(stream), 1):
        if line.isspace():
            skipped.skip(number, len(line))
        else:
            skipped.allow(1)
            yield number, line


def numbered_blocks(path: Path, skip: int = 0) -> Iterator[dict[int, str]]:
    """The lines that are not blank by their numbers, a few at a time."""
    with open_text(path) as stream:
        lines: dict[int, str] = {}
        characters = 0
        for number, line in islice(filled_lines(stream), skip, None):
            lines[number] = line
            characters += len(line)
            if len(lines) == SAMPLE_ROWS or characters > BLOCK_CHARACTERS:
                yield lines
                lines, characters = {}, 0
    if lines:
        yield lines


def open_lines(path: Path, name: str) -> Table:
    """A table of one column, with a row for each line that is not blank."""

    def read(*_: object) -> Iterator[Piece]:
        for lines in numbered_blocks(path):
            yield Piece({name: [line.strip() for line in lines.values()]}, list(lines))

    return Table(next(read(), Piece({})).columns, read, untyped=[name])
