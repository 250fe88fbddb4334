"""The backend for CPUs. It imports its kernels on first use, so a GPU host needs no llvmlite."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from embedgauge.engine.backends.portable import Backend, Kernel, Operation, Step
from embedgauge.engine.devices import address
from embedgauge.engine.threads import idle_threads

if TYPE_CHECKING:
    from embedgauge.engine.backends.kernels import Summand

# Beyond this, so many values enter a heap that numpy's selection is faster.
_LARGEST_HEAP = 64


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

    def multiply(self, anchors: torch.Tensor, candidates: torch.Tensor, out: torch.Tensor) -> None:
        from embedgauge.engine.backends import jit, product

        # Outside a team of threads, torch can spread one product over many cores.
        if not jit.CPU.has_avx2 or idle_threads() > 1:
            super().multiply(anchors, candidates, out)
            return
        room = torch.empty(product.ROOM_BYTES, dtype=torch.uint8, device=out.device)
        arrays = [address(each) for each in (anchors, candidates, out, room)]
        symmetric = arrays[0] == arrays[1] and anchors.shape == candidates.shape
        product.compile_product(_bits(out))(*arrays, *out.shape, anchors.shape[1], symmetric)

    def lengths(self, vectors: torch.Tensor) -> torch.Tensor:
        return _row_sums("square", vectors)[:, 0].sqrt_()

    def hashes(self, vectors: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
        return _row_sums("weighted_bits", vectors, weights=multipliers)[:, 0]

    def root_sums(self, squares: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return _row_sums("root", squares, ends)

    def keep_largest(self, kept: torch.Tensor, values: torch.Tensor, axis: int) -> None:
        from embedgauge.engine.backends.kernels import compile_selection

        count = kept.shape[1]
        if count > _LARGEST_HEAP:
            rivals = torch.cat([values if axis else values.T, kept], dim=1)
            rivals.numpy().partition(-count, axis=1)
            kept.copy_(rivals[:, -count:])
            return
        select = compile_selection(_bits(values), axis)
        select(address(values), address(kept), *values.shape, count)

    def count_at_most(self, keys: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
        from embedgauge.engine.backends.kernels import PADDING, compile_counts

        # torch's own pad takes its value as a float, which cannot hold the largest int64.
        padding = marks.new_full((len(marks), PADDING), torch.iinfo(marks.dtype).max)
        padded = torch.cat([marks, padding], dim=1)
        counts = torch.zeros_like(padded, dtype=torch.int32)
        room = counts.new_empty(keys.shape[1] + 2 * padded.shape[1])
        arrays = map(address, (keys, padded, counts, room))
        compile_counts(_bits(keys))(*arrays, *keys.shape, padded.shape[1])
        return counts[:, :-PADDING]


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


def _bits(tensor: torch.Tensor) -> int:
    return 8 * tensor.element_size()
