"""Opens a command's file, and cuts it into slices (--by) and those into batches (--batch-size)."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch.labels import Label, as_text
from embedgauge.cli.backend import Backend
from embedgauge.cli.flags import layout_of
from embedgauge.errors import InvalidInputError, InvalidOptionError
from embedgauge.files.inputs import Inputs, read_inputs
from embedgauge.files.reading import VectorFile, read_vector_file, spool_vector_file
from embedgauge.wire.options import Options

# Positions in the file, or None for all of it.
Rows = NDArray[np.int64] | None


@dataclass(frozen=True, eq=False)
class Slice:
    title: str
    name: str | None
    rows: Rows

    def options(self, options: Options) -> Options:
        """Each slice is its own dataset, under the one given, if one is."""
        if self.name is None:
            return options
        prefix = f"{options.dataset}/" if "dataset" in options.model_fields_set else ""
        given = options.model_dump(exclude_unset=True)
        try:
            return Options.parse(given | {"dataset": prefix + self.name})
        except InvalidOptionError:
            raise InvalidInputError(
                "this value cannot name a dataset, which takes 1 to 128 printable characters"
            ) from None


@contextmanager
def open_source(
    path: Path, arguments: argparse.Namespace, backend: Backend
) -> Iterator[VectorFile | Inputs]:
    layout, limits = layout_of(arguments), backend.limits
    is_cut = arguments.by is not None or getattr(arguments, "batch_size", None) is not None
    if arguments.model is not None:
        limits = replace(limits, max_vectors=sys.maxsize) if is_cut else limits
        yield read_inputs(path, layout, backend.model_columns(), limits, arguments.by)
    elif is_cut:
        with spool_vector_file(path, layout, limits, arguments.by) as source:
            yield source
    else:
        yield read_vector_file(path, layout, limits)


def cut_slices(title: str, values: list[Label] | None, column: str | None) -> list[Slice]:
    if values is None:
        return [Slice(title, None, None)]
    rows_of = defaultdict(list)
    for row, value in enumerate(values):
        rows_of[value].append(row)
    return [
        Slice(f"{title}, {column} {as_text(value)}", as_text(value), np.array(rows_of[value]))
        for value in sorted(rows_of)
    ]


def cut_batches(rows: Rows, total: int, size: int | None, seed: int) -> list[Rows]:
    """Shuffled batches of at most `size` rows, all within one row of each other.

    Scores move with the size of a batch, so a short last one could not be averaged with the rest.
    """
    count = total if rows is None else len(rows)
    if size is None or count <= size:
        return [rows]
    # numpy promises that this generator's sequence, unlike default_rng's, never changes.
    shuffled = np.random.RandomState(seed).permutation(total if rows is None else rows)
    return [np.sort(batch) for batch in np.array_split(shuffled, -(-count // size))]
