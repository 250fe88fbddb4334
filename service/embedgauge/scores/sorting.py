"""Row-wise sorting and selection. On the CPU numpy's SIMD kernels are several times torch's speed."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_VALUES_WORTH_A_THREAD = 1 << 20


def sort_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Each row ascending. May overwrite `matrix`."""
    if not matrix.is_cpu:
        return matrix.sort(dim=1).values
    _on_threads(matrix, lambda rows: rows.sort(axis=1))
    return matrix


def largest_in_rows(matrix: torch.Tensor, count: int) -> torch.Tensor:
    """The largest values of each row, in no order. May overwrite `matrix`."""
    if not matrix.is_cpu:
        return matrix.topk(count, dim=1, sorted=False).values
    _on_threads(matrix, lambda rows: rows.partition(-count, axis=1))
    return matrix[:, -count:]


def _on_threads(matrix: torch.Tensor, work: Callable[[NDArray[Any]], None]) -> None:
    threads = min(torch.get_num_threads(), matrix.numel() // _VALUES_WORTH_A_THREAD)
    if threads < 2:
        work(matrix.numpy())
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, np.array_split(matrix.numpy(), 4 * threads)))
