"""Sums along the rows of a matrix, each in the fastest way for its device."""

import torch

from embedgauge.engine.backends.steps import Summand
from embedgauge.engine.devices import address, runs_compiled
from embedgauge.engine.threads import over_rows


def lengths(vectors: torch.Tensor) -> torch.Tensor:
    """In float64."""
    if runs_compiled(vectors):
        return _compiled("square", vectors)[:, 0].sqrt_()
    return torch.cat(over_rows(lambda rows: vectors[rows].double().norm(dim=1), vectors))


def hashes(vectors: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
    """Float32 vectors' bits times the multipliers. Integer sums are exact in any order."""
    if runs_compiled(vectors):
        return _compiled("weighted_bits", vectors, weights=multipliers)[:, 0]

    def of(rows: slice) -> torch.Tensor:
        # Adding zero turns -0.0 into 0.0.
        return (vectors[rows] + 0.0).view(torch.int32).long().mul_(multipliers).sum(dim=1)

    return torch.cat(over_rows(of, vectors))


def root_sums(squares: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """The float64 sum of the square roots in each run of columns, given where the runs end."""
    if runs_compiled(squares):
        return _compiled("root", squares, ends)
    running = squares.sqrt().double().cumsum_(dim=1)
    totals = running.gather(1, (ends - 1).expand(len(running), -1))
    return totals.diff(dim=1, prepend=torch.zeros_like(totals[:, :1]))


def _compiled(
    summand: Summand,
    matrix: torch.Tensor,
    ends: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    from embedgauge.engine.backends.row_sum_kernel import compile_sums

    rows, columns = matrix.shape
    ends = torch.tensor([columns], device=matrix.device) if ends is None else ends
    sums = matrix.new_empty(rows, len(ends), dtype=torch.float64 if weights is None else torch.long)
    pointers = address(matrix), address(ends), None if weights is None else address(weights)
    compile_sums(summand, 8 * matrix.element_size())(*pointers, address(sums), columns, *sums.shape)
    return sums
