"""The error rates to expect of a batch, and their variance, from the baseline alone.

Each rate is a U-statistic. By Hoeffding's decomposition its variance has one part from single
rows, each of which acts as anchor, positive and negative at once, and one from pairs of rows in a
class, which matters where classes have few rows. Both are estimated class by class, and then
scaled to the batch's counts and to the baseline's.
"""

from dataclasses import dataclass

import numpy as np
import torch

from embedgauge.engine.order import Floats, Integers
from embedgauge.verdict.error_rate import ErrorRate
from embedgauge.verdict.strata import Strata
from embedgauge.verdict.triplet_ranks import SHORTLIST
from embedgauge.verdict.triplet_trials import Trials, anchor_shares, most_of_others, run_trials

# Fewer rows cannot tell a row's effect from a pair's.
_ROWS_TO_DECOMPOSE = 4


@dataclass(frozen=True, eq=False)
class Forecast:
    rate: ErrorRate
    class_errors: Floats


def forecast(baseline: Strata, mix: Integers, device: torch.device) -> tuple[Forecast, Forecast]:
    """Of the triplet error and the shortlist error. `mix` counts the batch's rows in each class."""
    triplet, shortlist = run_trials(baseline, mix, device)
    harm = _harm_of_wrong_labels(mix)
    return (
        _extrapolate(triplet, baseline, mix, harm / 2),
        _extrapolate(shortlist, baseline, mix, harm * (1 - 1 / SHORTLIST)),
    )


def _extrapolate(trials: Trials, baseline: Strata, mix: Integers, harm: Floats) -> Forecast:
    shares, classes, size = anchor_shares(mix), trials.classes, trials.filled.sum(axis=1)
    part_of_class = size / baseline.counts[classes]
    group_errors = trials.pair_errors.sum(axis=(1, 2)) / (size * (size - 1))
    class_errors = np.bincount(classes, part_of_class * group_errors)
    expected = min(1.0, float(shares @ class_errors))

    n, share = mix[classes], shares[classes]
    of_row, of_pair = _components(trials, group_errors, expected, 2 * share / n)
    of_pair *= 2 * share**2
    in_batch = part_of_class @ (n * of_row + of_pair / np.maximum(n * (n - 1), 1))
    in_baseline = part_of_class**2 @ (n**2 * of_row / size + of_pair / (size * (size - 1)))

    # A baseline may by luck hold no bad row, so one on a wrong label is added to what it shows.
    unseen = (harm**2 / baseline.counts).sum() / harm.sum() ** 2
    mean = expected + unseen * harm.sum()
    batch_lump = (in_batch + unseen * (harm**2 / mix).sum()) / mean
    baseline_lump = (in_baseline + unseen * (harm**2 / baseline.counts).sum()) / mean
    rate = ErrorRate(expected, float(batch_lump), float(baseline_lump))
    return Forecast(rate, np.minimum(class_errors, 1))


def _components(
    trials: Trials, group_errors: Floats, overall: float, weight: Floats
) -> tuple[Floats, Floats]:
    """For each group, the variance of what a row adds to the error rate, and of a pair's residue.

    `weight` is the share of the batch's anchor-positive pairs that one row is part of.
    """
    filled, size = trials.filled, trials.filled.sum(axis=1)
    paired = filled[:, :, None] & filled[:, None, :] & ~np.eye(filled.shape[1], dtype=bool)
    errors = (trials.pair_errors + trials.pair_errors.mT) / 2
    negatives = trials.negative_errors

    enough = np.maximum(size, _ROWS_TO_DECOMPOSE)
    centred = (errors - group_errors[:, None, None]) * paired
    effects = centred.sum(axis=2) / (enough - 2)[:, None]
    residues = (centred - effects[:, :, None] - effects[:, None, :]) * paired
    of_pair = (residues**2).sum(axis=(1, 2)) / (enough * (enough - 3))
    influence = weight[:, None] * effects + negatives - (negatives.sum(axis=1) / size)[:, None]
    of_row = ((influence * filled) ** 2).sum(axis=1) / (size - 1)
    # The effects were measured on few pairs, whose residues they include.
    of_row = np.maximum(of_row - weight**2 * of_pair / (enough - 2), 0)

    # For small groups, a bound: all of their distance from the overall rate counts as rows' noise.
    scatter = (((errors - overall) * paired) ** 2).sum(axis=(1, 2)) / (size * (size - 1))
    bound = weight**2 * scatter / 2 + (negatives**2).sum(axis=1) / size
    small = size < _ROWS_TO_DECOMPOSE
    return np.where(small, bound, of_row), np.where(small, 0, of_pair)


def _harm_of_wrong_labels(mix: Integers) -> Floats:
    """The share of triplets that each class's rows would leave to chance, were they of another.

    They do so as anchors, as positives, and as negatives of the class that they belong to, taken
    to be the one where that hurts most.
    """
    shares = anchor_shares(mix)
    return 2 * shares + mix * most_of_others(shares / (mix.sum() - mix))
