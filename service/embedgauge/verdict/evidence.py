"""A batch's ranking scores beside what its baseline expects of that size and class mix."""

from dataclasses import dataclass

import numpy as np
import torch

from embedgauge.engine.order import Floats
from embedgauge.verdict.error_rate import ErrorRate
from embedgauge.verdict.match import Match
from embedgauge.verdict.sensitivity import Sensitivity
from embedgauge.verdict.strata import Strata
from embedgauge.verdict.triplet_forecast import forecast
from embedgauge.verdict.triplet_ranks import nearest_errors, rank_positives
from embedgauge.wire.verdict import Evidence, FallenClass

_FALLEN_CLASSES = 10
# Precision depends on the batch's size, so its twin in the baseline must have nearly all its rows.
_TWIN_SHARE = 0.95
# Two rows are often each other's nearest, and then hit or miss together.
_ROWS_IN_A_LUMP = 2


@dataclass(frozen=True)
class Findings:
    triplet: Evidence
    shortlist: Evidence
    precision: Evidence | None
    fallen_classes: list[FallenClass]

    @property
    def evidence(self) -> list[Evidence]:
        return [each for each in (self.triplet, self.shortlist, self.precision) if each]


def weigh(match: Match, sensitivity: Sensitivity, device: torch.device) -> Findings:
    """The batch must have two classes, and two rows in one of them."""
    batch = match.batch
    errors = rank_positives(batch, device)
    triplet, shortlist = forecast(match.baseline, batch.counts, device)
    misses = _miss_rate(match, device)

    def evidence(score: str, by_class: Floats, rate: ErrorRate) -> Evidence:
        error, expected = _overall(batch, by_class), 1 - rate.expected
        # Two scores can raise the alarm, and they share its rate.
        fewest, most = rate.band(sensitivity.false_alarm_rate / 2)
        return Evidence(
            score=score,
            observed=1 - error,
            expected=expected,
            low=max(0.0, min(1 - most, expected - sensitivity.smallest_drop)),
            high=min(1.0, max(1 - fewest, expected + sensitivity.smallest_drop)),
            z=rate.z(error),
        )

    return Findings(
        evidence("triplet_accuracy", errors.triplet, triplet.rate),
        evidence("shortlist_accuracy", errors.shortlist, shortlist.rate),
        evidence("precision_at_1", errors.nearest, misses) if misses else None,
        _fallen(match, 1 - errors.triplet, 1 - triplet.class_errors),
    )


def count_anchors(sample: Strata) -> int:
    return int(sample.counts[sample.counts > 1].sum())


def _overall(sample: Strata, by_class: Floats) -> float:
    return min(1.0, float(np.nansum(by_class * sample.counts)) / count_anchors(sample))


def _miss_rate(match: Match, device: torch.device) -> ErrorRate | None:
    """Of precision at 1, from a twin of the batch: as many of the baseline's rows of each class."""
    counts = np.minimum(match.batch.counts, match.baseline.counts)
    alike = match.baseline.vectors.shape[1] == match.batch.vectors.shape[1]
    if not alike or counts.sum() < _TWIN_SHARE * match.batch.rows:
        return None
    twin = match.baseline.first(counts)
    misses = _overall(twin, nearest_errors(twin, device))
    lump = _ROWS_IN_A_LUMP * max(1 - misses, 0.5) / count_anchors(twin)
    return ErrorRate(misses, lump, lump)


def _fallen(match: Match, observed: Floats, expected: Floats) -> list[FallenClass]:
    counts = match.batch.counts
    # A small class falls far by chance, so each fall is weighed against its noise.
    falls = np.nan_to_num(expected - observed) * np.sqrt(counts)
    return [
        FallenClass(
            label=match.labels[code],
            rows=counts[code],
            observed=observed[code],
            expected=expected[code],
        )
        for code in np.argsort(-falls, kind="stable")[:_FALLEN_CLASSES].tolist()
        if expected[code] - observed[code] > 1e-6
    ]
