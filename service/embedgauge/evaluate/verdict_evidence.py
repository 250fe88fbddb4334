"""A batch's ranking scores beside what its baseline expects of that size and class mix."""

from dataclasses import dataclass

import numpy as np
import torch

from embedgauge.evaluate.verdict_match import Match
from embedgauge.evaluate.workbench import Workbench
from embedgauge.scores.error_rate import ErrorRate
from embedgauge.scores.layout import Floats
from embedgauge.scores.measurement import Request
from embedgauge.scores.strata import Strata
from embedgauge.scores.triplet_forecast import forecast
from embedgauge.wire.verdict import Evidence, FallenClass

_ACCURACY, _PRECISION = "triplet_accuracy", "precision_at_1"
_FALLEN_CLASSES = 10
# Precision depends on the batch's size, so its twin in the baseline must have nearly all its rows.
_TWIN_SHARE = 0.95
# Two rows are often each other's nearest, and then hit or miss together.
_ROWS_IN_A_LUMP = 2


@dataclass(frozen=True)
class Findings:
    # The first is triplet accuracy, which alone decides.
    evidence: list[Evidence]
    fallen_classes: list[FallenClass]


def weigh(match: Match, bench: Workbench) -> Findings:
    """The batch must have two classes, and two rows in one of them."""
    batch, sensitivity = match.batch, bench.sensitivity
    observed = _class_scores(batch, (_ACCURACY, _PRECISION), bench)
    expected = forecast(match.baseline, batch.counts, torch.device(bench.device))
    rates = {_ACCURACY: expected.rate, _PRECISION: _precision_rate(match, bench)}
    evidence = []
    for name, rate in rates.items():
        if rate:
            value, centre = _overall(batch, observed[name]), 1 - rate.expected
            fewest, most = rate.band(sensitivity.false_alarm_rate)
            low = max(0.0, min(1 - most, centre - sensitivity.smallest_drop))
            high = min(1.0, max(1 - fewest, centre + sensitivity.smallest_drop))
            z = rate.z(1 - value)
            evidence.append(
                Evidence(score=name, observed=value, expected=centre, low=low, high=high, z=z)
            )
    return Findings(evidence, _fallen(match, observed[_ACCURACY], 1 - expected.class_errors))


def count_anchors(sample: Strata) -> int:
    return int(sample.counts[sample.counts > 1].sum())


def _class_scores(sample: Strata, names: tuple[str, ...], bench: Workbench) -> dict[str, Floats]:
    """NaN for a class of one row."""
    scores = bench.measure(sample.as_batch(), Request(names), bench.device).scores
    return {
        name: sample.class_sums(estimate.terms.mean(axis=1)) / sample.counts
        for name, estimate in scores.items()
        if estimate.terms is not None
    }


def _overall(sample: Strata, by_class: Floats) -> float:
    return min(1.0, float(np.nansum(by_class * sample.counts)) / count_anchors(sample))


def _precision_rate(match: Match, bench: Workbench) -> ErrorRate | None:
    """From a twin of the batch: as many of the baseline's rows of each class."""
    twin = match.baseline.first(np.minimum(match.batch.counts, match.baseline.counts))
    alike = twin.vectors.shape[1] == match.batch.vectors.shape[1]
    if not alike or twin.rows < _TWIN_SHARE * match.batch.rows:
        return None
    misses = 1 - _overall(twin, _class_scores(twin, (_PRECISION,), bench)[_PRECISION])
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
