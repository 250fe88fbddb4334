"""TransTab's rule for cutting a table's columns into overlapping partitions."""

import math

import numpy as np
from numpy.typing import NDArray


def partition_masks(columns: int, partitions: int, overlap_ratio: float) -> NDArray[np.float32]:
    """A (partitions, columns) array with 1 where a partition holds a column, else 0."""
    groups = np.array_split(np.arange(columns), partitions)
    # Rounded first, so that 25 × 0.28 is 7 and not the ceiling of 7.000000000000001.
    overlap = math.ceil(round(len(groups[0]) * overlap_ratio, 9))
    masks = np.zeros((partitions, columns), np.float32)
    for index, group in enumerate(groups):
        masks[index, group] = 1
        if index + 1 < partitions:
            masks[index, groups[index + 1][:overlap]] = 1
        elif index and overlap:
            masks[index, groups[index - 1][-overlap:]] = 1
    return masks
