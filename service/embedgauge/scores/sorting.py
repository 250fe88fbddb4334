"""Sorting and selecting within rows. On the CPU numpy is several times as fast as torch."""

import torch


def sort_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Each row ascending. May overwrite `matrix`."""
    if not matrix.is_cpu:
        return matrix.sort(dim=1).values
    matrix.numpy().sort(axis=1)
    return matrix


def largest_in_rows(matrix: torch.Tensor, count: int) -> torch.Tensor:
    """The largest values of each row, in no order. May overwrite `matrix`."""
    if not matrix.is_cpu:
        return matrix.topk(count, dim=1, sorted=False).values
    matrix.numpy().partition(-count, axis=1)
    return matrix[:, -count:]
