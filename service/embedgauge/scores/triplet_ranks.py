"""How far down its anchor's ranking each positive stands, as the errors that a verdict tests.

With g the share of negatives that are no farther from the anchor than the positive, the triplet
error is g, and the shortlist error is 1 − exp(−SHORTLIST · g): the chance that the positive loses
to one of a random handful of negatives. A few odd rows dominate the first; the second caps their
say, and so shows a small loss in every row sooner.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.scores.devices import upload
from embedgauge.scores.layout import Floats
from embedgauge.scores.points import Points
from embedgauge.scores.sorting import sort_rows
from embedgauge.scores.strata import Strata, places

SHORTLIST = 8
_PAIRS_AT_ONCE = 1 << 18


@dataclass(frozen=True, eq=False)
class ClassErrors:
    """Each class's mean over its anchors; NaN for a class of one row."""

    triplet: Floats
    shortlist: Floats
    nearest: Floats


def rank_positives(sample: Strata, device: torch.device) -> ClassErrors:
    """Exact, over every triplet of a sample with two classes or more."""
    rows, partitions, _ = sample.vectors.shape
    points = Points(upload(sample.vectors, device).flatten(0, 1))
    everyone = torch.arange(rows * partitions, device=device)
    row_of, class_of = everyone // partitions, upload(sample.classes.repeat(partitions), device)
    parts = []
    for anchors in everyone.split(max(1, _PAIRS_AT_ONCE // len(everyone))):
        kin = class_of[anchors, None] == class_of
        squares = points.distances(anchors, slice(None), positive=kin)
        # Non-negative floats sort as their bits do. Odd keys are positives, which lose a tie.
        keys = squares.view(torch.int32).clamp_(min=0).sub_(1 << 30).mul_(2).add_(kin)
        keys.masked_fill_(row_of[anchors, None] == row_of, -(1 << 31))
        hits = sort_rows(keys)[:, partitions:].bitwise_and(1)
        parts.append(_anchor_errors(hits.numpy(force=True).astype(bool)))
    means = np.concatenate(parts, axis=1).reshape(3, rows, partitions).mean(axis=2)
    return ClassErrors(*(sample.class_sums(errors) / sample.counts for errors in means))


def _anchor_errors(hits: NDArray[np.bool_]) -> Floats:
    """From where each anchor's positives stand among its neighbours, nearest first."""
    anchor, rank = np.divmod(np.flatnonzero(hits), hits.shape[1])
    positives = np.bincount(anchor, minlength=len(hits))
    ahead = (rank - places(positives)) / (hits.shape[1] - positives)[anchor]
    sums = [
        np.bincount(anchor, errors, len(hits)) for errors in (ahead, -np.expm1(-SHORTLIST * ahead))
    ]
    return np.array([*sums, ~hits[:, 0] * positives]) / np.where(positives > 0, positives, np.nan)
