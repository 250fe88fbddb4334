"""A confidence interval for the change in a score between two encoders on the same rows.

The spread of the anchors' own changes can be half of the true error, because each row is
also a positive or a negative to the others. Disjoint parts of the batch share no row, so the
spread between their changes holds all of that; it is then scaled to the whole batch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from embedgauge.scores.measurement import Estimate

FEWEST_ROWS = 10
_DEGREES_OF_FREEDOM = 20
_FEWEST_DEGREES = 4
_PART_ROWS = 800
# A row counts twice in a statistic over pairs, so its variance is four times the anchors' own.
_PAIR_DEPENDENCE = 4
# Allows for changes too rare to be in the sample. With none seen, the 95% interval reaches
# about 3.7 / rows, as the exact bound on a count of zero does.
_UNSEEN_ROWS = 3
_SHARES = {
    "precision_at_1",
    "recall_at_10",
    "r_precision",
    "map_at_r",
    "mean_reciprocal_rank",
    "triplet_accuracy",
}


@dataclass(frozen=True, eq=False)
class Change:
    """Candidate minus current, for one score on some rows."""

    difference: float
    # The larger of the two values' sizes.
    level: float
    # How many rows the score covers.
    rows: int
    # Each of those rows' own change, where the score is a mean over anchors.
    by_row: NDArray[np.float64] | None

    @classmethod
    def between(cls, current: Estimate, candidate: Estimate, rows: int) -> "Change | None":
        if current.value is None or candidate.value is None:
            return None
        by_row = None
        if current.terms is not None and candidate.terms is not None:
            by_row = row_terms(candidate.terms) - row_terms(current.terms)
            by_row = by_row[~np.isnan(by_row)]
            rows = len(by_row)
        level = max(abs(current.value), abs(candidate.value))
        return cls(candidate.value - current.value, level, rows, by_row) if rows else None

    @property
    def row_variance(self) -> float:
        return float(self.by_row.var(ddof=1)) if self.by_row is not None and self.rows > 1 else 0.0


@dataclass(frozen=True)
class Uncertainty:
    standard_error: float
    degrees_of_freedom: float

    def reach(self, confidence: float) -> float:
        """Half of the two-sided interval's width."""
        return self.standard_error * student_quantile(confidence, self.degrees_of_freedom)


def row_terms(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """A row's partitions are no independent evidence, so they count as one."""
    return np.asarray(terms.mean(axis=1))


def random_splits(rows: int) -> Iterator[list[NDArray[np.int64]]]:
    """Seeded ways to deal the rows into parts: halves of a small batch, more of a large one.

    Scoring p parts costs 1/p of scoring the batch, so the interval is cheap where it must be.
    """
    parts = min(max(2, math.ceil(rows / _PART_ROWS)), _DEGREES_OF_FREEDOM + 1)
    random = np.random.default_rng(0)
    for _ in range(math.ceil(_DEGREES_OF_FREEDOM / (parts - 1))):
        yield np.array_split(random.permutation(rows), parts)


def uncertainty(
    name: str,
    whole: Change,
    splits: list[list[Change | None]],
    *,
    class_size: float,
    same_geometry: bool,
) -> Uncertainty:
    """Of `whole`, which has at least FEWEST_ROWS rows, from the changes in its splits' parts."""
    defined = [[part for part in split if part] for split in splits]
    defined = [split for split in defined if len(split) > 1]
    freedom = sum(len(split) - 1 for split in defined)
    variance = _variance_for_one_row(name, whole, defined) if freedom else 0.0
    if variance == 0 or freedom < _DEGREES_OF_FREEDOM / 2:
        # The parts were too small, or too easy, to show much.
        variance = max(variance, _PAIR_DEPENDENCE * whole.row_variance)
        freedom = _DEGREES_OF_FREEDOM // 2
    if name == "batch_hard_triplet_loss":
        # One outlier is the farthest positive of its whole class, however large that grows, so
        # the error shrinks with the classes and not with the rows.
        variance *= min(len(splits[0]), class_size)
        freedom = min(freedom, max(_FEWEST_DEGREES, round(whole.rows / class_size) - 1))
    if not same_geometry:
        variance += _UNSEEN_ROWS * _largest_change(name, whole) ** 2 / whole.rows
    return Uncertainty(math.sqrt(variance / whole.rows), 1 / (1 / freedom + 1 / (whole.rows - 1)))


def _variance_for_one_row(name: str, whole: Change, splits: list[list[Change]]) -> float:
    """The variance of the whole batch's change, times its rows."""
    parts = [part for split in splits for part in split]
    between = sum(map(_sum_of_squares, splits)) / (len(parts) - len(splits))
    within = float(np.average([p.row_variance for p in parts], weights=[p.rows for p in parts]))
    # A part has a smaller gallery, in which a change can show less than in the whole batch.
    if name == "effective_rank":
        # The rank grows with the rows, and a change in it faster still: the 2 is from simulation.
        growth = 2 * (whole.level / (float(np.mean([part.level for part in parts])) or 1.0)) ** 2
    else:
        growth = whole.row_variance / within if within else 1.0
    return max(between, between * growth, whole.row_variance) if between else 0.0


def _sum_of_squares(split: list[Change]) -> float:
    differences = np.array([part.difference for part in split])
    rows = np.array([part.rows for part in split])
    return float(rows @ (differences - np.average(differences, weights=rows)) ** 2)


def _largest_change(name: str, whole: Change) -> float:
    """What one row may plausibly cost: as an anchor, and as much again in the others' terms."""
    if name in _SHARES:
        return 1.0
    return 0.0 if whole.by_row is None else 2 * float(np.abs(whole.by_row).max())


def student_quantile(confidence: float, freedom: float) -> float:
    """The two-sided critical value of Student's t, by its Cornish–Fisher series."""
    z = -NormalDist().inv_cdf((1 - confidence) / 2)
    series = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(series))
