"""The backend for CPUs. It imports its kernels on first use, so a GPU host needs no llvmlite."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from embedgauge.engine.backends.portable import Backend, Kernel, Operation, Step
from embedgauge.engine.devices import address

if TYPE_CHECKING:
    from embedgauge.engine.backends.kernels import Summand


class LlvmBackend(Backend):
    name = "llvm"

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def can_fuse(self, operation: Operation, dtype: torch.dtype) -> bool:
        return True

    def fuse(self, steps: Sequence[Step], arrays: Sequence[torch.Tensor], mirrored: bool) -> Kernel:
        from embedgauge.engine.backends.kernels import compile_steps

        fused, table = tuple(steps), (ctypes.c_void_p * len(arrays))(*map(address, arrays))

        def run(
            anchors: torch.Tensor,
            candidates: torch.Tensor,
            rows: slice,
            columns: slice,
            product: torch.Tensor,
        ) -> None:
            self.multiply(anchors, candidates, product)
            kernel = compile_steps(fused, _bits(product), mirrored)
            kernel(table, address(product), rows.start, rows.stop, columns.start, columns.stop)

        return run

    def lengths(self, vectors: torch.Tensor) -> torch.Tensor:
        return _row_sums("square", vectors)[:, 0].sqrt_()

    def hashes(self, vectors: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
        return _row_sums("weighted_bits", vectors, weights=multipliers)[:, 0]

    def root_sums(self, squares: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return _row_sums("root", squares, ends)

    def keep_largest(self, kept: torch.Tensor, values: torch.Tensor, axis: int) -> None:
        from embedgauge.engine.backends.kernels import compile_selection

        select = compile_selection(_bits(values), axis)
        select(address(values), address(kept), *values.shape, kept.shape[1])

    def count_at_most(self, keys: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
        from embedgauge.engine.backends.kernels import FANOUT, compile_histogram

        count = marks.shape[1]
        # The marks end in one that no key exceeds, so no search runs off a level's end.
        levels = [_padded(marks, FANOUT - count % FANOUT)]
        while levels[0].shape[1] > FANOUT:
            greatest = levels[0][:, FANOUT - 1 :: FANOUT]
            levels.insert(0, _padded(greatest, -greatest.shape[1] % FANOUT))
        bins = torch.zeros_like(levels[-1], dtype=torch.int32)
        tree = torch.tensor([(address(each), each.shape[1]) for each in levels], device=keys.device)
        tally = compile_histogram(_bits(keys), len(levels))
        tally(address(keys), address(tree), address(bins), *keys.shape)
        return bins[:, :count].cumsum(dim=1)


def _row_sums(
    summand: "Summand",
    matrix: torch.Tensor,
    ends: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    from embedgauge.engine.backends.kernels import compile_sums

    rows, columns = matrix.shape
    ends = torch.tensor([columns], device=matrix.device) if ends is None else ends
    sums = matrix.new_empty(rows, len(ends), dtype=torch.float64 if weights is None else torch.long)
    pointers = address(matrix), address(ends), None if weights is None else address(weights)
    compile_sums(summand, _bits(matrix))(*pointers, address(sums), columns, *sums.shape)
    return sums


def _padded(marks: torch.Tensor, extra: int) -> torch.Tensor:
    # torch's own pad takes its value as a float, which cannot hold the largest int64.
    padding = marks.new_full((len(marks), extra), torch.iinfo(marks.dtype).max)
    return torch.cat([marks, padding], dim=1)


def _bits(tensor: torch.Tensor) -> int:
    return 8 * tensor.element_size()
