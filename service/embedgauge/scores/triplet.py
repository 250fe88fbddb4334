"""The triplet losses."""

import numpy as np

from embedgauge.engine.order import Floats, SweepOrder
from embedgauge.engine.reductions import NEGATIVES, POSITIVES, Extremes
from embedgauge.engine.space import Closeness
from embedgauge.engine.terms import Definition, Facts, Terms
from embedgauge.scores.table import Params

_COLUMNS_AT_ONCE = 32


def batch_hard(layout: SweepOrder, params: Params) -> Definition:
    return _triplet(layout, params, with_positives=True)


def negative_only(layout: SweepOrder, params: Params) -> Definition:
    return _triplet(layout, params, with_positives=False)


def _triplet(layout: SweepOrder, params: Params, *, with_positives: bool) -> Definition:
    counts = np.minimum(layout.size - layout.class_size, min(params.k, layout.size))
    most = int(counts.max())
    nearest = Extremes(Closeness(), NEGATIVES, most)
    farthest = Extremes(Closeness(), POSITIVES, most, sign=-1)

    def hinge(x: Floats) -> Floats:
        linear = np.maximum(x, 0)
        return linear + np.log1p(np.exp(-np.abs(x))) if params.margin_type == "soft" else linear

    def terms(facts: Facts) -> Terms:
        total, doubt = np.zeros((2, layout.size))
        for start in range(0, most, _COLUMNS_AT_ONCE):
            columns = np.arange(start, min(start + _COLUMNS_AT_ONCE, most))
            exists = columns < counts[:, None]
            negative = -2.0 * np.clip(facts.readings[nearest][:, columns], None, 0, dtype=float)
            excess, error = params.margin - negative, facts.distance_error(negative)
            if with_positives:
                # A missing positive reads far below 0, and the definition pads with 0.
                positive = 2.0 * np.clip(facts.readings[farthest][:, columns], 0, None, dtype=float)
                excess = positive - negative + params.margin
                error += facts.distance_error(positive)
            total += (hinge(excess) * exists).sum(axis=1)
            # The hinge's slope is at most 1, and at most exp(x).
            slope = np.exp(np.minimum(excess + error, 0))
            doubt += (error * slope * exists).sum(axis=1)
        return Terms(total / counts, doubt / counts, counts)

    return Definition((nearest, farthest) if with_positives else (nearest,), terms)
