"""What a user may say about a file, where its own names do not say enough."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ColumnSpec:
    """Each name is that of a column, a JSON key or an array. None looks for the usual names."""

    # One column of vectors, or a pattern such as `dim_*` for one column for each dimension.
    vector_column: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    # The text that a text model reads.
    input_column: str | None = None
    ignore_columns: tuple[str, ...] = ()
    # A second file with the labels, and perhaps the ids, in the same order.
    labels: Path | None = None
    # The flags are shared with another file, so this one may lack the columns that they name.
    lenient: bool = False


USUAL_LAYOUT = ColumnSpec()
