"""Rows kept class by class, which is how a baseline and a batch are laid side by side."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Points = NDArray[np.float32]

MOST_PARTITIONS = 4


class Classes:
    """`counts[0]` rows of class 0, then class 1's, and so on."""

    counts: Integers

    @cached_property
    def rows(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def classes(self) -> Integers:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def starts(self) -> Integers:
        return np.cumsum(self.counts) - self.counts

    @property
    def anchors(self) -> int:
        """How many rows share their class with another."""
        return int(self.counts[self.counts > 1].sum())

    def first_rows(self, counts: Integers, classes: Integers | slice = slice(None)) -> Integers:
        """The first `counts` rows of each of `classes`."""
        return np.repeat(self.starts[classes], counts) + places(counts)

    def class_sums(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.starts)


@dataclass(frozen=True, eq=False)
class Strata(Classes):
    """`vectors` is (rows, partitions, dimensions)."""

    vectors: Points
    counts: Integers

    @property
    def points(self) -> Points:
        """Each row as one point, its partitions end to end."""
        return self.vectors.reshape(self.rows, -1)

    def first(self, counts: Integers, classes: Integers | slice = slice(None)) -> "Strata":
        return Strata(self.vectors[self.first_rows(counts, classes)], counts)

    def sample_partitions(self) -> Points:
        """A few of each row's partitions, in turn from a random one, which bounds the cost."""
        partitions = self.vectors.shape[1]
        if partitions == 1:
            return self.vectors
        firsts = np.random.default_rng(1).integers(partitions, size=(self.rows, 1))
        chosen = (firsts + np.arange(min(partitions, MOST_PARTITIONS))) % partitions
        return np.take_along_axis(self.vectors, chosen[..., None], axis=1)


def lengths(vectors: Points | Floats) -> Floats:
    """In float64, whose range holds the square of any float32."""
    found: Floats = np.sqrt(np.einsum("...d,...d->...", vectors, vectors, dtype=np.float64))
    return found


def normalized(vectors: Points) -> Points:
    sizes = lengths(vectors)
    return (vectors / np.where(sizes > 0, sizes, 1)[..., None]).astype(np.float32)


def places(counts: Integers) -> Integers:
    """Each row's position within its class."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def shuffled(size: int) -> Integers:
    """Seeded, so that the same input always gets the same verdict."""
    return np.random.default_rng(0).permutation(size)


def shuffled_by_class(codes: Integers) -> Integers:
    """Row numbers class by class, in random order within each class."""
    rows = shuffled(len(codes))
    return rows[np.argsort(codes[rows], kind="stable")]
