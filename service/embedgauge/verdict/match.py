"""Laying a batch beside its baseline: the classes that they share, and a bounded sample of each."""

from dataclasses import dataclass

import numpy as np

from embedgauge.batch import Batch
from embedgauge.batch.labels import Label
from embedgauge.engine.order import Integers
from embedgauge.verdict.baseline import Baseline
from embedgauge.verdict.strata import MOST_PARTITIONS, Strata, places, shuffled, shuffled_by_class

_MOST_VECTORS = 4_096
_UNLABELLED_ROWS = 256
# Large batches are sampled in runs of one class, so that rows keep some of their positives.
_RUN = 4
# More of the baseline's rows than this, for each row of the batch, barely narrow the band.
_BASELINE_FACTOR = 3
_SMALL_BATCH_BUDGET = 1_536


@dataclass(frozen=True, eq=False)
class Match:
    """Class i of both samples has the batch's label `labels[i]`."""

    batch: Strata
    baseline: Strata
    labels: list[Label]
    # Of the whole batch, the share of rows whose class has two rows or more in the baseline.
    known_share: float


def match_classes(batch: Batch, baseline: Baseline) -> Match | None:
    """None where no row's class is known to the baseline."""
    if batch.labels is None or baseline.names is None:
        return None
    sizes = baseline.sample.counts
    code_of = {baseline.names[code]: code for code in np.flatnonzero(sizes > 1).tolist()}
    codes = np.array([code_of.get(name, -1) for name in batch.labels.names])[batch.labels.codes]
    known = np.flatnonzero(codes >= 0)
    if not len(known):
        return None
    most = _MOST_VECTORS // min(batch.partitions, MOST_PARTITIONS)
    rows = known[_sample_runs(codes[known], most)]
    classes, firsts, counts = np.unique(codes[rows], return_index=True, return_counts=True)
    factor = max(_BASELINE_FACTOR, _SMALL_BATCH_BUDGET // len(rows))
    return Match(
        _as_judged(Strata(batch.vectors[rows], counts), baseline),
        baseline.sample.first(np.minimum(sizes[classes], factor * counts), classes),
        [batch.labels.classes[code] for code in batch.labels.codes[rows[firsts]].tolist()],
        len(known) / batch.rows,
    )


def sample_rows(batch: Batch, baseline: Baseline) -> Strata:
    """A few rows, whatever their classes."""
    rows = shuffled(batch.rows)[:_UNLABELLED_ROWS]
    return _as_judged(Strata(batch.vectors[rows], np.array([len(rows)])), baseline)


def _sample_runs(codes: Integers, most: int) -> Integers:
    """At most that many row numbers, class by class."""
    rows = shuffled_by_class(codes)
    place = places(np.bincount(codes))
    runs = np.cumsum(place % _RUN == 0) - 1
    # The rest of a dominant class waits, so that it cannot crowd out its negatives.
    turn = shuffled(runs[-1] + 1)[runs] + len(rows) * (place >= most * 3 // 4)
    return rows[np.sort(np.argsort(turn, kind="stable")[:most])]


def _as_judged(sample: Strata, baseline: Baseline) -> Strata:
    return sample.normalized() if baseline.normalize else sample
