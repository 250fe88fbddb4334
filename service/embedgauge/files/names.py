"""Finding the column that a user means."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence

from embedgauge.batch.roles import IDS, LABELS, TEXT, VECTORS, Role, fold
from embedgauge.errors import InvalidInputError, quote
from embedgauge.files.layout import ColumnSpec
from embedgauge.wire.options import Options


def header_words(layout: ColumnSpec, more: Iterable[str | None] = ()) -> set[str]:
    """Names that mark a line of a text file as its header."""
    given = (layout.vector_column, layout.label_column, layout.id_column, layout.input_column)
    words = {fold(name) for name in (*given, *layout.ignore_columns, *more) if name}
    for role in (VECTORS, LABELS, IDS, TEXT):
        words.update(role.usual, role.possible)
    return {word for word in words if not word.isdigit()}


def listing(names: Iterable[str], most: int = 8) -> str:
    shown = [quote(name) for name in names]
    if len(shown) > most:
        shown[most - 2 : -2] = ["…"]
    return ", ".join(shown) or "none"


def note_options(names: Iterable[str]) -> list[str]:
    """A request's body may be saved as a file, but only flags set the options of a command."""
    options = [name for name in names if name in Options.model_fields]
    note = f"the options {listing(options)} in the file are not used; give them as flags"
    return [note] if options else []


def find_named(name: str, names: Collection[str]) -> str:
    """The column that a user named, in any letter case."""
    if name in names:
        return name
    matches = [other for other in names if fold(other) == fold(name)]
    if len(matches) != 1:
        raise InvalidInputError(
            f"there is no column {quote(name)}; there are {listing(matches or names)}"
        )
    return matches[0]


def find_usual(role: Role, names: Sequence[str], fits: Callable[[str], bool]) -> str | None:
    """The one column with a name usual for the role. `fits` judges a column by its cells."""
    usual = [name for name in names if fold(name) in role.usual]
    possible = [name for name in names if fold(name) in role.possible and fits(name)]
    # A usual name that does not fit is still chosen, so that its fault gets reported.
    return only(role, [name for name in usual if fits(name)] or usual or possible)


def only(role: Role, candidates: Sequence[str]) -> str | None:
    if len(candidates) > 1:
        raise InvalidInputError(
            f"the {role.noun} could be any of {listing(candidates)}; choose with {role.flag}"
        )
    return candidates[0] if candidates else None


def check_latecomers(late: Iterable[str], wanted: Iterable[str]) -> None:
    """Refuses a column that would have been read, had the first rows shown it."""
    patterns = {re.sub(r"\d+", "0", name) for name in wanted}
    for name in sorted(late):
        if fold(name) in (*LABELS.usual, *IDS.usual) or re.sub(r"\d+", "0", name) in patterns:
            raise InvalidInputError(
                f"later rows have {quote(name)}, which the first rows lack; give it for every row"
            )
