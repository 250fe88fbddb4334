"""A checked batch: the one form in which vectors travel inside the package."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch.labels import MISSING, Label, Labels, read_column, read_groups, read_labels
from embedgauge.batch.limits import DEFAULT_LIMITS, Limits
from embedgauge.batch.vectors import VectorEncoding, read_vectors
from embedgauge.errors import InvalidInputError

_AXES = {"embeddings": 2, "features": 3}
_LABEL_WARNINGS = ("unlabelled_rows", "placeholder_label")


@dataclass(frozen=True, eq=False)
class Batch:
    """`vectors` is finite, contiguous and (rows, partitions, dimensions), also for embeddings."""

    vectors: NDArray[np.float32]
    # None if no row has one.
    labels: Labels | None = None
    ids: list[Label] | None = None
    # Rows of one group are not independent. Every row has one.
    groups: Labels | None = None
    # What reading noticed, by code.
    warnings: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """However a batch is put together, its warnings describe the labels that it has."""
        if self.labels:
            others = {c: text for c, text in self.warnings.items() if c not in _LABEL_WARNINGS}
            object.__setattr__(self, "warnings", others | self.labels.warnings())
            if not self.labels.classes:
                object.__setattr__(self, "labels", None)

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
            self.groups and self.groups.take(rows),
            self.warnings,
        )

    def labelled(self) -> "Batch":
        """The rows that have a label. A batch with no labels at all stays as it is."""
        if self.labels is None or not self.labels.missing:
            return self
        return self.take(np.flatnonzero(self.labels.codes != MISSING))

    def ignoring(self, labels: Collection[Label]) -> "Batch":
        """The same rows, with these labels as missing."""
        if self.labels is None or not labels:
            return self
        return replace(self, labels=read_labels("labels", self.labels.per_row(), self.rows, labels))


def make_batch(
    vectors: Any,
    labels: Any = None,
    ids: Any = None,
    *,
    groups: Any = None,
    ignore_labels: Collection[Label] = (),
    vector_encoding: VectorEncoding = "float32",
    field: str = "vectors",
    limits: Limits = DEFAULT_LIMITS,
) -> Batch:
    """Checks what a user gave.

    `field` names the vectors in errors. `embeddings` must have two axes and `features` three;
    any other field may have either. The labels and ids of `candidate` carry its name too.
    """
    warnings: dict[str, str] = {}
    array = read_vectors(field, vectors, _AXES.get(field), limits, vector_encoding, warnings)
    rows = len(array)
    prefix = "candidate_" if field == "candidate" else ""
    return Batch(
        array.reshape(rows, -1, array.shape[-1]),
        None if labels is None else read_labels(f"{prefix}labels", labels, rows, ignore_labels),
        None if ids is None else read_column(f"{prefix}ids", ids, rows),
        None if groups is None else read_groups("groups", groups, rows),
        warnings,
    )


def choose_vectors(**fields: Any) -> tuple[str, Any]:
    """The name and value of the one field among these that was given."""
    given = [(name, value) for name, value in fields.items() if value is not None]
    if len(given) != 1:
        found = " and ".join(name for name, _ in given) or "none"
        raise InvalidInputError(f"give exactly one of {', '.join(fields)}; found {found}")
    return given[0]
