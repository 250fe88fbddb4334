"""Sorting, selecting and counting within rows, each in the fastest way for its device."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.scores.devices import runs_compiled


def sort_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Each row ascending. May overwrite `matrix`."""
    if not matrix.is_cpu:
        return matrix.sort(dim=1).values
    matrix.numpy().sort(axis=1)  # several times as fast as torch
    return matrix


def keep_largest(kept: torch.Tensor, values: torch.Tensor, axis: int) -> None:
    """Lets the values along that axis displace smaller ones from the rows of `kept`.

    `kept` starts with one value throughout, and its rows are in no useful order.
    """
    count = kept.shape[1]
    if not runs_compiled(values):
        rivals = torch.cat([kept, values if axis else values.T], dim=1)
        kept.copy_(rivals.topk(count, dim=1, sorted=False).values)
        return
    from embedgauge.scores.sorting_kernels import compile_selection

    select = compile_selection(8 * values.element_size(), axis)
    select(_address(values), _address(kept), *values.shape, count)


def count_at_most(keys: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
    """How many of its row's keys are at most each mark. Both are natural numbers; marks ascend."""
    if not runs_compiled(keys):
        return torch.searchsorted(keys.sort(dim=1).values, marks.contiguous(), right=True)
    from embedgauge.scores.sorting_kernels import compile_histogram

    rows, count = marks.shape
    depth = count.bit_length()
    trees = keys.new_full((rows, 1 << depth), torch.iinfo(keys.dtype).max)
    trees.numpy()[:, _nodes_in_order(depth)[:count]] = marks.numpy()
    bins = torch.zeros_like(trees, dtype=torch.int32)
    tally = compile_histogram(8 * keys.element_size(), depth)
    tally(_address(keys), _address(trees), _address(bins), *keys.shape)
    return bins[:, :count].cumsum(dim=1)


@cache
def _nodes_in_order(depth: int) -> NDArray[np.int64]:
    """A full search tree's nodes, from its least mark to its greatest."""
    places = np.arange(1, 1 << depth)
    return (places + (1 << depth)) // (2 * (places & -places))


def _address(matrix: torch.Tensor) -> int:
    assert matrix.is_contiguous()
    return matrix.data_ptr()
