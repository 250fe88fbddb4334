"""TransTab's rule for cutting a table's columns into overlapping partitions."""

import math

import numpy as np
from numpy.typing import NDArray


def partition_masks(columns: int, partitions: int, overlap_ratio: float) -> NDArray[np.float32]:
    """A (partitions, columns) array with 1 where a partition holds a column, else 0."""
    groups = np.array_split(np.arange(columns), partitions)
    overlap = math.ceil(len(groups[0]) * overlap_ratio)
    masks = np.zeros((partitions, columns), np.float32)
    for index, group in enumerate(groups):
        masks[index, group] = 1
        if index + 1 < partitions:
            masks[index, groups[index + 1][:overlap]] = 1
        elif index and overlap:
            masks[index, groups[index - 1][-overlap:]] = 1
    return masks
