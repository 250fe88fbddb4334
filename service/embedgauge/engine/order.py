"""The order in which the sweep sees the vectors: class by class, row by row.

It follows from the vectors' contents alone, so shuffling the rows or renaming the classes changes
no bit of any score.
"""

from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.engine import row_sums
from embedgauge.engine.devices import upload
from embedgauge.engine.threads import over_rows

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
_Scalar = TypeVar("_Scalar", bound=np.generic)


class Kin(IntEnum):
    """How two vectors are related, closest first."""

    SELF = 0
    SIBLING = 1  # another partition of the same row
    PEER = 2  # another row of the same class
    STRANGER = 3


class Vectors:
    """A batch's vectors on the device, in input order, scaled to unit length if asked."""

    def __init__(self, array: NDArray[np.float32], normalize: bool, device: torch.device) -> None:
        self.raw = upload(array.reshape(-1, array.shape[-1]), device)
        self.normalize = normalize
        self._raw_lengths = row_sums.lengths(self.raw)
        lengths = self._raw_lengths.numpy(force=True)
        self.lengths: Floats = np.sign(lengths) if normalize else lengths

    def exact(self, which: torch.Tensor | slice) -> torch.Tensor:
        """A float64 copy of some of the vectors."""
        chosen = self.raw[which].double()
        if self.normalize:
            chosen /= self._raw_lengths[which, None].clamp_min(1e-300)
        return chosen

    def rounded(self, which: torch.Tensor | slice) -> torch.Tensor:
        return self.exact(which).float() if self.normalize else self.raw[which]

    def hashes(self) -> Integers:
        multipliers = upload(_odd_numbers(self.raw.shape[1]), self.raw.device)
        if not self.normalize:
            return row_sums.hashes(self.raw, multipliers).numpy(force=True)
        chunks = over_rows(lambda rows: row_sums.hashes(self.rounded(rows), multipliers), self.raw)
        return torch.cat(chunks).numpy(force=True)


class SweepOrder:
    """Every array here has one entry for each vector, in sweep order."""

    def __init__(self, batch: Batch, vectors: Vectors) -> None:
        self.partitions = batch.partitions
        self.size = batch.rows * batch.partitions
        self._vectors = vectors
        self._hashes = vectors.hashes()
        codes = batch.labels.codes if batch.labels else np.zeros(batch.rows, np.int64)
        self.row_hashes = self._hashes.reshape(batch.rows, -1) @ _odd_numbers(batch.partitions)
        class_hashes = np.zeros(codes.max() + 1, np.int64)
        np.add.at(class_hashes, codes, self.row_hashes)
        class_order = np.argsort(class_hashes)
        places = np.argsort(class_order)[codes]
        rows = np.lexsort((self.row_hashes, places))

        self.order: Integers = (rows[:, None] * self.partitions + range(self.partitions)).ravel()
        self.classes: Integers = places[rows].repeat(self.partitions)
        self.class_sizes: Integers = np.bincount(self.classes)
        self.class_ends: Integers = self.class_sizes.cumsum()
        self.class_size: Integers = self.class_sizes[self.classes]

    def group(self, kin: Kin, position: Any) -> Any:
        """A number that vectors share if they are at least this closely related."""
        if kin == Kin.PEER:
            return self.classes[position]
        return position // self.partitions if kin == Kin.SIBLING else position

    def span(self, kin: Kin, position: int) -> range:
        """The positions at least this closely related to `position`."""
        if kin == Kin.PEER:
            end = int(self.class_ends[self.classes[position]])
            return range(end - int(self.class_size[position]), end)
        size = self.partitions if kin == Kin.SIBLING else 1
        start = position - position % size
        return range(start, start + size)

    def in_input_order(self, values: NDArray[_Scalar]) -> NDArray[_Scalar]:
        restored = np.empty_like(values)
        restored[self.order] = values
        return restored.reshape(-1, self.partitions)

    @cached_property
    def twin(self) -> Integers:
        """The position of the first vector equal to each."""
        _, first, group = np.unique(
            self._hashes[self.order], return_index=True, return_inverse=True
        )
        twin = first[group]
        copies = np.flatnonzero(twin != np.arange(self.size))
        if len(copies):
            collided = copies[~self._equal(copies, twin[copies])]
            twin[collided] = collided
        return twin

    @cached_property
    def has_stranger_twin(self) -> NDArray[np.bool_]:
        disputed = np.zeros(self.size, bool)
        disputed[self.twin[self.classes != self.classes[self.twin]]] = True
        return disputed[self.twin]

    def _equal(self, these: Integers, those: Integers) -> NDArray[np.bool_]:
        raw, rounded = self._vectors.raw, self._vectors.rounded
        left, right = (upload(self.order[side], raw.device) for side in (these, those))
        same = over_rows(
            lambda rows: (rounded(left[rows]) == rounded(right[rows])).all(dim=1), raw[: len(these)]
        )
        return torch.cat(same).numpy(force=True)


@lru_cache(maxsize=16)
def _odd_numbers(count: int) -> Integers:
    return np.random.default_rng(count).integers(-(1 << 63), 1 << 63, count) | 1
