"""Rows kept class by class, which is how a baseline and a batch are laid side by side."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.batch.labels import Labels

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Points = NDArray[np.float32]

MOST_PARTITIONS = 4


@dataclass(frozen=True, eq=False)
class Strata:
    """`vectors` is (rows, partitions, dimensions): `counts[0]` rows of class 0, then class 1's."""

    vectors: NDArray[np.float32]
    counts: Integers

    @property
    def rows(self) -> int:
        return len(self.vectors)

    @cached_property
    def classes(self) -> Integers:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def starts(self) -> Integers:
        return np.cumsum(self.counts) - self.counts

    @property
    def points(self) -> NDArray[np.float32]:
        """Each row as one point, its partitions end to end."""
        return self.vectors.reshape(self.rows, -1)

    def first(self, counts: Integers, classes: Integers | slice = slice(None)) -> "Strata":
        """The first `counts` rows of each of `classes`."""
        rows = np.repeat(self.starts[classes], counts) + places(counts)
        return Strata(self.vectors[rows], counts)

    def class_sums(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.starts)

    def normalized(self) -> "Strata":
        lengths = np.sqrt(np.einsum("rpd,rpd->rp", self.vectors, self.vectors, dtype=np.float64))
        unit = self.vectors / np.where(lengths > 0, lengths, 1)[..., None]
        return Strata(unit.astype(np.float32), self.counts)

    def dealt(self) -> "Strata":
        """A few of each row's partitions, in turn from a random one, which bounds the cost."""
        partitions = self.vectors.shape[1]
        if partitions == 1:
            return self
        firsts = np.random.default_rng(1).integers(partitions, size=(self.rows, 1))
        chosen = (firsts + np.arange(min(partitions, MOST_PARTITIONS))) % partitions
        return Strata(self.vectors[np.arange(self.rows)[:, None], chosen], self.counts)

    def as_batch(self) -> Batch:
        return Batch(self.vectors, Labels(self.classes, [*range(len(self.counts))]))


def places(counts: Integers) -> Integers:
    """Each row's position within its class."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def shuffled(size: int, seed: int = 0) -> Integers:
    """Seeded, so that the same input always gets the same verdict."""
    return np.random.default_rng(seed).permutation(size)


def shuffled_by_class(codes: Integers) -> Integers:
    """Row numbers class by class, in random order within each class."""
    rows = shuffled(len(codes))
    return rows[np.argsort(codes[rows], kind="stable")]
