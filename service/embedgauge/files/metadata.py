"""Labels that live in a second file, such as labels.npy or the projector's metadata.tsv."""

from itertools import islice
from pathlib import Path

from embedgauge.batch.labels import Label, as_text
from embedgauge.batch.limits import Limits
from embedgauge.batch.roles import IDS, LABELS, fold
from embedgauge.errors import InvalidInputError, quote
from embedgauge.files.formats import open_table
from embedgauge.files.layout import ColumnSpec
from embedgauge.files.names import header_words, listing
from embedgauge.files.records import split_records
from embedgauge.files.scan import Identities, Scan
from embedgauge.files.table import SAMPLE_ROWS, Piece, Table, check_distinct, errors_naming
from embedgauge.files.text import open_text, read_lines, suffix_of

# The projector's own names, as TensorBoard's writers and its tutorial give them.
_PROJECTOR_VECTORS = ("tensors.tsv", "vectors.tsv", "vecs.tsv")
_PROJECTOR_METADATA = ("metadata.tsv", "meta.tsv")


def find_projector_pair(path: Path) -> tuple[Path, Path] | None:
    """The vectors and metadata, given the former or the folder of both."""
    folder = path if path.is_dir() else path.parent
    vectors = [folder / name for name in _PROJECTOR_VECTORS if path in (folder, folder / name)]
    metadata = [folder / name for name in _PROJECTOR_METADATA]
    pairs = [
        (one, other) for one in vectors for other in metadata if one.is_file() and other.is_file()
    ]
    return pairs[0] if len(pairs) == 1 else None


def read_metadata(
    layout: ColumnSpec, by: str | None, main: Scan, known: Identities, limits: Limits
) -> tuple[Identities, list[str]]:
    """What the main file's rows are once `layout.labels` is read too, and notes about that."""
    assert layout.labels is not None
    with errors_naming(layout.labels):
        table = _open(layout.labels, header_words(layout, [by]), main.rows, limits)
        first, *others = table.sample
        label = layout.label_column if others or fold(first) in IDS.usual else first
        row_id = None if known.ids and layout.id_column not in table.sample else layout.id_column
        scan = Scan(
            table, ColumnSpec(label_column=label, id_column=row_id), None if known.slices else by
        )
        if scan.roles["labels"] is None:
            raise InvalidInputError(
                f"the labels could be any of {listing(table.sample)}; choose with {LABELS.flag}"
            )

        def stop_early(_: Piece) -> None:
            if scan.rows > main.rows:
                raise _miscount(f"over {scan.rows:,}", main.rows)

        found = scan.run([], stop_early)
        if scan.rows != main.rows:
            raise _miscount(f"{scan.rows:,}", main.rows)
        if known.ids and found.ids:
            _check_same_order(known.ids, found.ids)
    joined = Identities(found.labels, known.ids or found.ids, known.slices or found.slices)
    return joined, scan.notes


def _check_same_order(ids: list[Label], others: list[Label]) -> None:
    for row, (one, other) in enumerate(zip(ids, others, strict=True)):
        if as_text(one) != as_text(other):
            raise InvalidInputError(
                f"row {row} has the id {quote(other)} here but {quote(one)} beside its vector; "
                "put both files in the same order"
            )


def _miscount(labels: str, rows: int) -> InvalidInputError:
    return InvalidInputError(f"there are {labels} labels for {rows:,} rows; give one for each row")


def _open(path: Path, words: set[str], rows: int, limits: Limits) -> Table:
    suffix = suffix_of(path)
    if suffix in (".txt", ".tsv", ".csv"):
        with open_text(path) as stream:
            numbered = (item for item in enumerate(read_lines(stream), 1) if item[1].strip())
            lines = dict(islice(numbered, rows + SAMPLE_ROWS))
        if table := _open_plain(lines, suffix, words, rows):
            return table
    return open_table(path, words, limits)


def _open_plain(lines: dict[int, str], suffix: str, words: set[str], rows: int) -> Table | None:
    """One row a line. The projector never quotes, and has a header only over several columns."""
    cells = [[cell.strip() for cell in line.split("\t")] for line in lines.values()]
    if suffix == ".csv":
        cells = [record.cells for record in split_records(lines.values(), ",")]
    widths = set(map(len, cells))
    if len(widths) != 1 or len(cells) != len(lines):
        return None
    if widths == {1}:
        if suffix == ".csv" and all({";", "\t", "|"} & set(row[0]) for row in cells):
            return None
        first = fold(cells[0][0])
        # pandas heads a nameless column with 0.
        has_header = len(cells) == rows + 1 and (first in words or (first, suffix) == ("0", ".csv"))
        # A label may be such a word too, but then other rows have it.
        has_header |= first in words and cells[0] not in cells[1:]
        has_header |= first in ("label", "labels")
        names = cells[0] if has_header else ["labels"]
    elif suffix != ".csv" and len(cells) == rows + 1 and all(cells[0]):
        has_header, names = True, cells[0]
    else:
        return None
    check_distinct(names)
    columns = {name: [row[at] for row in cells[has_header:]] for at, name in enumerate(names)}
    piece = Piece(columns, list(lines)[has_header:])
    sample = {name: column[:SAMPLE_ROWS] for name, column in columns.items()}
    return Table(sample, lambda *_: iter([piece]), untyped=names)
