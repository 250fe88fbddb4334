"""The scores that need no pairs."""

import numpy as np
import torch

from embedgauge.engine.devices import row_chunks
from embedgauge.engine.order import SweepOrder, Vectors
from embedgauge.engine.terms import Terms
from embedgauge.scores.measurement import Estimate


def mean_norm(layout: SweepOrder, vectors: Vectors) -> Estimate:
    lengths = vectors.lengths[layout.order]
    return Terms(lengths, np.zeros_like(lengths), np.ones(layout.size, bool)).estimate(layout)


def effective_rank(layout: SweepOrder, vectors: Vectors) -> Estimate:
    if not vectors.lengths.any():
        return Estimate(None, reason="every vector is zero")
    order = torch.as_tensor(layout.order, device=vectors.raw.device)
    size, dimensions = vectors.raw.shape
    if size <= dimensions:
        wide = vectors.exact(order)
        moments = wide @ wide.T
    else:
        moments = vectors.raw.new_zeros(dimensions, dimensions, dtype=torch.float64)
        for rows in row_chunks(vectors.raw, at_least=256):
            chunk = vectors.exact(order[rows])
            moments.addmm_(chunk.T, chunk)
    squares = torch.linalg.eigvalsh(moments / moments.trace()).numpy(force=True)
    # Below this an eigenvalue is rounding noise, which the square root would magnify.
    singular = np.sqrt(squares[squares > 4 * np.finfo(float).eps * squares[-1]])
    shares = singular / singular.sum()
    return Estimate(float(np.exp(-(shares * np.log(shares)).sum())), size)
