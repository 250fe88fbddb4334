"""Sorting, selecting and counting within rows, each in the fastest way for its device."""

import torch

from embedgauge.engine.devices import address, runs_compiled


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
    from embedgauge.engine.backends.sorting_kernels import compile_selection

    select = compile_selection(8 * values.element_size(), axis)
    select(address(values), address(kept), *values.shape, count)


def count_at_most(keys: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
    """How many of its row's keys are at most each mark. Both are natural numbers; marks ascend."""
    if not runs_compiled(keys):
        return torch.searchsorted(keys.sort(dim=1).values, marks.contiguous(), right=True)
    from embedgauge.engine.backends.sorting_kernels import FANOUT, compile_histogram

    count = marks.shape[1]
    # The marks end in one that no key exceeds, so no search runs off a level's end.
    levels = [_padded(marks, FANOUT - count % FANOUT)]
    while levels[0].shape[1] > FANOUT:
        greatest = levels[0][:, FANOUT - 1 :: FANOUT]
        levels.insert(0, _padded(greatest, -greatest.shape[1] % FANOUT))
    bins = torch.zeros_like(levels[-1], dtype=torch.int32)
    tree = torch.tensor([(address(level), level.shape[1]) for level in levels], device=keys.device)
    tally = compile_histogram(8 * keys.element_size(), len(levels))
    tally(address(keys), address(tree), address(bins), *keys.shape)
    return bins[:, :count].cumsum(dim=1)


def _padded(marks: torch.Tensor, extra: int) -> torch.Tensor:
    # torch's own pad takes its value as a float, which cannot hold the largest int64.
    padding = marks.new_full((len(marks), extra), torch.iinfo(marks.dtype).max)
    return torch.cat([marks, padding], dim=1)
