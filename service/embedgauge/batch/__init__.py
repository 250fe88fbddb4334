"""A checked batch: the one form in which vectors travel inside the package."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch.labels import Label, Labels, read_column
from embedgauge.batch.limits import DEFAULT_LIMITS, Limits
from embedgauge.batch.vectors import read_vectors
from embedgauge.errors import InvalidInputError

_AXES = {"embeddings": 2, "features": 3}


@dataclass(frozen=True, eq=False)
class Batch:
    """`vectors` is finite, contiguous and (rows, partitions, dimensions), also for embeddings."""

    vectors: NDArray[np.float32]
    labels: Labels | None = None
    ids: list[Label] | None = None

    @property
    def rows(self) -> int:
        return int(self.vectors.shape[0])

    @property
    def partitions(self) -> int:
        return int(self.vectors.shape[1])

    @property
    def dimensions(self) -> int:
        return int(self.vectors.shape[2])

    def id_of(self, row: int) -> Label:
        return row if self.ids is None else self.ids[row]

    def take(self, rows: NDArray[np.integer[Any]]) -> "Batch":
        """Those rows, which keep their ids, or else their positions here, as ids."""
        return Batch(
            self.vectors[rows],
            self.labels and self.labels.take(rows),
            [self.id_of(row) for row in rows.tolist()],
        )


def make_batch(
    vectors: Any,
    labels: Any = None,
    ids: Any = None,
    *,
    field: str = "vectors",
    limits: Limits = DEFAULT_LIMITS,
) -> Batch:
    """Checks what a user gave.

    `field` names the vectors in errors. `embeddings` must have two axes and `features` three;
    any other field may have either. The labels and ids of `candidate` carry its name too.
    """
    array = read_vectors(field, vectors, _AXES.get(field), limits)
    rows = len(array)
    prefix = "candidate_" if field == "candidate" else ""
    return Batch(
        array.reshape(rows, -1, array.shape[-1]),
        None if labels is None else Labels.of(read_column(f"{prefix}labels", labels, rows)),
        None if ids is None else read_column(f"{prefix}ids", ids, rows),
    )


def choose_vectors(**fields: Any) -> tuple[str, Any]:
    """The name and value of the one field among these that was given."""
    given = [(name, value) for name, value in fields.items() if value is not None]
    if len(given) != 1:
        found = " and ".join(name for name, _ in given) or "none"
        raise InvalidInputError(f"give exactly one of {', '.join(fields)}; found {found}")
    return given[0]
