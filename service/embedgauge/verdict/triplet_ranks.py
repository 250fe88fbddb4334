"""How far down its anchor's ranking each positive stands, as the errors that a verdict tests.

With g the share of negatives that are no farther from the anchor than the positive, the triplet
error is g, and the shortlist error is 1 − exp(−SHORTLIST · g): the chance that the positive loses
to one of a random handful of negatives. A few odd rows dominate the first; the second caps their
say, and so shows a small loss in every row sooner.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from embedgauge.engine.devices import upload
from embedgauge.engine.order import Floats
from embedgauge.engine.sorting import sort_rows
from embedgauge.verdict.points import Points
from embedgauge.verdict.strata import Strata, places

SHORTLIST = 8
_PAIRS_AT_ONCE = 1 << 18
_OWN_ROW = (1 << 31) - 2


@dataclass(frozen=True, eq=False)
class ClassErrors:
    """Each class's mean over its anchors; NaN for a class of one row."""

    triplet: Floats
    shortlist: Floats
    nearest: Floats


def rank_positives(sample: Strata, device: torch.device) -> ClassErrors:
    """Over every triplet of a sample with two classes or more."""
    parts = [_anchor_errors(sort_rows(keys)) for keys in _neighbour_keys(sample, device)]
    return ClassErrors(*(_by_class(sample, errors) for errors in np.concatenate(parts, axis=1)))


def nearest_errors(sample: Strata, device: torch.device) -> Floats:
    """`ClassErrors.nearest` alone, which needs no sorting."""
    nearest = torch.cat([keys.amin(dim=1) for keys in _neighbour_keys(sample, device)])
    return _by_class(sample, 1.0 - nearest.numpy(force=True) % 2)


def _neighbour_keys(sample: Strata, device: torch.device) -> Iterator[torch.Tensor]:
    """For a few anchors at a time, integers in the order of their distances to every vector.

    Positives are odd, and so lose a tie. The anchor's own row comes last.
    """
    vectors = upload(sample.dealt().vectors, device)
    rows, partitions, _ = vectors.shape
    points, classes = (
        Points(vectors.flatten(0, 1)),
        upload(sample.classes.repeat(partitions), device),
    )
    everyone = torch.arange(rows * partitions, device=device)
    for anchors in torch.split(everyone, max(1, _PAIRS_AT_ONCE // len(everyone))):
        kin = classes[anchors, None] == classes
        squares = points.distances(anchors, slice(None), positive=kin)
        # Non-negative floats sort as their bits do.
        keys = squares.view(torch.int32).clamp_(min=0).sub_(1 << 30).mul_(2).add_(kin)
        own_rows = (anchors - anchors % partitions)[:, None] + everyone[:partitions]
        yield keys.scatter_(1, own_rows, _OWN_ROW)


def _anchor_errors(ordered: torch.Tensor) -> Floats:
    hits = (ordered & 1).bool().numpy(force=True)
    others = hits.shape[1] - int((ordered[0] == _OWN_ROW).sum())
    anchor, rank = np.divmod(np.flatnonzero(hits), hits.shape[1])
    positives = np.bincount(anchor, minlength=len(hits))
    ahead = (rank - places(positives)) / (others - positives)[anchor]
    means = [
        np.bincount(anchor, errors, len(hits)) / np.maximum(positives, 1)
        for errors in (ahead, -np.expm1(-SHORTLIST * ahead))
    ]
    return np.array([*means, ~hits[:, 0]])


def _by_class(sample: Strata, errors: Floats) -> Floats:
    sums = sample.class_sums(errors.reshape(sample.rows, -1).mean(axis=1))
    return np.where(sample.counts > 1, sums / sample.counts, np.nan)
